//! Whether a failed attempt is worth repeating.

use std::fmt::Display;

#[derive(Debug)]
pub enum AttemptError {
    /// The cause may pass by itself, as an outage does.
    TryAgain(anyhow::Error),
    /// Nothing will change until an operator acts.
    Stop(anyhow::Error),
}

impl AttemptError {
    pub fn error(&self) -> &anyhow::Error {
        let (Self::TryAgain(error) | Self::Stop(error)) = self;
        error
    }

    pub fn context(self, context: impl Display + Send + Sync + 'static) -> Self {
        match self {
            Self::TryAgain(error) => Self::TryAgain(error.context(context)),
            Self::Stop(error) => Self::Stop(error.context(context)),
        }
    }
}

pub trait OrRetry<T> {
    fn or_try_again(self) -> Result<T, AttemptError>;
    fn or_stop(self) -> Result<T, AttemptError>;
}

impl<T> OrRetry<T> for anyhow::Result<T> {
    fn or_try_again(self) -> Result<T, AttemptError> {
        self.map_err(AttemptError::TryAgain)
    }

    fn or_stop(self) -> Result<T, AttemptError> {
        self.map_err(AttemptError::Stop)
    }
}
