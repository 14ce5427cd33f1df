//! A folder that changes as kubelet changes the volume of a ConfigMap or a Secret.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::unique;

pub type Files = BTreeMap<String, Vec<u8>>;

/// Each file is a link through `..data`, which is a link to the folder of one version.
pub struct Volume {
    folder: PathBuf,
    current: Mutex<Files>,
}

impl Volume {
    pub fn new(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        Self { folder, current: Mutex::default() }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Replaces all files in one step. Like kubelet, it touches nothing if they are the same.
    pub fn swap(&self, files: &Files) {
        let mut current = self.current.lock().unwrap();
        if *current == *files {
            return;
        }
        let (old, new) = (fs::read_link(self.file("..data")), unique("..version"));
        fs::create_dir(self.file(&new)).unwrap();
        for (name, content) in files {
            fs::write(self.file(&new).join(name), content).unwrap();
        }
        symlink(new, self.file("..data_tmp")).unwrap();
        fs::rename(self.file("..data_tmp"), self.file("..data")).unwrap();
        for name in files.keys().filter(|name| !self.file(name).is_symlink()) {
            symlink(Path::new("..data").join(name), self.file(name)).unwrap();
        }
        if let Ok(old) = old {
            fs::remove_dir_all(self.folder.join(old)).unwrap();
        }
        current.clone_from(files);
    }
}
