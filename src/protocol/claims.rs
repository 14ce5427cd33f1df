//! What a machine says of itself when it asks to join. It helps an operator to recognise the machine, and proves nothing.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

const SERIAL_HEADER: &str = "X-Serial";
const HOSTNAME_HEADER: &str = "X-Hostname";
const OBSTACLE_HEADER: &str = "X-Obstacle";
/// Every released client sends its version in the `User-Agent`, after this.
const USER_AGENT_PREFIX: &str = "node-authorizer/";
/// Bytes outside ASCII are always encoded too.
const ENCODED: &AsciiSet = &CONTROLS.add(b'%');

// The limits, in bytes of UTF-8. Longer text is cut.
pub const MAX_SERIAL_BYTES: usize = 64;
pub const MAX_HOSTNAME_BYTES: usize = 64;
pub const MAX_VERSION_BYTES: usize = 16;
pub const MAX_OBSTACLE_BYTES: usize = 200;

/// A machine can put any text here, so it must stay text wherever it is shown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    /// The hardware's serial number, or else its UUID.
    pub serial: Option<String>,
    pub hostname: Option<String>,
    /// The client's version.
    pub version: Option<String>,
    /// An error on the machine that blocks its join. The machine reports it through `/dry-run/`, which mints no token.
    pub obstacle: Option<String>,
}

impl Claims {
    /// The version is not among them, because it is in the `User-Agent`.
    pub fn to_headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = Vec::new();
        for (name, text, limit) in [
            (SERIAL_HEADER, &self.serial, MAX_SERIAL_BYTES),
            (HOSTNAME_HEADER, &self.hostname, MAX_HOSTNAME_BYTES),
            (OBSTACLE_HEADER, &self.obstacle, MAX_OBSTACLE_BYTES),
        ] {
            if let Some(text) = text.as_deref().and_then(|text| cut(text, limit)) {
                headers.push((name, utf8_percent_encode(&text, ENCODED).to_string()));
            }
        }
        headers
    }

    /// `header` gives the value of the request's header with a name.
    pub fn from_headers<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Self {
        let decoded = |name, limit| cut(&percent_decode_str(header(name)?).decode_utf8_lossy(), limit);
        let version = header("User-Agent").and_then(|agent| agent.strip_prefix(USER_AGENT_PREFIX));
        Self {
            serial: decoded(SERIAL_HEADER, MAX_SERIAL_BYTES),
            hostname: decoded(HOSTNAME_HEADER, MAX_HOSTNAME_BYTES),
            version: version.and_then(|version| cut(version, MAX_VERSION_BYTES)),
            obstacle: decoded(OBSTACLE_HEADER, MAX_OBSTACLE_BYTES),
        }
    }
}

/// As much of the text as fits, or `None` if it is blank.
fn cut(text: &str, limit: usize) -> Option<String> {
    let text = text.trim();
    let end = (1..=limit.min(text.len())).rfind(|end| text.is_char_boundary(*end))?;
    Some(text[..end].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_travels_as_one_header_and_within_its_limit() {
        let claims = Claims {
            serial: Some("a%41\r\nX-Dry-Run: true".to_owned()),
            hostname: Some(format!("x{}", "é".repeat(100))),
            version: None,
            obstacle: Some("  ".to_owned()),
        };
        let mut headers = claims.to_headers();
        assert!(headers.iter().all(|(_, value)| value.bytes().all(|byte| (b' '..=b'~').contains(&byte))));
        headers.push(("User-Agent", "node-authorizer/0.3.0".to_owned()));
        let read = Claims::from_headers(|name| headers.iter().find(|it| it.0 == name).map(|it| it.1.as_str()));
        let (hostname, version) = (Some(format!("x{}", "é".repeat(31))), Some("0.3.0".to_owned()));
        assert_eq!(read, Claims { serial: claims.serial, hostname, version, obstacle: None });
    }
}
