//! Which request gets which answer. This runs on the listener's thread, so it never waits.

use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use super::Server;
use super::join::{Join, Ticket};
use super::transport::http::{Request, RequestId, Response};
use super::transport::{Handler, Peer, Step};
use crate::base::text::excerpt;
use crate::identity::{ClientCertificate, Naming};
use crate::kube::JSON;
use crate::protocol::{AUTHORIZE_PATH, CHALLENGE_PATH, DRY_RUN_PATH, Reason, Refusal};
use std::sync::Arc;

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What a connection knows of its peer.
pub struct Caller {
    pub address: IpAddr,
    pub certificate: Option<ClientCertificate>,
    pub challenge: Option<Zeroizing<Vec<u8>>>,
}

impl Handler for Arc<Server> {
    fn handle(&self, request: Request, peer: Peer) -> Step {
        let certificate = peer.certificate.and_then(|leaf| self.tls.get().describe_client(leaf));
        route(self, request, Caller { address: peer.address, certificate, challenge: peer.kept })
    }

    fn reject(&self, peer: IpAddr, refusal: &Refusal) -> Response {
        refuse_unaudited(RequestId::generate(), peer, refusal)
    }
}

fn route(server: &Arc<Server>, request: Request, caller: Caller) -> Step {
    let id = RequestId::generate();
    let target = |prefix| request.path.strip_prefix(prefix).map(|name| percent_decode_str(name).decode_utf8_lossy());
    let outcome = match (request.method.as_str(), target(AUTHORIZE_PATH), target(DRY_RUN_PATH)) {
        ("POST", Some(name), _) | ("POST", _, Some(name)) => {
            let ticket = Ticket::new(id, caller.address, &name, request.path.starts_with(DRY_RUN_PATH));
            return match check_certificate(server, &caller) {
                Ok(()) => Step::Work(Box::new((server.clone(), Join::new(server, ticket, request.body, caller)))),
                Err(refusal) => Step::Answer(ticket.refuse(server, refusal)),
            };
        }
        ("POST", ..) if request.path == CHALLENGE_PATH => return challenge(server, id, &request, &caller),
        ("GET" | "HEAD", ..) => report(server, id, &request),
        _ => Err(not_found(&request)),
    };
    let response = outcome.unwrap_or_else(|refusal| refuse_unaudited(id, caller.address, &refusal));
    Step::Answer(Response { head_only: request.method == "HEAD", ..response })
}

/// For what is no decision about a machine, such as a failing probe or a malformed request.
pub fn refuse_unaudited(id: RequestId, peer: IpAddr, refusal: &Refusal) -> Response {
    log::debug!("request {id} from {peer}: {refusal}");
    super::join::answer(id, peer, "", Err(refusal))
}

fn report(server: &Server, id: RequestId, request: &Request) -> Result<Response, Refusal> {
    match request.path.as_str() {
        "/health" => Ok(Response::new(id, 200, TEXT, "OK\n")),
        "/ready" => server.readiness.check().map(|()| Response::new(id, 200, TEXT, "OK\n")),
        "/metrics" => {
            let page = server.metrics.render(&server.tls.get(), server.readiness.check().is_ok());
            Ok(Response::new(id, 200, METRICS, page))
        }
        _ => Err(not_found(request)),
    }
}

fn challenge(server: &Server, id: RequestId, request: &Request, caller: &Caller) -> Step {
    let issued = check_certificate(server, caller).and_then(|()| match caller.challenge {
        // Otherwise a peer could hold its connection for ever.
        Some(_) => Err(Reason::BadRequest.because("a connection gets one challenge")),
        None => server.authorizer.challenge(&request.body, &server.machines.get()),
    });
    match issued {
        Ok(challenge) => Step::Challenge(Response::new(id, 200, JSON, challenge.reply), challenge.kept),
        Err(refusal) => Step::Answer(Ticket::new(id, caller.address, "", false).refuse(server, refusal)),
    }
}

fn check_certificate(server: &Server, caller: &Caller) -> Result<(), Refusal> {
    let config = &server.config;
    if !config.features.verify_client_cert {
        return Ok(());
    }
    let certificate = caller.certificate.as_ref();
    let certificate =
        certificate.ok_or_else(|| Reason::BadClientCert.because("no client certificate was presented"))?;
    let (presented, wanted) =
        (certificate.common_name.as_deref().unwrap_or_default(), &config.identity.client_common_name);
    if config.sources[0].naming != Naming::ClientCertificate && presented != wanted {
        let presented = excerpt(presented);
        return Err(Reason::BadClientCert.because(format!("its common name is {presented:?}, not {wanted:?}")));
    }
    Ok(())
}

fn not_found(request: &Request) -> Refusal {
    Reason::NotFound.because(format!("there is no {} {}", excerpt(&request.method), excerpt(&request.path)))
}
