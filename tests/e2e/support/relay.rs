//! A TCP relay on loopback that can delay or lose traffic.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::wire::read_message;

/// More bytes than a TLS hello has, and fewer than a hello and a client's certificate together.
const LARGER_THAN_A_HELLO: usize = 500;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Flow {
    #[default]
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

#[derive(Default)]
struct State {
    flow: Mutex<Flow>,
    round_trip: Duration,
    connections: AtomicUsize,
    /// The connections with a lower number than this have gone silent.
    first_live: AtomicUsize,
    is_proxy: bool,
    held: AtomicUsize,
    lost: AtomicUsize,
    tunnels: Mutex<Vec<String>>,
}

impl Relay {
    pub fn to(url: &str, flow: Flow) -> Self {
        Self::start(url, State { flow: flow.into(), ..State::default() })
    }

    /// Each direction takes half of `round_trip`, and a new connection takes a whole one, as on a real network.
    pub fn delayed(url: &str, round_trip: Duration) -> Self {
        Self::start(url, State { round_trip, ..State::default() })
    }

    /// An HTTP proxy that sends every `CONNECT` to this one place.
    pub fn proxy_to(url: &str) -> Self {
        Self::start(url, State { is_proxy: true, ..State::default() })
    }

    fn start(url: &str, state: State) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(state));
        let relay = Self { url: format!("https://{}", listener.local_addr().unwrap()), state: state.clone() };
        let target = url.trim_start_matches("https://").to_owned();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (number, state, target) = (state.connections.fetch_add(1, SeqCst), state.clone(), target.clone());
                thread::spawn(move || state.connect(near, &target, number));
            }
        });
        relay
    }

    /// The connections that exist lose all their traffic from now on, as in a failover. New ones work.
    pub fn silence_existing(&self) {
        self.state.first_live.store(self.connections(), SeqCst);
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

    fn connect(&self, mut near: TcpStream, target: &str, number: usize) -> io::Result<()> {
        thread::sleep(self.round_trip);
        if self.is_proxy {
            let (request_line, ..) = read_message(&mut io::BufReader::new(&near))?;
            self.tunnels.lock().unwrap().push(request_line);
            near.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let (far, bytes_asked) = (TcpStream::connect(target)?, AtomicUsize::new(0));
        let is_silent = thread::scope(|scope| {
            let answers = scope.spawn(|| self.pump(&far, &near, false, number, &bytes_asked));
            self.pump(&near, &far, true, number, &bytes_asked) | answers.join().unwrap()
        });
        if is_silent {
            // Closing the sockets would tell the two sides.
            std::mem::forget((near, far));
        }
        Ok(())
    }

    /// Passes on one direction of a connection until it ends. Returns whether the connection has gone silent.
    fn pump(&self, mut from: &TcpStream, to: &TcpStream, is_request: bool, number: usize, asked: &AtomicUsize) -> bool {
        let line = self.delay_line(to.try_clone().unwrap());
        let (mut buffer, mut swallowed) = ([0; 16384], false);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let bytes_asked = asked.fetch_add(if is_request { count } else { 0 }, SeqCst);
            swallowed |= self.flow() == Flow::Swallowed || number < self.first_live.load(SeqCst);
            if is_request && self.flow() == Flow::Held {
                self.held.fetch_add(1, SeqCst);
                while self.flow() == Flow::Held {
                    thread::sleep(Duration::from_millis(5));
                }
            }
            let is_lost = !is_request && bytes_asked > LARGER_THAN_A_HELLO && self.flow() == Flow::AnswerLost;
            self.lost.fetch_add(usize::from(is_lost || swallowed), SeqCst);
            if is_lost || (!swallowed && line.send((Instant::now(), buffer[..count].to_vec())).is_err()) {
                break;
            }
        }
        swallowed |= number < self.first_live.load(SeqCst);
        if !swallowed {
            let _ = line.send((Instant::now(), Vec::new()));
        }
        swallowed
    }

    /// Writes each piece half a round trip after the time that comes with it. An empty piece closes the connection.
    fn delay_line(&self, mut to: TcpStream) -> mpsc::Sender<(Instant, Vec<u8>)> {
        let _ = to.set_nodelay(true);
        let ((sender, pieces), delay) = (mpsc::channel::<(Instant, Vec<u8>)>(), self.round_trip / 2);
        thread::spawn(move || {
            for (sent, bytes) in pieces {
                thread::sleep(delay.saturating_sub(sent.elapsed()));
                if bytes.is_empty() || to.write_all(&bytes).is_err() {
                    return to.shutdown(Shutdown::Both);
                }
            }
            Ok(())
        });
        sender
    }
}
