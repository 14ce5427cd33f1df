//! Not built yet.

use super::{Naming, Source};
use crate::base::exit::Status;

pub const SOURCE: Source = Source {
    name: "gcp",
    naming: Naming::Server,
    verifier: |_| anyhow::bail!("the gcp source is not built yet"),
    authorizer: |_| Err(Status::WrongConfiguration.because(anyhow::anyhow!("the gcp source is not built yet"))),
};
