//! Asking a container runtime for its version, which is also kubelet's first question.
//!
//! The call is gRPC over HTTP/2 (RFC 9113). We need only to know whether it succeeds, and the frames' types tell that:
//! a reply has a DATA frame, and an error has nothing but HEADERS.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};

const TIMEOUT: Duration = Duration::from_secs(5);
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const REQUEST_HEADERS: [(&str, &str); 6] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":path", "/runtime.v1.RuntimeService/Version"),
    (":authority", "localhost"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
];
/// One gRPC message that is not compressed and has no bytes.
const EMPTY_MESSAGE: [u8; 5] = [0; 5];
/// Far more than the few that a server sends before its answer.
const MAX_FRAMES: usize = 32;

// The types of frames.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
// Their flags.
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
// The streams.
const CONNECTION: u32 = 0;
const OUR_CALL: u32 = 1;

pub fn check_version_call(mut socket: UnixStream) -> Result<()> {
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.write_all(&request())?;
    for _ in 0..MAX_FRAMES {
        let (kind, flags) = read_frame(&mut socket).context("it does not answer a gRPC call")?;
        match kind {
            DATA => return Ok(()),
            HEADERS if flags & END_STREAM != 0 => break,
            RST_STREAM | GOAWAY => break,
            _ => {}
        }
    }
    bail!("it refuses the call runtime.v1.RuntimeService/Version")
}

fn request() -> Vec<u8> {
    // In HPACK (RFC 7541), a zero starts a header that is written out. A length under 127 takes one byte.
    let mut headers = Vec::new();
    for (name, value) in REQUEST_HEADERS {
        headers.push(0);
        for text in [name, value] {
            headers.push(text.len() as u8);
            headers.extend(text.as_bytes());
        }
    }
    [
        PREFACE.to_vec(),
        frame(SETTINGS, 0, CONNECTION, &[]),
        frame(HEADERS, END_HEADERS, OUR_CALL, &headers),
        frame(DATA, END_STREAM, OUR_CALL, &EMPTY_MESSAGE),
    ]
    .concat()
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Gives the frame's type and flags, and passes over its payload.
fn read_frame(socket: &mut UnixStream) -> io::Result<(u8, u8)> {
    let mut head = [0; 9];
    socket.read_exact(&mut head)?;
    let [high, middle, low, kind, flags, ..] = head;
    let length = u32::from_be_bytes([0, high, middle, low]);
    io::copy(&mut socket.take(length.into()), &mut io::sink())?;
    Ok((kind, flags))
}
