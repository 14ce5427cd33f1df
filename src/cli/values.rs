//! Reading the values of flags.

use std::str::FromStr;

/// For `from_str_fn`: it shows an error with its causes, which argh alone would leave out.
pub fn parse<T: FromStr<Err = anyhow::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| format!("{error:#}"))
}

/// The items of a flag that can be repeated or hold a comma-separated list.
pub fn items(values: &[String]) -> impl Iterator<Item = &str> {
    values.iter().flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}
