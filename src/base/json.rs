//! Filling structs from JSON or YAML that has already been parsed into a `Value`.

use serde::Deserialize;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_json::{Error, Value};
use zeroize::Zeroize;

/// For `#[serde(deserialize_with)]`: a field of an unexpected type counts as absent, and does not fail its struct.
pub fn default_if_invalid<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned + Default,
{
    let mut value = Value::deserialize(from)?;
    let field = T::deserialize(Strict(&value)).unwrap_or_default();
    wipe(&mut value);
    Ok(field)
}

/// Overwrites every string in the value, because any of them may be a secret.
pub(super) fn wipe(value: &mut Value) {
    match value {
        Value::String(text) => text.zeroize(),
        Value::Array(items) => items.iter_mut().for_each(wipe),
        Value::Object(fields) => fields.values_mut().for_each(wipe),
        _ => {}
    }
}

/// A deserializer that fills a struct only from a JSON object. serde_json's own would also fill it from an array, which
/// no service sends, and the code for that would make the binary larger.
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

/// A function and not a closure, because a closure would be compiled again for each struct and enlarge the binary.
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
    fn a_lenient_field_of_another_type_counts_as_absent() {
        #[derive(Deserialize)]
        struct Item {
            #[serde(default, deserialize_with = "default_if_invalid")]
            name: String,
        }
        for (item, expected) in [(json!({"name": "a"}), "a"), (json!({"name": 7}), ""), (json!({}), "")] {
            assert_eq!(from_value::<Item>(item).unwrap().name, expected);
        }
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
