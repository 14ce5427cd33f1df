//! The lines of a file that people edit and merge.

/// Each line without its end.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    lines_with_ends(text).map(|line| line.trim_end_matches(['\r', '\n']))
}

/// Each line with its end, which is LF, CRLF or CR.
pub fn lines_with_ends(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let length = match rest.find(['\r', '\n']) {
            Some(end) if rest[end..].starts_with("\r\n") => end + 2,
            Some(end) => end + 1,
            None => rest.len(),
        };
        let (line, after) = rest.split_at(length);
        rest = after;
        Some(line).filter(|line| !line.is_empty())
    })
}

/// The line end to use for lines that are added to this text.
pub fn line_end_of(text: &str) -> &'static str {
    if text.contains("\r\n") { "\r\n" } else { "\n" }
}

/// Whether this is one of the lines that git puts around the two sides of a conflict.
pub fn is_conflict_marker(line: &str) -> bool {
    let first_word = line.split_ascii_whitespace().next().unwrap_or_default();
    ["<<<<<<<", "|||||||", "=======", ">>>>>>>"].contains(&first_word)
}
