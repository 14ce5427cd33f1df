//! Several administrators, each with a copy of the folder.

use std::sync::{Mutex, mpsc};

use super::*;

const UNSEEN: &str = "this would undo what the folder has not seen";

#[test]
#[ignore = "needs tests/run"]
fn no_copy_of_the_folder_undoes_what_it_has_not_seen() {
    let site = need!(Site::new());
    an_old_copy_is_refused_or_brought_up_to_date(&site);
    a_clone_needs_no_key_and_follows_edits_by_hand(&site);
    of_two_runs_at_once_one_wins(&site);
    a_ban_that_races_a_run_is_kept(&site);
    a_run_that_died_is_finished_by_the_next(&site);
}

fn an_old_copy_is_refused_or_brought_up_to_date(site: &Site) {
    ["edited", "untouched", "forced"].iter().for_each(|copy| site.copy("a", copy));
    site.add_line("a", &format!("ban stolen\n{}", enrolment(1)));
    let before = site.state("a");
    let planned = site.install("a", &["--image=ours:2", "--dry-run"]).succeeds().stdout;
    assert_eq!(site.state("a"), before);
    let done = site.install("a", &["--image=ours:2"]).succeeds().stdout;
    for said in [planned, done] {
        let enrols = format!("enrols {}", enrolment(1));
        for line in
            ["bans stolen", &enrols, "sets image to ours:2, from registry.test/ours:1", "stolen matches no Node"]
        {
            assert_has(&said, line);
        }
        assert!(!said.contains("Next,"));
    }
    assert!(site.is_shut_out("stolen"));

    site.add_line("edited", "node edge-* rack=1");
    let said = site.refuses("edited", &[], UNSEEN);
    for fact in ["ban stolen", &enrolment(1)] {
        assert_has(&said, &format!("only the cluster has: {fact}"));
    }
    assert_has(
        &site.refuses("untouched", &["--image=registry.test/ours:1"], UNSEEN),
        "only the cluster has: image=ours:2",
    );
    assert_has(&site.install("untouched", &[]).succeeds().stdout, "takes a change from the cluster, which bans stolen");
    assert_eq!(site.machines("untouched"), site.machines("a"));
    assert_eq!(site.lab.read("untouched/settings.json"), site.lab.read("a/settings.json"));

    // A merge in git brings the others' lines, with other line ends, and leaves either side's memory.
    site.lab.write("edited/machines", (site.machines("a") + "node edge-* rack=1\n").replace('\n', "\r\n"));
    let own = site.lab.read("edited/seen.json");
    site.lab.write("edited/seen.json", format!("<<<<<<<\n{own}=======\n{}>>>>>>>\n", site.lab.read("a/seen.json")));
    site.refuses("edited", &[], "keep your own");
    site.lab.write("edited/seen.json", own);
    assert_has(&site.install("edited", &[]).succeeds().stdout, "adds the line node edge-* rack=1");
    assert_eq!(site.image(), "ours:2");

    site.add_line("forced", &enrolment(2));
    assert_has(&site.install("forced", &["--force"]).succeeds().stdout, "stolen stays shut out");
    assert!(site.is_shut_out("stolen") && !site.cluster_machines().contains("stolen"));
    site.install("a", &[]).succeeds();
}

fn a_clone_needs_no_key_and_follows_edits_by_hand(site: &Site) {
    site.clone_folder("a", "clone");
    let secret = data(&site.cluster, "secrets/node-authorizer");
    site.add_line("clone", &enrolment(3));
    site.install("clone", &["--image=ours:3"]).succeeds();
    assert_has(&site.install("clone", &["--print"]).succeeds().stdout, &enrolment(3));
    site.refuses("clone", &["--machine=new"], "needs the CA's key");
    assert_eq!((data(&site.cluster, "secrets/node-authorizer"), site.image()), (secret, "ours:3".into()));
    assert!(!site.state("clone").1.contains("-key.pem"));

    let by_hand = ["-n=kube-system", "set", "image", "daemonset/node-authorizer", "node-authorizer=ours:4"];
    site.cluster.kubectl(&by_hand).finish().succeeds();
    site.install("clone", &[]).succeeds();
    assert_has(&site.lab.read("clone/settings.json"), "ours:4");

    // A new key for the server, as after a theft of the Secret.
    site.install("a", &[]).succeeds();
    site.copy("a", "old-key");
    ["a/pki/server.pem", "a/pki/server-key.pem"]
        .iter()
        .for_each(|file| std::fs::remove_file(site.lab.file(file)).unwrap());
    site.install("a", &[]).succeeds();
    assert_has(&site.refuses("old-key", &[], UNSEEN), "only the cluster has: server.pem with the key");
}

/// The command, with a token and through a proxy.
fn through(site: &Site, proxy: &ApiProxy, mut command: Command) -> Command {
    let kubectl = |words: &str| site.cluster.kubectl(&words.split(' ').collect::<Vec<_>>()).finish().stdout;
    kubectl("create serviceaccount operator");
    kubectl("create clusterrolebinding operator --clusterrole=cluster-admin --serviceaccount=default:operator");
    let config = site.cluster.kubeconfig(json!({"token": kubectl("create token operator").trim()})).to_string();
    command.env("KUBECONFIG", site.lab.write("proxied", config.replace(&site.cluster.url, &proxy.url)));
    command
}

/// Starts a command, and holds its first real write to this path, or with this text, until the sender is dropped.
fn held_at(site: &Site, mark: &'static str, command: Command) -> (Background, mpsc::Sender<()>) {
    let (proxy, (arrive, arrived), (release, released)) =
        (ApiProxy::to(&site.cluster), mpsc::channel(), mpsc::channel());
    let released = Mutex::new(released);
    proxy.answer_with(move |call| {
        if call.is_write() && (call.path.ends_with(mark) || call.body.contains(mark)) && !call.query.contains("dryRun")
        {
            let _ = arrive.send(());
            let _ = released.lock().unwrap().recv();
        }
        None
    });
    let run = through(site, &proxy, command).start();
    arrived.recv_timeout(PATIENCE).unwrap();
    (run, release)
}

fn of_two_runs_at_once_one_wins(site: &Site) {
    site.copy("a", "b");
    let (mut slow, release) = held_at(site, "/node-authorizer-machines", site.command("b", &["--image=ours:slow"]));
    site.install("a", &["--image=ours:quick"]).succeeds();
    let before = site.state("b");
    drop(release);
    slow.wait().ends(2, "somebody else has just changed");
    assert_eq!((site.state("b"), site.image()), (before, "ours:quick".into()));

    // A run that has won, and is then overtaken, stops.
    let (mut slow, release) = held_at(site, "/secrets/node-authorizer", site.command("a", &["--image=ours:slow"]));
    site.install("b", &[]).succeeds();
    site.install("b", &["--image=ours:later"]).succeeds();
    drop(release);
    slow.wait().ends(1, "a later run has changed the settings");
    assert_eq!(site.image(), "ours:later");
}

fn a_ban_that_races_a_run_is_kept(site: &Site) {
    let ban = |name: &str| admin(&site.cluster, &["ban", "--force", name]);
    let has_both = |name: &str, number: u8| {
        let file = site.cluster_machines();
        assert!(file.contains(&format!("ban {name}\n")) && file.contains(&enrolment(number)), "{file}");
        assert!(site.is_shut_out(name));
    };
    site.install("a", &[]).succeeds();

    // The ban comes after the run has read the file, and before it writes.
    site.add_line("a", &enrolment(4));
    let (mut run, release) = held_at(site, "/node-authorizer-machines", site.command("a", &[]));
    ban("early").finish().succeeds();
    drop(release);
    run.wait().ends(2, "somebody else has just changed");
    assert_has(&site.refuses("a", &[], UNSEEN), "only the cluster has: ban early");
    site.add_line("a", "ban early");

    // It comes once the run has written the file, and does not stop that run.
    let (mut run, release) = held_at(site, "/secrets/node-authorizer", site.command("a", &[]));
    ban("late").finish().succeeds();
    drop(release);
    run.wait().succeeds();
    has_both("early", 4);
    has_both("late", 4);

    // A whole run comes after the ban has read the file, and before it writes.
    site.install("a", &[]).succeeds();
    site.add_line("a", &enrolment(5));
    let (mut slow, release) = held_at(site, "/node-authorizer-machines", ban("slow"));
    site.install("a", &[]).succeeds();
    assert!(site.is_shut_out("slow"));
    drop(release);
    slow.wait().succeeds();
    has_both("slow", 5);
}

fn a_run_that_died_is_finished_by_the_next(site: &Site) {
    let proxy = ApiProxy::to(&site.cluster);
    proxy.fail_when(|call| call.path.ends_with("/kubelet-config"));
    through(site, &proxy, site.command("a", &[])).finish().ends(1, "nothing was applied");
    proxy.fail_when(|call| call.path.contains("daemonsets") && call.query.contains("dryRun"));
    through(site, &proxy, site.command("a", &[])).finish().ends(1, "nothing was applied");
    proxy.fail_when(|call| call.is_write() && call.path.contains("daemonsets") && !call.query.contains("dryRun"));
    site.install("a", &[]).succeeds();
    for (image, remembers) in [("ours:5", true), ("ours:6", false)] {
        site.copy("a", "before");
        site.add_line("a", &format!("node {} zone=1", image.replace(':', "-")));
        through(site, &proxy, site.command("a", &["--image", image])).finish().ends(1, "cannot apply DaemonSet");
        if !remembers {
            for file in ["seen.json", "settings.json"] {
                site.lab.write(&format!("a/{file}"), site.lab.read(&format!("before/{file}")));
            }
        }
        site.install("a", &[]).succeeds();
        assert_eq!((site.image(), site.cluster_machines()), (image.into(), site.machines("a")));
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_ban_is_lifted_only_when_the_folder_drops_it_and_every_server_has_the_file() {
    let site = need!(Site::new());
    let pods = [Pod::start(&site.cluster), Pod::start(&site.cluster)];
    let waiting = |timeout: &str| site.install("a", &["--timeout", timeout]);
    site.add_line("a", &format!("{}\nban one\nban two\nban three\nban by-hand", enrolment(1)));
    waiting("100s").succeeds();
    assert!(pods.iter().all(|pod| pod.machines_file() == site.machines("a")) && site.is_shut_out("one"));
    let list = "/apis/rbac.authorization.k8s.io/v1/clusterroles/node-authorizer-banned";
    let names = site.cluster.get(list).unwrap()["metadata"]["annotations"]["node-authorizer/shut-out"].clone();
    let names = format!("{} by-hand", names.as_str().unwrap());
    site.cluster.must("PATCH", list, json!({"metadata": {"annotations": {"node-authorizer/shut-out": names}}}));

    site.admin(&["ban", "edge-1"]).succeeds();
    site.install("a", &[]).succeeds();
    assert_has(&site.machines("a"), "ban edge-1");

    ["ban one", "ban by-hand", "ban edge-1"].iter().for_each(|line| site.remove_line("a", line));
    pods[1].hold_volumes(true);
    assert_has(&waiting("0s").succeeds().stdout, "no ban is lifted until");
    waiting("1s").ends(1, "not every server has loaded");
    assert!(site.is_shut_out("one"));
    pods[1].hold_volumes(false);
    let said = waiting("100s").succeeds().stdout;
    ["one is no longer shut out", "edge-1 stays shut out by another ban"].iter().for_each(|it| assert_has(&said, it));
    assert_eq!(["one", "by-hand", "edge-1"].map(|name| site.is_shut_out(name)), [false, true, true]);

    // Somebody bans the name again while the run waits for the servers.
    site.remove_line("a", "ban two");
    pods[1].hold_volumes(true);
    let mut run = site.command("a", &["--timeout=100s"]).start();
    run.logs("not every server has loaded");
    site.admin(&["ban", "--force", "two"]).succeeds();
    pods[1].hold_volumes(false);
    run.wait().succeeds();
    assert!(site.is_shut_out("two"));

    // Or at the last moment, when the run has found no line and is about to lift the shut-out.
    site.install("a", &[]).succeeds();
    site.remove_line("a", "ban two");
    site.install("a", &[]).succeeds();
    let (mut run, release) = held_at(&site, r#""node-authorizer/shut-out":"#, site.command("a", &["--timeout=100s"]));
    site.admin(&["ban", "--force", "two"]).succeeds();
    drop(release);
    run.wait().succeeds();
    assert!(site.is_shut_out("two"));

    let edited = json!({"data": {"machines": site.cluster_machines().replace("ban three\n", "")}});
    site.cluster.must("PATCH", &format!("{KUBE_SYSTEM}/configmaps/node-authorizer-machines"), edited);
    for _ in 0..2 {
        assert_has(&waiting("100s").succeeds().stdout, "run `node-authorizer unban three`");
    }
    assert!(site.is_shut_out("three"));
}
