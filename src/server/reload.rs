//! Loading the server's files again when they change, and keeping the last good ones when they are broken.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use log::{error, info};

use super::Server;
use super::metrics::Reloaded;
use super::serving::Serving;
use crate::base::files::Changes;
use crate::base::sync::repeat;
use crate::base::time::Deadline;
use crate::inventory::Machines;
use crate::kube::Api;

/// A change takes two looks to settle.
const INTERVAL: Duration = Duration::from_secs(1);
/// A load can fail for a cause that passes with no change to the files, such as a start date.
const RETRY_AFTER: Duration = Duration::from_secs(5);
const REMIND_AFTER: Duration = Duration::from_secs(60);

/// Each began to watch before its files were first read.
pub struct Watched {
    pub kubernetes: Changes,
    pub machines: Changes,
    pub tls: Changes,
}

struct Reloader {
    what: Reloaded,
    changes: Changes,
    /// After a failure: when to try again, and when to say so again.
    failed: Option<(Deadline, Deadline)>,
}

pub fn start(server: Arc<Server>, mut serving: Serving, watched: Watched) -> Result<()> {
    let reloader = |what, changes| Reloader { what, changes, failed: None };
    let mut kubernetes = reloader(Reloaded::Kubernetes, watched.kubernetes);
    let mut machines = reloader(Reloaded::Machines, watched.machines);
    let mut tls = reloader(Reloaded::Tls, watched.tls);
    repeat("reload", move || {
        thread::sleep(INTERVAL);
        kubernetes.poll(&server, &mut |changes| {
            let api = Api::connect(server.config.kubeconfig.as_deref())?;
            changes.follow(&api.files);
            server.api.set(api);
            server.readiness.doubt();
            Ok(())
        });
        if let Some(path) = &server.config.machines {
            machines.poll(&server, &mut |_| read_machines(path).map(|loaded| server.machines.set(loaded)));
        }
        tls.poll(&server, &mut |_| serving.reload(&server).map(|set| server.tls.set(set)));
        match serving.reissue_if_due(&server.config) {
            Some(Ok(set)) => server.tls.set(set),
            Some(Err(error)) => error!("cannot issue a new serving certificate: {error:#}"),
            None => {}
        }
    })
}

pub fn read_machines(path: &Path) -> Result<Machines> {
    Machines::read(path, crate::identity::check_identity)
        .inspect(|machines| info!("{}: {}", path.display(), machines.summary()))
}

impl Reloader {
    fn poll(&mut self, server: &Server, load: &mut dyn FnMut(&mut Changes) -> Result<()>) {
        let Some(changed) = self.changes.once_still() else { return };
        if !changed && !self.failed.is_some_and(|(retry, _)| retry.passed()) {
            return;
        }
        let (label, outcome) = (self.what.label(), load(&mut self.changes));
        server.metrics.record_reload(self.what, outcome.is_ok());
        let quiet_until = self.failed.take().map(|(_, remind)| remind).filter(|remind| !changed && !remind.passed());
        let Err(error) = outcome else { return info!("reloaded the {label} configuration") };
        if quiet_until.is_none() {
            error!("keeping the last good {label} configuration: {error:#}");
        }
        self.failed = Some((Deadline::after(RETRY_AFTER), quiet_until.unwrap_or(Deadline::after(REMIND_AFTER))));
    }
}
