//! Which request gets which answer. This runs on the listener's thread, so it never waits.

use std::net::IpAddr;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::cluster_info::ClusterInfoSource;
use super::outcome::RequestFacts;
use super::probes::Probes;
use super::request::{Gate, Join, Proof};
use crate::base::sync::Current;
use crate::base::text::excerpt;
use crate::base::time::Deadline;
use crate::identity::{ClientCertificate, Naming, ProofKind};
use crate::kube::JSON;
use crate::protocol::{
    AUTHORIZE_PATH, CHALLENGE_PATH, CLUSTER_PATH, CRI_SOCKET_HEADER, DRY_RUN_HEADER, DRY_RUN_PATH,
    MAX_CRI_SOCKET_BYTES, Reason, Refusal, SOURCE_HEADER,
};
use crate::server::sources::{RunningSource, Sources};
use crate::server::tls::TlsSet;
use crate::server::transport::http::{Request, Response};
use crate::server::transport::{Handler, HangUp, Job, Peer, Step};

pub struct Routes {
    pub gate: Arc<Gate>,
    pub sources: Sources,
    pub tls: Current<TlsSet>,
    pub certificate_rule: CertificateRule,
    pub cluster_info: Arc<ClusterInfoSource>,
    pub probes: Probes,
}

/// Which client certificate a node must present.
pub struct CertificateRule {
    /// With `verify-client-cert` off, a source whose proof is fresh needs none.
    pub is_always_needed: bool,
    /// The common name of the certificate that all nodes share, unless each has its own.
    pub shared_name: String,
}

impl Handler for Routes {
    fn handle(&self, request: Request, peer: Peer) -> Step {
        let mut facts = RequestFacts::new(peer.address);
        let path = request.path.as_str();
        let asked_name = path.strip_prefix(AUTHORIZE_PATH).or(path.strip_prefix(DRY_RUN_PATH));
        let outcome = match (request.method.as_str(), asked_name) {
            ("POST", Some(name)) => {
                facts.name = excerpt(&percent_decode_str(name).decode_utf8_lossy());
                facts.is_dry_run = path.starts_with(DRY_RUN_PATH);
                return self.join(facts, request, peer);
            }
            ("POST", None) if path == CHALLENGE_PATH => return self.challenge(facts, &request, &peer),
            ("GET", None) if path == CLUSTER_PATH => {
                let (source, deadline) = (self.cluster_info.clone(), Deadline::after(self.gate.timeout));
                return Step::Work(Box::new(TellCluster { source, facts, deadline }));
            }
            ("GET" | "HEAD", _) => self.probes.answer(facts.id, path),
            _ => None,
        };
        let not_found =
            || Reason::NotFound.because(format!("there is no {} {}", excerpt(&request.method), excerpt(path)));
        let outcome = outcome.unwrap_or_else(|| Err(not_found()));
        let response = outcome.unwrap_or_else(|refusal| facts.refuse_unaudited(refusal));
        Step::Answer(Response { head_only: request.method == "HEAD", ..response })
    }

    fn reject(&self, peer: IpAddr, refusal: &Refusal) -> Response {
        RequestFacts::new(peer).refuse_unaudited(refusal.clone())
    }
}

impl Routes {
    fn challenge(&self, mut facts: RequestFacts, request: &Request, peer: &Peer) -> Step {
        facts.is_dry_run = request.header(DRY_RUN_HEADER).is_some();
        let issued = self.source_for(&mut facts, request, peer).and_then(|(running, _)| match peer.kept {
            // With one challenge after another, a peer could hold its connection for ever.
            Some(_) => Err(Reason::BadRequest.because("a connection gets one challenge")),
            None => running.authorizer.challenge(&request.body, &self.gate.inventory.get().newest),
        });
        match issued {
            Ok(challenge) => Step::Challenge(Response::new(facts.id, 200, JSON, challenge.reply), challenge.kept),
            Err(refusal) => Step::Answer(self.gate.reporter.conclude(facts, Err(refusal))),
        }
    }

    fn join(&self, mut facts: RequestFacts, request: Request, peer: Peer) -> Step {
        match self.source_for(&mut facts, &request, &peer).and_then(|source| Ok((source, cri_socket(&request)?))) {
            Ok(((running, certificate), cri_socket)) => {
                let authorizer = running.authorizer.clone();
                let proof = Proof { authorizer, document: request.body, challenge: peer.kept, certificate };
                let deadline = Deadline::after(self.gate.timeout);
                Step::Work(Box::new(Join { gate: self.gate.clone(), facts, proof, cri_socket, deadline }))
            }
            Err(refusal) => Step::Answer(self.gate.reporter.conclude(facts, Err(refusal))),
        }
    }

    /// The source that the node asks for, once the node has shown the certificate that this source needs.
    fn source_for(
        &self,
        facts: &mut RequestFacts,
        request: &Request,
        peer: &Peer,
    ) -> Result<(&RunningSource, Option<ClientCertificate>), Refusal> {
        let running = self.sources.choose(request.header(SOURCE_HEADER))?;
        facts.source = Some(running.source.name);
        let certificate = peer.certificate.and_then(|leaf| self.tls.get().describe_client(leaf));
        self.certificate_rule.check(running, certificate.as_ref())?;
        Ok((running, certificate))
    }
}

impl CertificateRule {
    fn check(&self, running: &RunningSource, certificate: Option<&ClientCertificate>) -> Result<(), Refusal> {
        if !self.is_always_needed && running.authorizer.proof_kind() == ProofKind::Fresh {
            return Ok(());
        }
        let certificate =
            certificate.ok_or_else(|| Reason::BadClientCert.because("no client certificate was presented"))?;
        let (presented, wanted) = (certificate.common_name.as_deref().unwrap_or_default(), &self.shared_name);
        if running.source.naming != Naming::ClientCertificate && presented != wanted {
            let presented = excerpt(presented);
            return Err(Reason::BadClientCert.because(format!("its common name is {presented:?}, not {wanted:?}")));
        }
        Ok(())
    }
}

fn cri_socket(request: &Request) -> Result<Option<String>, Refusal> {
    let socket = request.header(CRI_SOCKET_HEADER).filter(|socket| !socket.is_empty());
    if socket
        .is_some_and(|socket| socket.len() > MAX_CRI_SOCKET_BYTES || !socket.bytes().all(|it| it.is_ascii_graphic()))
    {
        let limit = format!("at most {MAX_CRI_SOCKET_BYTES} ASCII characters, with no spaces");
        return Err(Reason::BadRequest.because(format!("{CRI_SOCKET_HEADER} must be {limit}")));
    }
    Ok(socket.map(str::to_owned))
}

/// A node's question about the cluster's address and CA. They are public, so it needs no client certificate.
struct TellCluster {
    source: Arc<ClusterInfoSource>,
    facts: RequestFacts,
    deadline: Deadline,
}

impl Job for TellCluster {
    fn deadline(&self) -> Deadline {
        self.deadline
    }

    fn run(self: Box<Self>, _: &HangUp) -> Response {
        match self.source.get(self.facts.received, self.deadline) {
            Ok(info) => Response::new(self.facts.id, 200, JSON, serde_json::to_vec(&info).unwrap_or_default()),
            Err(refusal) => self.facts.refuse_unaudited(refusal),
        }
    }

    fn turn_away(self: Box<Self>) -> Response {
        self.facts.refuse_unaudited(Reason::Overloaded.because("too many requests are waiting"))
    }
}
