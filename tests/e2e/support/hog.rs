//! A peer on loopback that takes up the server's room.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, connect, socket};

use super::{Lab, PATIENCE, Server, Wire, allow_many_sockets};

/// Keeps sockets open that have sent only a TLS hello, and opens each again when the server closes it.
/// It stops when dropped.
pub struct Hog(Arc<AtomicBool>);

impl Hog {
    /// Every other client in a test comes from 127.0.0.1.
    pub const ADDRESS: &str = "127.0.0.2";

    pub fn start(lab: &Lab, server: &Server, sockets: usize) -> Self {
        allow_many_sockets();
        let (hello, port) = (Wire::hello(&Wire::config(lab, None)), server.port);
        let open = move || {
            let socket = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).ok()?;
            bind(socket.as_raw_fd(), &format!("{}:0", Self::ADDRESS).parse::<SockaddrIn>().unwrap()).ok()?;
            connect(socket.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, port)).ok()?;
            let mut socket = TcpStream::from(socket);
            socket.write_all(&hello).and_then(|()| socket.set_nonblocking(true)).ok().map(|()| socket)
        };
        let mut sockets: Vec<_> = (0..sockets).map(|_| open()).collect();
        let (hog, started) = (Self(Arc::default()), Instant::now());
        let stopped = hog.0.clone();
        thread::spawn(move || {
            while !stopped.load(SeqCst) && started.elapsed() < PATIENCE {
                for socket in &mut sockets {
                    if !socket.as_mut().is_some_and(is_open) {
                        *socket = open();
                    }
                }
                thread::sleep(Duration::from_millis(20));
            }
        });
        hog
    }
}

fn is_open(socket: &mut TcpStream) -> bool {
    socket.read(&mut [0; 4096]).map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |count| count > 0)
}

impl Drop for Hog {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
