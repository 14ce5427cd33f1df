//! Picking fields out of JSON that has no type of ours.

use anyhow::{Context, Result};
use serde_json::Value;

/// The text at a path such as `spec.clientID`. Null and empty count as absent, as they do in Go.
pub fn optional<'a>(object: &'a Value, path: &str) -> Result<Option<&'a str>> {
    match path.split('.').fold(object, |parent, name| &parent[name]) {
        Value::Null => Ok(None),
        value => {
            let text = value.as_str().with_context(|| format!("{path} must be a string"))?;
            Ok(Some(text.trim()).filter(|text| !text.is_empty()))
        }
    }
}

pub fn required<'a>(object: &'a Value, path: &str) -> Result<&'a str> {
    optional(object, path)?.with_context(|| format!("{path} is missing"))
}

/// Nothing, for what is not a list.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
