//! Reads a few metadata entries of an instance as the reply arrives.
//!
//! Start-up scripts make the metadata as large as 512 KB, and every worker may be reading one. A derived struct
//! would keep each value, because it cannot choose by the entry's key. This lets serde skip the others.

use std::fmt;
use std::io::{BufReader, Read};

use anyhow::{Context, Result};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

pub struct Entries<'a> {
    wanted: &'a [&'a str],
    /// The instance's id.
    pub id: Option<String>,
    pub found: Vec<(String, String)>,
}

impl<'a> Entries<'a> {
    /// Reads `{"id": ..., "metadata": {"items": [{"key": ..., "value": ...}]}}`.
    pub fn read(json: &mut dyn Read, wanted: &'a [&'a str]) -> Result<Self> {
        let mut entries = Self { wanted, id: None, found: Vec::new() };
        entries
            .deserialize(&mut serde_json::Deserializer::from_reader(BufReader::new(json)))
            .context("malformed reply")?;
        Ok(entries)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Entries<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// One visitor serves all three levels, because no two of them share a field's name.
impl<'de> Visitor<'de> for &mut Entries<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an instance's metadata")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let (mut key, mut value) = (None::<String>, None);
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "id" => self.id = fields.next_value()?,
                "metadata" | "items" => fields.next_value_seed(&mut *self)?,
                "key" => key = fields.next_value()?,
                "value" if key.as_deref().is_none_or(|key| self.wanted.contains(&key)) => {
                    value = fields.next_value()?
                }
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        self.found.extend(key.filter(|key| self.wanted.contains(&key.as_str())).zip(value));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wanted_entries_are_kept_in_either_order() {
        let json = r#"{"metadata": {"items": [{"key": "script", "value": "\"}, {\"key\": \"a\""},
            {"key": "a", "value": "1"}, {"value": "2", "key": "b"}, {"value": "3", "key": "c"}]}, "id": "7"}"#;
        let entries = Entries::read(&mut json.as_bytes(), &["a", "b"]).unwrap();
        assert_eq!(entries.id.as_deref(), Some("7"));
        assert_eq!(entries.found, [("a".into(), "1".into()), ("b".into(), "2".into())]);
        assert!(Entries::read(&mut &json.as_bytes()[..40], &[]).is_err());
    }
}
