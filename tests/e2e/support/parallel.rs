//! Doing many things at once.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::{Lab, Server, Wire};

/// Does `work` for each number below `count` on `width` threads that start together; returns the seconds.
pub fn in_parallel(count: usize, width: usize, work: impl Fn(usize) + Sync) -> f64 {
    let (start, next) = (Barrier::new(width + 1), AtomicUsize::new(0));
    let started = thread::scope(|scope| {
        for _ in 0..width {
            let lane = || {
                start.wait();
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|number| *number < count)
                    .for_each(&work);
            };
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, lane).unwrap();
        }
        thread::sleep(Duration::from_millis(100));
        let started = Instant::now();
        start.wait();
        started
    });
    started.elapsed().as_secs_f64()
}

impl Lab {
    /// Sends a request for a token, and leaves the answer to be read from the connection.
    pub fn ask_without_waiting(&self, server: &Server, name: &str) -> Wire {
        let mut wire = self.connect(server, Some("client"));
        wire.send(format!("POST /authorize/{name} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        wire
    }
}
