//! Not built yet.

use super::{Naming, Source};
use crate::base::exit::Status;

pub const SOURCE: Source = Source {
    name: "tpm",
    naming: Naming::Server,
    verifier: |_| anyhow::bail!("the tpm source is not built yet"),
    authorizer: |_| Err(Status::WrongConfiguration.because(anyhow::anyhow!("the tpm source is not built yet"))),
};
