//! How a command ends when it does not succeed.

use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    GaveUp = 1,
    WrongConfiguration = 2,
    Refused = 3,
}

#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub error: anyhow::Error,
}

impl Status {
    pub fn because(self, error: impl Into<anyhow::Error>) -> Failure {
        Failure { status: self, error: error.into() }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

pub trait OrExit<T> {
    fn or_misconfigured(self) -> Result<T, Failure>;
    fn or_give_up(self) -> Result<T, Failure>;
}

impl<T> OrExit<T> for anyhow::Result<T> {
    fn or_misconfigured(self) -> Result<T, Failure> {
        self.map_err(|error| Status::WrongConfiguration.because(error))
    }

    fn or_give_up(self) -> Result<T, Failure> {
        self.map_err(|error| Status::GaveUp.because(error))
    }
}
