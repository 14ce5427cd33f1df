//! The names that a `node` line is for.

use std::str::FromStr;

use anyhow::{Result, ensure};

use crate::base::text::excerpt;
use crate::protocol::NodeName;

/// A node name in lower case, in which each `*` stands for any text, or none.
pub struct NamePattern(String);

impl NamePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for NamePattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let can_match = text.replace('*', "a").parse::<NodeName>().is_ok();
        ensure!(can_match, "{:?} is not a node name, or a pattern such as gpu-*", excerpt(text));
        Ok(Self(text.to_ascii_lowercase()))
    }
}

pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    // Taking each part at its first place leaves the most room for the parts after it.
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, expected) in [
            ("gpu", "gpu", true),
            ("gpu", "gpu-1", false),
            ("*", "a.b", true),
            ("gpu-*", "gpu-1.example", true),
            ("gpu*", "gpu", true),
            ("gpu-*", "my-gpu-1", false),
            ("*.lyon", "a.lyon.fr", false),
            ("a*a", "a", false),
            ("a**b*c", "abc", true),
            ("*b*c*", "cb", false),
            ("*ab*ab", "abab", true),
        ] {
            assert_eq!(super::matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}
