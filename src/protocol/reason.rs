use std::fmt;

use super::Identity;

macro_rules! reasons {
    ($($variant:ident $status:literal $code:literal $remedy:literal;)*) => {
        /// Why a request was not granted. `docs/reasons.md` lists the same codes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($variant),* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn status(self) -> u16 {
                match self { $(Self::$variant => $status),* }
            }

            pub fn code(self) -> &'static str {
                match self { $(Self::$variant => $code),* }
            }

            pub fn remedy(self) -> &'static str {
                match self { $(Self::$variant => $remedy),* }
            }
        }
    };
}

reasons! {
    BadClientCert 403 "bad-client-cert" "give the node the right certificate with --tls-cert and --tls-private-key";
    BadName 403 "bad-name" "give the machine a valid node name of at most 235 characters";
    BadProof 403 "bad-proof" "run this program on the node, with the same --authorizer as the server";
    WrongSource 403 "wrong-source" "set --authorizer on the node to one of the server's sources, or add this one to the server's";
    BadSignature 403 "bad-signature" "check that the machine is what it claims, and the certificates that the server trusts for it";
    ForeignMachine 403 "foreign-machine" "start the machine in the cluster's account and network with the expected role, or correct the server's flags";
    AddressMismatch 403 "address-mismatch" "let the node reach the server with no NAT or proxy in between, or correct its enrolled addresses";
    Banned 403 "banned" "an administrator lifts a ban with `node-authorizer unban`";
    NameShutOut 403 "name-shut-out" "use another node name, because a banned machine still has a certificate for this name";
    ControlPlaneName 403 "control-plane-name" "do not run the client on a master, and give a worker a name of its own";
    BadCsr 403 "bad-csr" "start kubelet under the node name that was granted";
    UnprovenName 403 "unproven-name" "add the address to the node's line in the machines file, or its network to --node-network";
    NameInUse 409 "name-in-use" "wait until the old kubelet is reported gone, or delete the Node if this machine replaces it";
    StaleProof 409 "stale-proof" "check both clocks, and that any load balancer passes TCP through";
    NotInCluster 409 "not-in-cluster" "check that the instance is running and carries the cluster's tag";
    NotEnrolled 409 "not-enrolled" "an administrator lets this machine in with `node-authorizer enrol`";
    TokenUnused 409 "token-unused" "see why kubelet does not start, with `journalctl -u kubelet` on the node";
    Unavailable 503 "unavailable" "see the server's log and /ready";
    Overloaded 503 "overloaded" "allow a longer --timeout, or run more replicas";
    Abandoned 503 "abandoned" "see why the decision was slow";
    BadRequest 400 "bad-request" "send a well-formed HTTP/1.1 request with a Content-Length";
    NotFound 404 "not-found" "check the method and the path of the request";
    TooLarge 413 "too-large" "keep the request within the limits that the answer states";
}

impl Reason {
    pub fn from_code(code: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.code() == code)
    }

    pub fn because(self, detail: impl fmt::Display) -> Refusal {
        Refusal { reason: self, detail: format!("{detail:#}"), machine: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    /// Shown to the node and in the audit line, so it never holds a secret.
    pub detail: String,
    /// Which machine asked. It is set only once the machine has proved that, because operators enrol from it.
    pub machine: Option<Identity>,
}

impl Refusal {
    pub fn of(self, machine: &Identity) -> Self {
        Self { machine: Some(machine.clone()), ..self }
    }
}

/// An error on our side or the cloud's is never held against the node.
impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Reason::Unavailable.because(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.reason.code(), self.detail)
    }
}
