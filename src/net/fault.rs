//! The causes of a failed call that callers tell apart.

use std::fmt;

/// The cause of an error when the connection opened, and the peer then stayed silent.
#[derive(Debug)]
pub struct TimedOut;

impl fmt::Display for TimedOut {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("timed out")
    }
}

/// The cause of an error when the reply was over this many bytes.
#[derive(Debug)]
pub struct TooLarge(pub u64);

impl fmt::Display for TooLarge {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the reply is over the limit of {} bytes", self.0)
    }
}

/// The cause of an error when the peer was reached, and one side refused the other's TLS.
#[derive(Debug)]
pub struct HandshakeFailed;

impl fmt::Display for HandshakeFailed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("TLS handshake failed")
    }
}
