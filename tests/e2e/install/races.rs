//! `install` beside another command that runs at the same time.

use super::*;

const MACHINES_FILE: &str = "/node-authorizer-machines";
const SETTINGS: &str = "/configmaps/node-authorizer";

#[test]
#[ignore = "needs tests/run"]
fn of_two_runs_at_once_the_second_merges_or_stops() {
    let site = need!(Site::new());
    site.copy("a", "b");
    site.add_line("a", &enrolment(1));
    site.add_line("b", &enrolment(2));
    let (mut slow, release) = site.held_at(MACHINES_FILE, site.command("b", &[]));
    site.install("a", &[]).succeeds();
    drop(release);
    slow.wait().succeeds();
    assert!(site.cluster_machines().ends_with(&format!("{}\n{}\n", enrolment(1), enrolment(2))));

    let (mut slow, release) = site.held_at(MACHINES_FILE, site.command("b", &["--image=ours:slow"]));
    site.install("a", &["--image=ours:quick"]).succeeds();
    let before = site.state("b");
    drop(release);
    slow.wait().ends(2, "`image=ours:quick`");
    assert_eq!((site.state("b"), site.image()), (before, "ours:quick".into()));

    // A run that has won, and is then overtaken, stops.
    let (mut slow, release) = site.held_at(SETTINGS, site.command("a", &["--image=ours:slow", "--set=TOKEN_TTL=2m"]));
    site.install("b", &[]).succeeds();
    site.install("b", &["--image=ours:later"]).succeeds();
    drop(release);
    slow.wait().ends(1, "a later run has changed the settings");
    assert_eq!(site.image(), "ours:later");
}

#[test]
#[ignore = "needs tests/run"]
fn a_ban_or_an_unban_that_races_a_run_holds() {
    let site = need!(Site::new());
    let ban = |name: &str| admin(&site.cluster, &["ban", "--force", name]);
    let has_both = |name: &str, number: u8| {
        let file = site.cluster_machines();
        assert!(file.contains(&format!("ban {name}\n")) && file.contains(&enrolment(number)), "{file}");
        assert!(site.is_shut_out(name));
    };

    // The ban comes after the run has read the file, and before it writes.
    site.add_line("a", &enrolment(1));
    let (mut run, release) = site.held_at(MACHINES_FILE, site.command("a", &[]));
    ban("early").finish().succeeds();
    drop(release);
    run.wait().succeeds();
    has_both("early", 1);

    // It comes once the run has written the file.
    site.add_line("a", &enrolment(2));
    let (mut run, release) = site.held_at(SETTINGS, site.command("a", &["--set=TOKEN_TTL=2m"]));
    ban("late").finish().succeeds();
    drop(release);
    run.wait().succeeds();
    has_both("late", 2);

    // A whole run comes after the ban has read the file, and before it writes.
    site.add_line("a", &enrolment(3));
    let (mut slow, release) = site.held_at(MACHINES_FILE, ban("slow"));
    site.install("a", &[]).succeeds();
    drop(release);
    slow.wait().succeeds();
    has_both("slow", 3);

    // An unban comes before the run writes the file, or as it is about to shut the name out.
    for (name, held_write, number) in [("early", MACHINES_FILE, 4), ("late", "/clusterroles/node-authorizer-banned", 5)]
    {
        site.add_line("a", &enrolment(number));
        let (mut run, release) = site.held_at(held_write, site.command("a", &[]));
        site.admin(&["unban", name]).succeeds();
        drop(release);
        run.wait().succeeds();
        assert!(!site.is_shut_out(name) && !site.cluster_machines().contains(name));
        has_both("slow", number);
    }
}
