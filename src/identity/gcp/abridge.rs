//! Reads JSON without keeping its long strings. Start-up scripts make an instance's metadata as
//! large as 512 KB, and every worker may be reading one.

use std::io::{self, BufReader, Read};

/// Above any cluster's name.
const LONGEST_STRING: usize = 1024;

/// The same JSON, with each long string left empty.
pub fn without_long_strings(json: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut kept = Vec::new();
    let mut bytes = BufReader::new(json).bytes();
    while let Some(byte) = bytes.next().transpose()? {
        kept.push(byte);
        if byte != b'"' {
            continue;
        }
        let (start, mut length, mut escaped) = (kept.len(), 0, false);
        loop {
            let byte = bytes.next().ok_or(io::ErrorKind::UnexpectedEof)??;
            if byte == b'"' && !escaped {
                break;
            }
            escaped = byte == b'\\' && !escaped;
            length += 1;
            if length <= LONGEST_STRING { kept.push(byte) } else { kept.truncate(start) }
        }
        kept.push(b'"');
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_long_strings_are_emptied_whatever_they_hold() {
        let script = r#"", "key": "cluster-name", "value": "é\"#.repeat(100);
        let with = |long: &str| json!([{"a": "x\"\\", "b": long, "c": 1}, "y".repeat(LONGEST_STRING), long]);
        let kept = without_long_strings(&mut with(&script).to_string().as_bytes()).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&kept).unwrap(), with(""));
        assert!(without_long_strings(&mut &br#"["cut off\""#[..]).is_err());
    }
}
