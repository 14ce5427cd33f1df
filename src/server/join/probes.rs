//! What probes and scrapers ask. None of it needs a client certificate.

use std::sync::Arc;

use crate::protocol::{Reason, Refusal};
use crate::server::ops::{Extras, Metrics, Readiness};
use crate::server::transport::http::{RequestId, Response};

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Probes {
    pub readiness: Arc<Readiness>,
    pub extras: Arc<Extras>,
    pub metrics: Arc<Metrics>,
    /// Whether all the threads that decide joins, or all that decide CSRs, are past their deadlines.
    pub is_stuck: Box<dyn Fn() -> bool>,
}

impl Probes {
    /// `None` for a path that is no probe.
    pub fn answer(&self, id: RequestId, path: &str) -> Option<Result<Response, Refusal>> {
        let ok = || Response::new(id, 200, TEXT, "OK\n");
        Some(match path {
            "/health" if (self.is_stuck)() => Err(Reason::Unavailable.because("the threads that decide are stuck")),
            "/health" => Ok(ok()),
            "/ready" => self.readiness.check().map(|()| ok()),
            "/metrics" => {
                Ok(Response::new(id, 200, METRICS, self.metrics.render(self.readiness.check().is_ok(), &self.extras)))
            }
            _ => return None,
        })
    }
}
