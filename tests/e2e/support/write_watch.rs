//! Tries the writes of some nodes all the time, to catch even a moment in which a ban does not hold.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use super::{Cluster, OneTry, Value, json};

const PAUSE: Duration = Duration::from_millis(50);
/// From today's policy, and from that of 0.2.
const REFUSALS: [&str; 2] = ["this node is banned", "shut it out"];

/// What the API server does with a node's writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writes {
    Accepted,
    ShutOut,
}

impl Writes {
    /// `None` if the answer shows neither, as while the API server is away.
    pub fn shown_by(answer: Option<(u16, Value)>) -> Option<Self> {
        match answer? {
            // Admission comes before storage, so a conflict has passed it.
            (200 | 201 | 409, _) => Some(Self::Accepted),
            (403, reply) if REFUSALS.iter().any(|words| reply.to_string().contains(words)) => Some(Self::ShutOut),
            _ => None,
        }
    }
}

/// Its thread ends when it is dropped.
pub struct WriteWatch(Arc<BTreeMap<String, Mutex<Watched>>>);

/// Locked during a try, so that no answer is judged by an expectation that came after its request.
struct Watched {
    as_node: OneTry,
    expected: Option<Writes>,
    violation: Option<String>,
}

impl WriteWatch {
    /// At first it expects nothing.
    pub fn start(cluster: &Cluster, names: &[&str]) -> Self {
        let watched = |name| Watched { as_node: OneTry(cluster.as_node(name)), expected: None, violation: None };
        let nodes = Arc::new(names.iter().map(|name| (name.to_string(), watched(name).into())).collect());
        let (watch, in_thread) = (Self(Arc::clone(&nodes)), Arc::downgrade(&nodes));
        thread::spawn(move || Self::run(&in_thread));
        watch
    }

    fn run(nodes: &Weak<BTreeMap<String, Mutex<Watched>>>) {
        while let Some(nodes) = nodes.upgrade() {
            for (name, node) in nodes.iter() {
                node.lock().unwrap().check(name);
                thread::sleep(PAUSE);
            }
        }
    }

    /// From now on, starting with a try of its own.
    pub fn expect(&self, name: &str, expected: Option<Writes>) {
        let mut node = self.0[name].lock().unwrap();
        node.expected = expected;
        node.check(name);
    }

    pub fn now(&self, name: &str) -> Option<Writes> {
        self.0[name].lock().unwrap().try_writing(name)
    }

    #[track_caller]
    pub fn assert_as_expected(&self) {
        let violations: Vec<_> = self.0.values().filter_map(|node| node.lock().unwrap().violation.clone()).collect();
        assert!(violations.is_empty(), "{}", violations.join("\n"));
    }
}

impl Watched {
    fn try_writing(&self, name: &str) -> Option<Writes> {
        let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases?dryRun=All";
        Writes::shown_by(self.as_node.answer("POST", leases, json!({"metadata": {"name": name}})))
    }

    fn check(&mut self, name: &str) {
        let Some(expected) = self.expected else { return };
        if let Some(found) = self.try_writing(name).filter(|found| *found != expected) {
            let time = humantime::format_rfc3339_millis(std::time::SystemTime::now());
            self.violation.get_or_insert(format!("at {time} the writes of {name} were {found:?}, not {expected:?}"));
        }
    }
}
