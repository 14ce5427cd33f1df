//! A TCP relay on loopback that can lose traffic.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::wire::read_message;

/// And smaller than a hello and a client's certificate together.
const LARGER_THAN_A_HELLO: usize = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Open,
    /// What either side sends is lost, and neither learns of it. A connection never recovers.
    Swallowed,
    /// Requests wait until the flow changes.
    Held,
    /// The handshake passes, and the connection is cut in place of the first answer after it.
    AnswerLost,
}

pub struct Relay {
    pub url: String,
    state: Arc<State>,
}

struct State {
    flow: Mutex<Flow>,
    connections: AtomicUsize,
    held: AtomicUsize,
    lost: AtomicUsize,
    tunnels: Mutex<Vec<String>>,
}

impl Relay {
    pub fn to(url: &str, flow: Flow) -> Self {
        Self::start(url, flow, false)
    }

    /// An HTTP proxy that sends every `CONNECT` to this one place.
    pub fn proxy_to(url: &str) -> Self {
        Self::start(url, Flow::Open, true)
    }

    fn start(url: &str, flow: Flow, is_proxy: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (connections, held, lost, tunnels) = Default::default();
        let state = Arc::new(State { flow: flow.into(), connections, held, lost, tunnels });
        let relay = Self { url: format!("https://{}", listener.local_addr().unwrap()), state: state.clone() };
        let target = url.trim_start_matches("https://").to_owned();
        thread::spawn(move || {
            for mut near in listener.incoming().flatten() {
                state.connections.fetch_add(1, SeqCst);
                if is_proxy {
                    state.tunnels.lock().unwrap().push(read_message(&mut io::BufReader::new(&near)).unwrap().0);
                    near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                }
                let Ok(far) = TcpStream::connect(&target) else { continue };
                let requests = Arc::new(AtomicUsize::new(0));
                for (from, to, is_request) in [(&near, &far, true), (&far, &near, false)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let (state, requests) = (state.clone(), requests.clone());
                    thread::spawn(move || state.pump(from, to, is_request, &requests));
                }
            }
        });
        relay
    }

    pub fn set(&self, flow: Flow) {
        *self.state.flow.lock().unwrap() = flow;
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }

    pub fn held(&self) -> usize {
        self.state.held.load(SeqCst)
    }

    pub fn lost(&self) -> usize {
        self.state.lost.load(SeqCst)
    }

    /// The request line of each `CONNECT`.
    pub fn tunnels(&self) -> Vec<String> {
        self.state.tunnels.lock().unwrap().clone()
    }
}

impl State {
    fn flow(&self) -> Flow {
        *self.flow.lock().unwrap()
    }

    fn pump(&self, mut from: TcpStream, mut to: TcpStream, is_request: bool, requests: &AtomicUsize) {
        let _ = to.set_nodelay(true);
        let (mut buffer, mut swallowed) = ([0; 16384], false);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let bytes_asked = requests.fetch_add(if is_request { count } else { 0 }, SeqCst);
            swallowed |= self.flow() == Flow::Swallowed;
            if is_request && self.flow() == Flow::Held {
                self.held.fetch_add(1, SeqCst);
                while self.flow() == Flow::Held {
                    thread::sleep(Duration::from_millis(5));
                }
            }
            let is_lost = !is_request && bytes_asked > LARGER_THAN_A_HELLO && self.flow() == Flow::AnswerLost;
            self.lost.fetch_add(usize::from(is_lost || swallowed), SeqCst);
            if is_lost || (!swallowed && to.write_all(&buffer[..count]).is_err()) {
                break;
            }
        }
        if swallowed {
            // Closing would tell the other side.
            return std::mem::forget((from, to));
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}
