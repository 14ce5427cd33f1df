//! Reading parsed JSON and YAML: by path where a few fields are wanted, and into a struct otherwise.

use anyhow::{Context, Result, bail};
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_json::{Error, Value};
use zeroize::Zeroize;

/// A path is the names of nested fields, with dots between them. Errors name the path, and never quote a value.
pub trait Fields {
    /// Null if there is nothing.
    fn at(&self, path: &str) -> &Value;

    /// Trimmed text. As in the Go programs that write it, null and empty both count as absent.
    fn optional(&self, path: &str) -> Result<Option<&str>> {
        match self.at(path) {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.trim()).filter(|text| !text.is_empty())),
            _ => bail!("{path} must be a string"),
        }
    }

    fn required(&self, path: &str) -> Result<&str> {
        self.optional(path)?.with_context(|| format!("{path} is missing"))
    }

    /// Empty if there is no array.
    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    /// The names and values of an object such as a machine's tags. A value that is no text is empty.
    fn entries(&self, path: &str) -> Vec<(String, String)> {
        let entries = self.at(path).as_object().into_iter().flatten();
        entries.map(|(name, value)| (name.clone(), value.as_str().unwrap_or_default().to_owned())).collect()
    }
}

impl Fields for Value {
    fn at(&self, path: &str) -> &Value {
        path.split('.').fold(self, |value, name| &value[name])
    }
}

/// Any string may be a secret.
pub(super) fn wipe(value: &mut Value) {
    match value {
        Value::String(text) => text.zeroize(),
        Value::Array(items) => items.iter_mut().for_each(wipe),
        Value::Object(fields) => fields.values_mut().for_each(wipe),
        _ => {}
    }
}

/// Fills a struct only from an object. serde_json would take an array too, which no service sends, and the code for
/// that would make the binary larger.
pub(super) struct Strict<'a>(pub &'a Value);

impl<'a> Deserializer<'a> for Strict<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.0.as_array().ok_or_else(|| Error::custom("invalid type, expected a list"))?;
        visitor.visit_seq(SeqDeserializer::new(items.iter().map(Strict)))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let fields = self.0.as_object().ok_or_else(|| Error::custom("invalid type, expected an object"))?;
        visitor.visit_map(MapDeserializer::new(fields.iter().map(entry)))
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct
        identifier
    }
}

/// This is no closure, to keep the binary small: a closure would be compiled once for each struct.
fn entry<'a>((name, value): (&'a String, &'a Value)) -> (&'a str, Strict<'a>) {
    (name, Strict(value))
}

impl<'a> IntoDeserializer<'a, Error> for Strict<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::base::text::from_value;

    #[test]
    fn a_field_is_text_absent_or_an_error() {
        let value = json!({"a": {"text": " b ", "empty": "", "number": 7}});
        assert_eq!(value.required("a.text").unwrap(), "b");
        for absent in ["a.empty", "a.text.c", "b.c"] {
            assert_eq!(value.required(absent).unwrap_err().to_string(), format!("{absent} is missing"));
        }
        assert_eq!(value.optional("a.number").unwrap_err().to_string(), "a.number must be a string");
    }

    #[test]
    fn a_struct_comes_only_from_an_object() {
        #[derive(Debug, PartialEq, serde::Deserialize)]
        struct Item {
            sizes: Option<Vec<u8>>,
        }
        assert_eq!(from_value::<Item>(json!({"sizes": [1], "other": {}})).unwrap(), Item { sizes: Some(vec![1]) });
        assert_eq!(from_value::<Item>(json!({"sizes": null})).unwrap(), Item { sizes: None });
        assert!(from_value::<Item>(json!([[1]])).is_err() && from_value::<Item>(json!({"sizes": 1})).is_err());
    }
}
