//! How long the client waits for the network.

use std::time::Duration;

use anyhow::anyhow;

use crate::base::time::Deadline;
use crate::net::TimedOut;

/// What a healthy node's boot gives each of its identity source, the servers and the API server. It is a little under
/// two seconds, because timers fire late.
const BRIEFLY: Duration = Duration::from_millis(1850);

#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// Kubelet is waiting for us, and can run without the answer.
    Brief,
    /// The node cannot run without the answer, or nobody is waiting.
    AsTheLinkNeeds,
}

/// The time that one step of a run may take.
#[derive(Clone, Copy)]
pub struct Wait {
    pub deadline: Deadline,
    patience: Patience,
    end_of_the_run: Deadline,
}

impl Patience {
    /// Starts one step of a run.
    pub fn start(self, end_of_the_run: Deadline) -> Wait {
        let deadline = if self == Self::Brief { end_of_the_run.within(BRIEFLY) } else { end_of_the_run };
        Wait { deadline, patience: self, end_of_the_run }
    }
}

impl Wait {
    /// The time for one of several addresses. It leaves half to the others, so a silent one cannot use up theirs.
    pub fn share(self, are_others_left: bool) -> Self {
        if are_others_left { self.half() } else { self }
    }

    pub fn half(self) -> Self {
        self.within(self.deadline.left() / 2)
    }

    /// For a step that has found out that the node needs its answer after all.
    pub fn as_the_link_needs(self) -> Self {
        Patience::AsTheLinkNeeds.start(self.end_of_the_run)
    }

    pub fn within(self, longest: Duration) -> Self {
        Self { deadline: self.deadline.within(longest), ..self }
    }

    /// Adds advice to the error of a connection that went silent. After a brief wait, the link may only be slow.
    pub fn explain(self, error: anyhow::Error) -> anyhow::Error {
        if self.patience == Patience::Brief || !error.is::<TimedOut>() {
            return error;
        }
        anyhow!(
            "{error:#}: the connection opened and then stalled; a likely cause is an MTU that is too large for the \
             path, as behind a VPN, PPPoE or a mobile network, so try a lower one"
        )
    }
}
