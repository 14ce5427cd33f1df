use std::fmt;

use anyhow::Result;

use crate::base::random;
use crate::base::secret::Secret;

const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";
const ID_LENGTH: usize = 6;
const SECRET_LENGTH: usize = 16;

/// The public half of a bootstrap token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId([u8; ID_LENGTH]);

/// A Kubernetes bootstrap token, `ID.SECRET`.
#[derive(Debug)]
pub struct Token {
    pub id: TokenId,
    pub secret: Secret,
}

impl TokenId {
    pub fn parse(text: &str) -> Option<Self> {
        text.as_bytes().try_into().ok().filter(|_| in_alphabet(text)).map(Self)
    }
}

impl fmt::Display for TokenId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&String::from_utf8_lossy(&self.0))
    }
}

impl Token {
    pub fn generate() -> Result<Self> {
        let secret = random_characters::<SECRET_LENGTH>()?;
        Ok(Self { id: TokenId(random_characters()?), secret: Secret::new(String::from_utf8_lossy(&secret)) })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (id, secret) = text.split_once('.')?;
        let id = TokenId::parse(id)?;
        (secret.len() == SECRET_LENGTH && in_alphabet(secret)).then(|| Self { id, secret: Secret::new(secret) })
    }

    pub fn whole(&self) -> Secret {
        Secret::new(format!("{}.{}", self.id, self.secret.expose()))
    }
}

fn in_alphabet(text: &str) -> bool {
    text.bytes().all(|byte| ALPHABET.contains(&byte))
}

fn random_characters<const N: usize>() -> Result<[u8; N]> {
    // 36^16 is under 2^83, so the digits of a 128-bit number have no bias that matters.
    let mut number = u128::from_le_bytes(random::bytes()?);
    Ok(std::array::from_fn(|_| {
        let digit = number % 36;
        number /= 36;
        ALPHABET[digit as usize]
    }))
}
