//! Cuts the text into rows of words, whether it was typed by hand or saved by a spreadsheet.
//!
//! No valid word holds a space, comma, semicolon or quote. So all of them simply separate words, and there is no need
//! to find out which dialect of CSV a file is in.

use crate::protocol::Identity;

/// Words by which a header row is known.
const COLUMN_NAMES: &str =
    "identity id tpm key hash machine node name nodename host hostname address addresses ip label labels taint taints";

/// A line that has at least one word.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub line: u32,
    /// The line without its remark.
    content: &'a str,
    has_remark: bool,
}

/// The rows that must each be a statement: all but a spreadsheet's header, and the title above it.
pub fn rows(text: &str) -> impl Iterator<Item = Row<'_>> {
    let above_statements = all_rows(text).take_while(|row| !row.may_be_meant_as_statement());
    let header_line = above_statements.filter(Row::is_header).last().map_or(0, |header| header.line);
    all_rows(text).filter(move |row| row.line > header_line)
}

fn all_rows(text: &str) -> impl Iterator<Item = Row<'_>> {
    // A CR alone ends a line too. Otherwise a remark would swallow the bans after it.
    let lines = text.lines().flat_map(|line| line.trim_end().split('\r'));
    let rows = lines.zip(1..).map(|(text, line)| {
        let content = text.split('#').next().unwrap_or_default();
        Row { line, content: content.trim_start_matches('\u{feff}'), has_remark: content.len() < text.len() }
    });
    rows.filter(|row| row.words().next().is_some())
}

impl<'a> Row<'a> {
    pub fn words(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let is_separator = |character: char| character.is_whitespace() || matches!(character, ',' | ';' | '"');
        self.content.split(is_separator).filter(|word| !word.is_empty())
    }

    /// A remark may hold the closing quote, so a row with a remark is not judged.
    pub fn has_unclosed_quote(&self) -> bool {
        !self.has_remark && self.content.matches('"').count() % 2 == 1
    }

    /// Two column names are needed, because a mistyped ban of a node called `host-1` already has one.
    fn is_header(&self) -> bool {
        let is_column_name = |part: &str| COLUMN_NAMES.split(' ').any(|name| name.eq_ignore_ascii_case(part));
        let names_column = |word: &&str| word.split(|letter: char| !letter.is_alphanumeric()).any(is_column_name);
        self.words().filter(names_column).count() >= 2
    }

    /// Such a row is never passed over as a title or a header, even if it is wrong.
    fn may_be_meant_as_statement(&self) -> bool {
        let first = self.words().next().unwrap_or_default().to_ascii_lowercase();
        // A time of day has the form of an identity too, but a source's name starts with a letter.
        let is_identity = |word: &str| word.starts_with(char::is_alphabetic) && word.parse::<Identity>().is_ok();
        first == "ban"
            || (is_one_slip_from_ban(first.as_bytes()) && self.words().count() == 2)
            || (first == "node" && self.content.contains(['=', '*']))
            || self.words().any(is_identity)
    }
}

/// One letter is swapped with its neighbour, missing, wrong or extra.
fn is_one_slip_from_ban(word: &[u8]) -> bool {
    matches!(word, b"abn" | b"bna" | b"an" | b"bn" | b"ba")
        || matches!(word, [_, b'a', b'n'] | [b'b', _, b'n'] | [b'b', b'a', _])
        || matches!(word, [_, b'b', b'a', b'n'] | [b'b', _, b'a', b'n'] | [b'b', b'a', _, b'n'] | [b'b', b'a', b'n', _])
}
