//! The little of HTTP/1.1 that the server speaks. Nothing here does I/O.

use std::fmt;
use std::io::Write;

use ureq::http::StatusCode;
use zeroize::Zeroizing;

use crate::base::random;
use crate::protocol::{REQUEST_ID_HEADER, Reason, Refusal};

/// The largest real request, Azure's, has a head of 300 bytes and a body of 5 KiB.
pub const MAX_HEAD_BYTES: usize = 8 << 10;
pub const MAX_BODY_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 64;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    /// Without the query.
    pub path: String,
    pub body: Zeroizing<Vec<u8>>,
    headers: Vec<(String, String)>,
}

impl Request {
    /// The value of the first header with this name, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    Incomplete { expects_continue: bool },
    Complete { request: Request, length: usize },
}

pub fn parse(input: &[u8]) -> Result<Parsed, Refusal> {
    let head_too_large =
        || Reason::TooLarge.because(format!("the head is over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers"));
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let head_length = match head.parse(&input[..input.len().min(MAX_HEAD_BYTES)]) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if input.len() < MAX_HEAD_BYTES => {
            return Ok(Parsed::Incomplete { expects_continue: false });
        }
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(head_too_large()),
        Err(error) => return Err(Reason::BadRequest.because(format!("this is not HTTP/1.1: {error}"))),
    };
    let values = |name: &'static str| {
        head.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    };
    if values("transfer-encoding").next().is_some() {
        return Err(Reason::BadRequest.because("the body needs a Content-Length, not a Transfer-Encoding"));
    }
    let mut lengths = values("content-length");
    let body_length = match (lengths.next(), lengths.next()) {
        (None, _) => 0,
        (Some(digits), None) if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) => {
            String::from_utf8_lossy(digits).parse().unwrap_or(usize::MAX)
        }
        _ => return Err(Reason::BadRequest.because("the Content-Length is not one number")),
    };
    if body_length > MAX_BODY_BYTES {
        return Err(Reason::TooLarge.because(format!("the body is over {MAX_BODY_BYTES} bytes")));
    }
    let length = head_length + body_length;
    let Some(body) = input.get(head_length..length) else {
        let expects_continue = values("expect").any(|value| value.eq_ignore_ascii_case(b"100-continue"));
        return Ok(Parsed::Incomplete { expects_continue });
    };
    let path = head.path.unwrap_or_default().split('?').next().unwrap_or_default().to_owned();
    let as_text = |header: &httparse::Header| (header.name.to_owned(), String::from_utf8_lossy(header.value).into());
    let request = Request {
        method: head.method.unwrap_or_default().to_owned(),
        path,
        body: body.to_vec().into(),
        headers: head.headers.iter().map(as_text).collect(),
    };
    Ok(Parsed::Complete { request, length })
}

/// Ties an answer to its audit line.
#[derive(Clone, Copy)]
pub struct RequestId(u64);

impl RequestId {
    pub fn generate() -> Self {
        Self(random::number())
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

pub struct Response {
    pub id: RequestId,
    pub status: u16,
    pub content_type: &'static str,
    pub body: Zeroizing<Vec<u8>>,
    /// The answer to a `HEAD` states the body's length, and leaves the body out.
    pub head_only: bool,
    /// Whether the peer may send another request on this connection.
    pub keeps_connection: bool,
}

impl Response {
    pub fn new(id: RequestId, status: u16, content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self { id, status, content_type, body: body.into().into(), head_only: false, keeps_connection: false }
    }

    pub fn to_bytes(&self) -> Zeroizing<Vec<u8>> {
        let Self { id, status, content_type, body, head_only, keeps_connection } = self;
        let phrase = StatusCode::from_u16(*status).ok().and_then(|code| code.canonical_reason()).unwrap_or_default();
        let mut bytes = Zeroizing::new(Vec::with_capacity(256 + body.len()));
        let _ = write!(
            bytes,
            "HTTP/1.1 {status} {phrase}\r\nNode-Authorizer-Version: v{}\r\n{REQUEST_ID_HEADER}: {id}\r\n\
             Content-Type: {content_type}\r\nContent-Length: {}\r\n{}{}\r\n",
            crate::VERSION,
            body.len(),
            if *status == 503 { "Retry-After: 1\r\n" } else { "" },
            if *keeps_connection { "" } else { "Connection: close\r\n" },
        );
        if !head_only {
            bytes.extend_from_slice(body);
        }
        bytes
    }
}
