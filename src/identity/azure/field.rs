//! Text fields as Azure's and Cluster API's Go code reads them: null and empty both count as absent.

use anyhow::{Context, Result};

pub fn optional(field: &Option<String>) -> Option<&str> {
    field.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

pub fn required<'a>(field: &'a Option<String>, name: &str) -> Result<&'a str> {
    optional(field).with_context(|| format!("{name} is missing"))
}
