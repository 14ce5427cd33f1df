//! JSON with its long strings cut short. A parser holds a string whole, and a node can write one of a megabyte into
//! any field that we read.

use std::io::{self, Read};

/// The count of bytes that are left of an escape, just after its backslash. `\u` has four more, and the others none.
const AFTER_BACKSLASH: u8 = 5;

pub struct Abridged {
    json: Box<dyn Read>,
    max_characters: usize,
    /// How many characters the string has had so far. `None` outside a string.
    characters: Option<usize>,
    left_of_escape: u8,
}

impl Abridged {
    pub fn new(json: Box<dyn Read>, max_characters: usize) -> Self {
        Self { json, max_characters, characters: None, left_of_escape: 0 }
    }

    /// The bytes of one character or escape are all kept or all dropped.
    fn keeps(&mut self, byte: u8) -> bool {
        match (&mut self.characters, self.left_of_escape, byte) {
            (None, _, b'"') => self.characters = Some(0),
            (Some(_), 0, b'"') => self.characters = None,
            // In UTF-8, these bytes go on with the character before them.
            (None, ..) | (Some(_), 0, 0x80..=0xbf) => {}
            (Some(count), 0, _) => {
                *count += 1;
                self.left_of_escape = if byte == b'\\' { AFTER_BACKSLASH } else { 0 };
            }
            (_, AFTER_BACKSLASH, _) if byte != b'u' => self.left_of_escape = 0,
            _ => self.left_of_escape -= 1,
        }
        self.characters.is_none_or(|count| count <= self.max_characters)
    }
}

impl Read for Abridged {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.json.read(buffer)?, 0);
            for position in 0..count {
                buffer[kept] = buffer[position];
                kept += usize::from(self.keeps(buffer[position]));
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_is_cut_between_characters_and_the_rest_is_untouched() {
        let json = r#"{"ab": ["abcd", "\"\\\"\\", "\u003c\u003cé\u003c", "éééé", ""], "c": 12345}"#;
        let cut = r#"{"ab": ["abc", "\"\\\"", "\u003c\u003cé", "ééé", ""], "c": 12345}"#;
        assert_eq!(io::read_to_string(Abridged::new(Box::new(json.as_bytes()), 3)).unwrap(), cut);
    }
}
