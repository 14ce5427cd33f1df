//! Clones of the folder, merged by real git.

use super::*;

pub fn git(site: &Site, folder: &str, arguments: &[&str]) -> Finished {
    let mut git = tool("git", &["-C", &site.lab.file(folder), "-c", "user.name=a", "-c", "user.email=a@example.com"]);
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1").args(arguments).finish()
}

pub fn commit_and_clone(site: &Site, folder: &str, clone: &str) {
    git(site, folder, &["init", "--initial-branch=main"]).succeeds();
    commit(site, folder);
    git(site, folder, &["clone", ".", &site.lab.file(clone)]).succeeds();
}

pub fn commit(site: &Site, folder: &str) {
    git(site, folder, &["add", "--all"]).succeeds();
    git(site, folder, &["commit", "--allow-empty", "--message=Change the set-up"]).succeeds();
}

/// Lines that two clones add under different headings are no conflict to git.
pub const HEADINGS: &str = "# Lyon\n#\n# Oslo\n#";

pub fn enrol_under(site: &Site, folder: &str, heading: &str, number: u8) {
    let text = site.machines(folder).replace(&format!("{heading}\n"), &format!("{heading}\n{}\n", enrolment(number)));
    site.lab.write(&format!("{folder}/machines"), text);
    site.install(folder, &[]).succeeds();
    commit(site, folder);
}

#[test]
#[ignore = "needs tests/run"]
fn two_clones_that_each_enrol_a_machine_merge_with_no_work_on_seen_json() {
    need!(program("git"));
    let site = need!(Site::new());
    let pull = |way: &str| git(&site, "b", &["pull", way, "--no-edit"]);
    let share = || {
        site.install("b", &[]).succeeds();
        commit(&site, "b");
        git(&site, "a", &["pull", "--ff-only", &site.lab.file("b")]).succeeds();
        site.install("a", &[]).succeeds();
        assert_eq!(git(&site, "a", &["status", "--porcelain"]).stdout, "");
    };
    site.add_line("a", &format!("{HEADINGS}\nban stolen"));
    site.install("a", &[]).succeeds();
    commit_and_clone(&site, "a", "b");

    for (way, number) in [("--no-rebase", 1), ("--rebase", 3)] {
        enrol_under(&site, "a", "# Lyon", number);
        enrol_under(&site, "b", "# Oslo", number + 1);
        pull(way).succeeds();
        assert!(serde_json::from_str::<Value>(&site.lab.read("b/seen.json")).is_ok());
        share();
    }

    // Where both add their line at the end, the machines file is the only conflict.
    for (folder, number) in [("a", 5), ("b", 6)] {
        site.add_line(folder, &enrolment(number));
        site.install(folder, &[]).succeeds();
        commit(&site, folder);
    }
    pull("--no-rebase");
    assert_eq!(git(&site, "b", &["diff", "--name-only", "--diff-filter=U"]).stdout, "machines\n");
    site.refuses("b", &[], "git has left a conflict");
    git(&site, "b", &["checkout", "--ours", "machines"]).succeeds();
    share();

    // A tool that does not know the merge rule leaves markers, and those do no harm.
    site.lab.write("b/.git/info/attributes", "seen.json merge=text\n");
    enrol_under(&site, "a", "# Lyon", 7);
    enrol_under(&site, "b", "# Oslo", 8);
    pull("--no-rebase");
    assert_has(&site.lab.read("b/seen.json"), "<<<<<<<");
    // The merged memory is still good enough to tell a removal, and an unban, from a missing line.
    site.remove_line("b", &enrolment(7));
    site.admin(&["unban", "stolen"]).succeeds();
    share();

    let [one, two, three, four, five, six, eight] = [1, 2, 3, 4, 5, 6, 8].map(enrolment);
    let expected = format!("# Lyon\n{three}\n{one}\n#\n# Oslo\n{eight}\n{four}\n{two}\n#\n{five}\n{six}\n");
    assert!(site.cluster_machines().ends_with(&expected), "{}", site.cluster_machines());
    assert_eq!(site.machines("a"), site.cluster_machines());
    assert!(!site.state("b").1.contains("-key.pem"));
}
