//! The labels and taints that the file gives, by node name.

use std::collections::BTreeMap;

use super::pattern;
use super::property::Property;

/// Labels and taints are kept as they were written, in the file's order, with a space after each.
#[derive(Default)]
pub struct NodeRules {
    for_one_name: BTreeMap<String, String>,
    for_patterns: Vec<(String, String)>,
}

impl NodeRules {
    pub fn add(&mut self, name_or_pattern: &str, properties: &[Property]) {
        let written: String = properties.iter().flat_map(|property| [property.text, " "]).collect();
        if name_or_pattern.contains('*') {
            self.for_patterns.push((name_or_pattern.to_owned(), written));
        } else if !written.is_empty() {
            self.for_one_name.entry(name_or_pattern.to_owned()).or_default().push_str(&written);
        }
    }

    /// Where lines disagree, one for this very name beats a pattern, and then a later line beats an earlier one.
    pub fn properties_of(&self, name: &str) -> Vec<Property<'_>> {
        let matching = self.for_patterns.iter().filter(|(pattern, _)| pattern::matches(pattern, name));
        let lines = matching.map(|(_, written)| written).chain(self.for_one_name.get(name));

        let mut found: Vec<Property> = Vec::new();
        for property in lines.flat_map(|written| written.split_whitespace()).map(Property::split) {
            found.retain(|earlier| !property.replaces(earlier));
            found.push(property);
        }
        found
    }
}
