//! Not built yet.

use super::{Naming, Source};
use crate::base::exit::Status;

pub const SOURCE: Source = Source {
    name: "aws",
    naming: Naming::Server,
    verifier: |_| anyhow::bail!("the aws source is not built yet"),
    authorizer: |_| Err(Status::WrongConfiguration.because(anyhow::anyhow!("the aws source is not built yet"))),
};
