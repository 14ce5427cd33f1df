//! What a `ban` line names.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;

use super::{Identity, NodeName};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ban {
    Machine(Identity),
    Name(NodeName),
}

impl FromStr for Ban {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains(':') { text.parse().map(Self::Machine) } else { text.parse().map(Self::Name) }
    }
}

impl fmt::Display for Ban {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Machine(identity) => identity.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}
