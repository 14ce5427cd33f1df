//! A machine's serial number, as an operator writes it.

use std::fmt;

use super::rows::is_separator;
use crate::base::text::printable;

/// A serial number in lower case, and without the characters that end a word of a machines file. So it can always be
/// written as one word, although firmware has numbers such as `VMware-56 4d 1a`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(String);

impl Serial {
    const PREFIX: &str = "serial:";

    /// Normalises a serial number. Returns `None` if the text has nothing but separators and `#`.
    pub fn new(number: &str) -> Option<Self> {
        let is_kept = |character: &char| !is_separator(*character) && *character != '#';
        let kept: String = number.chars().filter(is_kept).collect();
        (!kept.is_empty()).then(|| Self(printable(&kept).to_ascii_lowercase()))
    }

    /// What follows `serial:`, if the word starts with that.
    pub(super) fn number_in(word: &str) -> Option<&str> {
        let (start, number) = word.split_at_checked(Self::PREFIX.len())?;
        start.eq_ignore_ascii_case(Self::PREFIX).then_some(number)
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", Self::PREFIX, self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_becomes_one_word_that_reads_back_the_same() {
        for (number, expected) in
            [("VMware-56 4D", "serial:vmware-564d"), ("a#b;\nban c\u{1b}", r"serial:abbanc\u{1b}")]
        {
            let serial = Serial::new(number).unwrap();
            assert_eq!(serial.to_string(), expected);
            assert_eq!(Serial::number_in(expected).and_then(Serial::new), Some(serial));
        }
        assert_eq!(Serial::new(" ,"), None);
    }
}
