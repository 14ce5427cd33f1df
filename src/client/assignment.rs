//! What the server assigns to this node, and the environment file that hands it to kubelet.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::base::text::excerpt;
use crate::inventory::Taint;
use crate::protocol::NodeName;

/// The variable is set to nothing, to override the default that the packaged unit gives it.
pub const NO_FLAGS: &str = "NODE_AUTHORIZER_KUBELET_ARGS=\"\"\n";

/// Every part has been checked, so that it can stand in an environment file as it is.
#[derive(Clone)]
pub struct Assignment {
    pub name: NodeName,
    pub taints: Vec<String>,
    pub provider_id: Option<String>,
}

impl Assignment {
    pub fn new(name: &str, taints: Vec<String>, provider_id: Option<String>) -> Result<Self> {
        let check = |taint: &String| match taint.parse::<Taint>() {
            Ok(checked) => Ok(checked.to_string()),
            Err(error) => Err(error.context(format!("the taint {:?}", excerpt(taint)))),
        };
        if let Some(id) = &provider_id {
            ensure!(id.contains("://") && is_plain(id), "{:?} is not a provider id", excerpt(id));
        }
        Ok(Self { name: name.parse()?, taints: taints.iter().map(check).collect::<Result<_>>()?, provider_id })
    }

    pub fn only(name: NodeName) -> Self {
        Self { name, taints: Vec::new(), provider_id: None }
    }

    /// Kubelet's flags for the taints and the provider id, each after a space.
    pub fn registration_flags(&self) -> String {
        let taints = (!self.taints.is_empty()).then(|| format!(" --register-with-taints={}", self.taints.join(",")));
        taints.into_iter().chain(self.provider_id.iter().map(|id| format!(" --provider-id={id}"))).collect()
    }

    pub fn environment_file(&self, bootstrap_kubeconfig: &Path) -> String {
        let (name, path, more) = (&self.name, bootstrap_kubeconfig.display(), self.registration_flags());
        format!(
            "NODE_AUTHORIZER_NODE_NAME={name}\n\
             NODE_AUTHORIZER_KUBELET_ARGS=\"--hostname-override={name} --bootstrap-kubeconfig={path}{more}\"\n"
        )
    }
}

pub fn check_fits_environment_file(path: &Path) -> Result<()> {
    path.to_str().filter(|text| is_plain(text)).map(drop).with_context(|| {
        format!("with --kubelet-env, --kubeconfig cannot hold spaces, quotes or other characters that systemd interprets: {path:?}")
    })
}

/// systemd splits the variable into words and undoes quotes, so a value must have nothing to split or undo.
fn is_plain(text: &str) -> bool {
    text.chars().all(|character| character.is_alphanumeric() || "/._-+:@,=~()".contains(character))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_checked_text_reaches_the_file() {
        let file = |taints: &[&str], provider_id: Option<&str>| {
            let taints = taints.iter().map(|taint| (*taint).to_owned()).collect();
            Assignment::new("n", taints, provider_id.map(str::to_owned)).map(|it| it.environment_file("/b".as_ref()))
        };
        let start = "NODE_AUTHORIZER_NODE_NAME=n\n\
                     NODE_AUTHORIZER_KUBELET_ARGS=\"--hostname-override=n --bootstrap-kubeconfig=/b";
        assert_eq!(file(&[], None).unwrap(), format!("{start}\"\n"));
        assert_eq!(
            file(&["a.io/B=c:NoSchedule", "d:NoExecute"], Some("gce://p/z/n")).unwrap(),
            format!("{start} --register-with-taints=a.io/B=c:NoSchedule,d:NoExecute --provider-id=gce://p/z/n\"\n")
        );
        for taint in ["", "a=b", "a:Never", "a --x=y:NoSchedule", "a,b:NoSchedule", "a=$B:NoSchedule", "a\":NoExecute"]
        {
            assert!(file(&[taint], None).is_err(), "{taint}");
        }
        for id in ["", "n", "gce://a --x", "gce://a\"\nB=c", "gce://$A", "gce://a\\", "gce://`a`", "gce://'a"] {
            assert!(file(&[], Some(id)).is_err(), "{id}");
        }
    }
}
