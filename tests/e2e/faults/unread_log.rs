//! A log that nobody reads.

use std::io::Read;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn joins_go_on_and_every_line_is_either_written_or_counted() {
    let (cluster, lab, name) = (need!(Cluster::shared()), Lab::new(), unique("unheard"));
    let mut log = UnreadLog::new(&lab);
    let server = log.server(&mut lab.server_command(cluster, "alwaysallow", &[]));

    // Each of these is refused with one long audit line. Together they are more than the queue holds.
    let refusals = 900;
    let bad_name = "_".repeat(400);
    (0..refusals).for_each(|_| assert_eq!(lab.authorize(&server, &bad_name).status, 403));
    cluster.redeem(&lab.authorize(&server, &name).token(), &name);
    assert_eq!([lab.get(&server, "/health").status, lab.get(&server, "/ready").status], [200, 200]);

    let metrics = lab.get(&server, "/metrics").body;
    let counted = metrics.lines().find_map(|line| line.strip_prefix("node_authorizer_dropped_log_lines_total "));

    let report = log.read_until("log lines were dropped");
    let dropped: usize = report.split_once("] ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!(counted.unwrap().parse::<usize>().is_ok_and(|counted| counted > 0 && counted <= dropped), "{metrics}");
    let written = log.text().lines().filter(|line| line.contains("____")).count();
    assert!(written > 0 && written < refusals && written + dropped >= refusals, "{written} and {dropped}");

    lab.authorize(&server, "heard-again").token();
    log.read_until("heard-again");
}

/// A reader that takes a little now and then never looks stuck, so whoever waited for it would wait for every line.
#[test]
#[ignore = "needs tests/run"]
fn a_slow_reader_does_not_hold_up_the_listener() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let mut log = UnreadLog::new(&lab);
    let server = log.server(&mut lab.server_command(cluster, "alwaysallow", &["--verbose"]));
    let mut pipe = std::fs::File::open(format!("/proc/{}/fd/2", server.id())).unwrap();
    let (refusals, path) = (200, format!("/{}", "_".repeat(380)));
    let (started, mut read) = (Instant::now(), Vec::new());
    std::thread::scope(|scope| {
        let asker = scope.spawn(|| {
            // The listener itself logs each of these.
            let method = "A".repeat(380);
            in_parallel(refusals, 20, |_| {
                assert_eq!(lab.connect(&server, None).request(&method, &path, b"").status, 404)
            });
            assert_eq!(lab.get(&server, "/health").status, 200);
        });
        // This is 20 KiB a second. The pipe is full, so there is always something to read.
        while !asker.is_finished() && started.elapsed() < Duration::from_secs(60) {
            let mut part = [0; 1024];
            let length = pipe.read(&mut part).unwrap();
            read.extend(&part[..length]);
            std::thread::sleep(Duration::from_millis(50));
        }
    });
    let count = |text: &[u8]| String::from_utf8_lossy(text).matches(&path).count();
    assert!(count(&read) < refusals / 2, "/health waited for {} lines, and {:?}", count(&read), started.elapsed());
    until("every line has come", || count(&[&read, log.text().as_bytes()].concat()) == refusals);
}

#[test]
#[ignore = "needs tests/run"]
fn sigterm_stops_the_server() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let mut log = UnreadLog::new(&lab);
    let mut server = log.server(&mut lab.server_command(cluster, "alwaysallow", &[]));
    lab.authorize(&server, &unique("last")).token();
    server.signal(Signal::SIGTERM);
    server.wait().succeeds();
}

#[test]
fn the_client_keeps_its_timeout() {
    let lab = Lab::new();
    let mut log = UnreadLog::new(&lab);
    log.fill();
    let mut client = log.attach(&mut lab.lone_client("https://127.0.0.1:9", "alwaysallow", &["--timeout=1s"]));
    assert_eq!(client.start().wait().code, Some(1));
}

#[test]
#[ignore = "needs tests/run"]
fn what_is_queued_at_exit_reaches_a_reader_that_comes_back() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let mut log = UnreadLog::new(&lab);
    let mut server = log.server(&mut lab.server_command(cluster, "alwaysallow", &[]));
    (0..20).for_each(|number| drop(lab.authorize(&server, &format!("queued_{number}"))));
    server.signal(Signal::SIGTERM);
    until("it stops listening", || std::net::TcpStream::connect(("127.0.0.1", server.port)).is_err());
    log.read_until("stopped");
    server.wait().succeeds();
    assert_eq!(log.text().lines().filter(|line| line.contains("queued_")).count(), 20);
}
