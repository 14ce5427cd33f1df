//! `client --dry-run`.

use crate::support::*;

/// The mark and the step of each line.
fn marks(finished: &Finished) -> Vec<String> {
    finished.stdout.lines().map(|line| line[..19].split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[track_caller]
fn assert_fails(finished: Finished, code: i32, step: &str, why: &str) {
    let line = finished.stdout.lines().find(|line| line.starts_with(&format!("FAIL  {step}")));
    assert_has(line.unwrap_or(&finished.stderr), why);
    assert!(line.is_some(), "{}", finished.stdout);
    finished.ends(code, why);
}

#[test]
#[ignore = "needs tests/run"]
fn it_runs_the_real_decision_and_mints_and_writes_nothing() {
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    let server = lab.server(&cluster, "x509", &[]);
    let mut client = lab.machine(&cluster, &format!("https://127.0.0.1:9,{}", server.url), "new");
    let finished = client.args(["--dry-run", "--kubelet-env", &lab.file("env")]).finish().succeeds();
    let expected = "ok configuration,ok clock,ok kubelet,ok identity,warn server,ok server,ok decision,ok api server";
    assert_eq!(marks(&finished).join(","), expected);
    assert_has(&finished.stdout, "would grant a token for the name new");
    assert_has(&server.logs("event=dry-run"), "outcome=allowed reason=- token=-");
    assert!(cluster.token_count() == 0 && !lab.has("env") && !lab.has("bootstrap.kubeconfig"));
}

#[test]
#[ignore = "needs tests/run"]
fn the_failing_line_has_the_reason_and_the_remedy_and_sets_the_exit_status() {
    let (cluster, lab, live) = (need!(Cluster::shared()), Lab::new(), unique("live"));
    let server = lab.server(cluster, "x509", &["--machines", &lab.write("bans", "ban outlaw")]);
    cluster.add_node(&live, "True", json!({}));
    let run = |name: &str, more: &[&str]| lab.machine(cluster, &server.url, name).arg("--dry-run").args(more).finish();

    assert_fails(run("outlaw", &[]), 3, "decision", "remove the ban");
    assert_fails(run(&live, &[]), 1, "decision", "name-in-use");
    assert_fails(run("new", &["--kubeapi-ca", &lab.file("ca.pem")]), 1, "api server", "--kubeapi-ca");
    assert_fails(run("new", &["--tls-client-ca", &lab.write("empty", "")]), 2, "configuration", "is empty");
    assert_fails(run("new", &["--kubeapi-url=nowhere"]), 2, "configuration", "--kubeapi-url");
    assert_fails(
        lab.machine(cluster, "https://127.0.0.1:9", "new").arg("--dry-run").finish(),
        1,
        "decision",
        "--node-url",
    );

    lab.give_kubelet_a_certificate("new", 1);
    assert_fails(run("new", &[]), 2, "kubelet", "another CA");
    assert_fails(run("other", &[]), 2, "kubelet", "not for the node other");
    assert_has(&lab.machine(cluster, &server.url, "new").finish().succeeds().stderr, "is not from a CA in");
}
