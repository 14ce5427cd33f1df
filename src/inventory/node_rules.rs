//! The labels and taints that the file gives, by node name.

use std::collections::BTreeMap;

use super::pattern;
use super::property::Property;
use super::text_pool::{Span, TextPool};

/// Call `finish` after the last `add`, and before any look-up.
#[derive(Default)]
pub struct NodeRules {
    /// Sorted by name, and then in the file's order.
    for_one_name: Vec<Rule>,
    /// In the file's order.
    for_patterns: Vec<Rule>,
    properties: Vec<Span>,
    texts: TextPool,
}

struct Rule {
    name_or_pattern: Span,
    /// A stretch of `properties`.
    properties: Span,
}

/// Where each label and taint is already stored. Thousands of lines tend to share a few.
pub type StoredTexts<'a> = BTreeMap<&'a str, Span>;

impl NodeRules {
    pub fn add<'a>(&mut self, name_or_pattern: &str, properties: &[Property<'a>], stored: &mut StoredTexts<'a>) {
        if properties.is_empty() {
            return;
        }
        let store = |it: &Property<'a>| *stored.entry(it.text).or_insert_with(|| self.texts.add(it.text));
        let properties = Span::append(&mut self.properties, properties.iter().map(store));
        let rules = if name_or_pattern.contains('*') { &mut self.for_patterns } else { &mut self.for_one_name };
        rules.push(Rule { name_or_pattern: self.texts.add(name_or_pattern), properties });
    }

    pub fn finish(&mut self) {
        let texts = &self.texts;
        self.for_one_name.sort_unstable_by_key(|rule| (texts.get(rule.name_or_pattern), rule.properties.range().start));
        self.for_one_name.shrink_to_fit();
        self.properties.shrink_to_fit();
        self.texts.shrink_to_fit();
    }

    pub fn is_empty(&self) -> bool {
        self.properties.is_empty()
    }

    /// Where lines disagree, one for this very name beats a pattern, and then a later line beats an earlier one.
    pub fn properties_of(&self, name: &str) -> Vec<Property<'_>> {
        let target = |rule: &Rule| self.texts.get(rule.name_or_pattern);
        let by_pattern = self.for_patterns.iter().filter(|rule| pattern::matches(target(rule), name));
        let first = self.for_one_name.partition_point(|rule| target(rule) < name);
        let by_name = self.for_one_name[first..].iter().take_while(|rule| target(rule) == name);

        let mut found: Vec<Property> = Vec::new();
        for span in by_pattern.chain(by_name).flat_map(|rule| &self.properties[rule.properties.range()]) {
            let property = Property::split(self.texts.get(*span));
            found.retain(|earlier| !property.replaces(earlier));
            found.push(property);
        }
        found
    }
}
