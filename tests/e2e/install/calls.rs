//! `install` over a poor link to the API server.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;

fn is_write_of_the_file(call: &ApiCall) -> bool {
    call.is_write() && call.path.ends_with("/node-authorizer-machines")
}

#[test]
#[ignore = "needs tests/run"]
fn a_run_with_nothing_new_makes_few_calls_and_comes_through_failures() {
    let site = need!(Site::new());
    site.add_line("a", &format!("{}\nban edge-1", enrolment(1)));
    site.install("a", &[]).succeeds();
    let proxy = ApiProxy::to(&site.cluster);
    let before = site.state("a");
    site.through(&proxy, site.command("a", &[])).finish().succeeds();
    // Ten seconds at 0.1 s a round trip are 100 round trips, and opening connections takes some of them.
    let calls: Vec<_> = proxy.take_calls().iter().map(|call| format!("{} {}", call.method, call.path)).collect();
    assert!(calls.len() <= 70, "{} calls: {calls:#?}", calls.len());

    proxy.disturb_share(0.1);
    site.through(&proxy, site.command("a", &[])).finish().succeeds();
    assert_eq!(site.state("a"), before);
}

#[test]
#[ignore = "needs tests/run"]
fn a_run_whose_write_gets_no_answer_tells_the_truth() {
    let site = need!(Site::new());
    let proxy = ApiProxy::to(&site.cluster);
    let run = || site.through(&proxy, site.command("a", &[])).finish();
    site.add_line("a", &enrolment(1));
    let is_first = AtomicBool::new(true);
    proxy.inject(move |call| {
        (is_write_of_the_file(call) && is_first.swap(false, SeqCst)).then_some(ApiFault::LostAnswer)
    });
    run().succeeds();
    assert_has(&site.cluster_machines(), &enrolment(1));

    // From the write on, no answer comes.
    site.add_line("a", &enrolment(2));
    let has_written = AtomicBool::new(false);
    proxy.inject(move |call| {
        has_written.fetch_or(is_write_of_the_file(call), SeqCst);
        has_written.load(SeqCst).then_some(ApiFault::LostAnswer)
    });
    let error = run().ends(1, "run the same command again").stderr;
    assert!(!error.contains("nothing was applied"), "{error}");
    assert_has(&site.cluster_machines(), &enrolment(2));
    site.install("a", &[]).succeeds();
    assert_eq!(site.cluster_machines(), site.machines("a"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_run_that_died_is_finished_by_the_next() {
    let site = need!(Site::new());
    let proxy = ApiProxy::to(&site.cluster);
    let run = |image: &str| site.through(&proxy, site.command("a", &["--image", image])).finish();
    let before = site.state("a");
    proxy.fail_when(|call| call.path.ends_with("/kubelet-config"));
    run("ours:2").ends(1, "nothing was applied");
    proxy.fail_when(|call| call.path.contains("daemonsets") && call.query.contains("dryRun"));
    run("ours:2").ends(1, "nothing was applied");
    assert_eq!(site.state("a"), before);

    proxy.answer_with(|call| (call.is_write() && call.path.contains("daemonsets")).then_some(403));
    for (image, remembers) in [("ours:5", true), ("ours:6", false)] {
        site.copy("a", "before");
        site.add_line("a", &format!("node {} zone=1", image.replace(':', "-")));
        run(image).ends(1, "cannot apply DaemonSet");
        if !remembers {
            for file in ["seen.json", "settings.json"] {
                site.lab.write(&format!("a/{file}"), site.lab.read(&format!("before/{file}")));
            }
        }
        site.install("a", &[]).succeeds();
        assert_eq!((site.image(), site.cluster_machines()), (image.into(), site.machines("a")));
    }
}
