//! Randomness from the kernel.

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("the kernel gave no random bytes"))?;
    Ok(bytes)
}

/// A number for jitter and for ids that are not secret.
pub fn number() -> u64 {
    bytes().map_or(0, u64::from_le_bytes)
}
