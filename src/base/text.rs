//! Reading JSON, YAML and base64, and safely showing text that others wrote.

use std::fmt::Display;

use anyhow::{Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json::{Strict, wipe};

/// Escapes whatever could end a line, move a terminal's cursor or reorder text.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Shortens text that somebody else wrote, so that a message can quote it.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARACTERS: usize = 400;
    let text = text.trim();
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Whether two messages are equal but for their hex digits, as when only an id, a time or a port has changed.
pub fn is_repetition(earlier: &str, later: &str) -> bool {
    let is_wording = |character: &char| !character.is_ascii_hexdigit();
    earlier.chars().filter(is_wording).eq(later.chars().filter(is_wording))
}

pub fn to_base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

/// Decodes standard base64, which may be wrapped over lines.
pub fn from_base64(text: &str) -> Result<Vec<u8>> {
    let packed = zeroize::Zeroizing::new(text.split_ascii_whitespace().collect::<String>());
    STANDARD.decode(&*packed).map_err(|_| anyhow!("not valid base64"))
}

/// Parses JSON straight into `T`. Fields that `T` does not have cost no memory, so this suits untrusted input.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(without_values)
}

/// Fills `T` from a parsed value, and then wipes the value's strings, which may be secrets.
pub fn from_value<T: DeserializeOwned>(mut value: Value) -> Result<T> {
    let read = T::deserialize(Strict(&value));
    wipe(&mut value);
    read.map_err(without_values)
}

/// Parses the documents of a YAML or JSON file. Empty ones are skipped, and a Kubernetes List is replaced by its items.
pub fn documents(text: &str) -> Result<Vec<Value>> {
    let mut found = Vec::new();
    for document in yaml_serde::Deserializer::from_str(text) {
        let mut value = Value::deserialize(document).map_err(without_values)?;
        let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        if is_list && let Some(Value::Array(items)) = value.get_mut("items") {
            found.append(items);
        } else if !value.is_null() {
            found.push(value);
        }
    }
    Ok(found)
}

/// Removes the quoted part of a serde error. serde quotes the string that it could not use, which may be a secret.
fn without_values(error: impl Display) -> anyhow::Error {
    let message = error.to_string();
    match (message.split_once('"'), message.rsplit_once('"')) {
        (Some((before, _)), Some((_, after))) => anyhow!("{before}(not shown){after}"),
        _ => anyhow!(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_direction_characters_are_escaped() {
        assert_eq!(printable("a\n\u{1b}[2J\u{202e}\u{2028}\"é\""), r#"a\n\u{1b}[2J\u{202e}\u{2028}"é""#);
    }

    #[test]
    fn a_type_error_does_not_quote_the_value() {
        let error = from_json::<Vec<u8>>(br#""hunter\"2""#).unwrap_err().to_string();
        assert!(error.contains("invalid type") && !error.contains("hunter"), "{error}");
    }

    #[test]
    fn lists_are_flattened_and_empty_documents_skipped() {
        let found = documents("---\n# nothing\n---\nkind: List\nitems: [{a: 1}, {a: 2}]\n---\n{\"a\": 3}\n---\n");
        assert_eq!(found.unwrap().iter().map(|value| value["a"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 2, 3]);
    }
}
