//! Failed handshakes, explained for each side.

use std::fmt;
use std::time::SystemTime;

use anyhow::anyhow;
use rustls::{AlertDescription as Alert, CertificateError as Bad, Error};

use crate::base::time::{from_unix_seconds, rfc3339};

/// A certificate is not valid yet. It is worth trying again, because the clock may soon be set.
#[derive(Debug)]
pub struct ClockBehind {
    pub now: SystemTime,
    pub valid_from: SystemTime,
}

impl std::error::Error for ClockBehind {}

impl fmt::Display for ClockBehind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "this machine's clock is behind: it says {}, and the certificate is valid from {}; set the time (is NTP running?)",
            rfc3339(self.now),
            rfc3339(self.valid_from)
        )
    }
}

pub fn explain_to_client(error: &Error) -> anyhow::Error {
    explain(error, "server", "client")
}

pub fn explain_to_server(error: &Error) -> anyhow::Error {
    explain(error, "client", "server")
}

fn explain(error: &Error, peer: &str, own: &str) -> anyhow::Error {
    match error {
        Error::InvalidCertificate(Bad::NotValidYetContext { time, not_before }) => {
            let (now, valid_from) = (from_unix_seconds(time.as_secs()), from_unix_seconds(not_before.as_secs()));
            anyhow!(ClockBehind { now, valid_from }).context(format!("the {peer}'s certificate is not valid yet"))
        }
        Error::InvalidCertificate(problem) => anyhow!("the {peer}'s certificate {}", certificate_problem(problem)),
        Error::AlertReceived(alert) => anyhow!(
            "the {peer} ended the handshake with the TLS alert {alert:?}: {}",
            match alert {
                Alert::UnknownCA | Alert::DecryptError => {
                    format!("it does not trust the CA of this {own}'s certificate; check the CA file on the {peer}")
                }
                Alert::CertificateExpired => {
                    format!("by its clock, this {own}'s certificate has expired or is not valid yet; check both clocks")
                }
                Alert::CertificateRequired => "it needs a client certificate".to_owned(),
                Alert::UnsupportedCertificate =>
                    format!("this {own}'s certificate is not meant for {own} authentication"),
                Alert::BadCertificate | Alert::CertificateUnknown => format!(
                    "it refused this {own}'s certificate, for its names, its CA or its form; the {peer}'s log says which"
                ),
                _ => format!("see the {peer}'s log"),
            }
        ),
        Error::InvalidMessage(_) => anyhow!("the {peer} does not speak TLS ({error}); check the scheme and the port"),
        _ => anyhow!("TLS failed: {error}"),
    }
}

fn certificate_problem(problem: &Bad) -> String {
    let from_webpki = match problem {
        Bad::Other(other) => other.0.downcast_ref::<webpki::Error>(),
        _ => None,
    };
    match (problem, from_webpki) {
        // A certificate from another CA with the same name fails as a bad signature.
        (Bad::UnknownIssuer | Bad::BadSignature, _) => {
            "is not from a CA that is trusted here; check the CA file (--tls-client-ca, or the API server's)".to_owned()
        }
        (Bad::ExpiredContext { time, not_after }, _) => format!(
            "expired at {}, and this machine's clock says {}; replace it, or correct the clock",
            rfc3339(from_unix_seconds(not_after.as_secs())),
            rfc3339(from_unix_seconds(time.as_secs()))
        ),
        (Bad::NotValidForNameContext { expected, presented }, _) => format!(
            "is not valid for {}, but for [{}]; use one of those names, or add this one to the certificate",
            expected.to_str(),
            presented.join(", ")
        ),
        (_, Some(webpki::Error::UnsupportedCertVersion)) => {
            "is X.509 v1, and TLS here needs v3; issue it again with `node-authorizer certs`".to_owned()
        }
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => {
            "is a CA (CA:TRUE), which cannot be a TLS peer; issue it again with `node-authorizer certs`".to_owned()
        }
        _ => format!("was refused: {problem}"),
    }
}
