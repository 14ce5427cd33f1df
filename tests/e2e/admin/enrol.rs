//! `enrol --file`, with no cluster. `install::enrol` has the tests with one.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::support::*;

fn enrol(lab: &Lab, arguments: &[&str]) -> Command {
    let mut command = binary(&["enrol", "--file", &lab.file("fleet")]);
    command.args(arguments).env("HOME", lab.file(""));
    command
}

fn key(number: usize) -> String {
    format!("key:{number:064x}")
}

#[test]
fn a_file_keeps_its_form_its_mode_and_its_link() {
    let lab = Lab::new();
    let before = format!("\u{feff}Identity;Name\r\n{};old;a=1;# by the door\r\nban;stolen", key(1));
    let target = lab.write("fleet.csv", &before);
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("fleet.csv", lab.file("fleet")).unwrap();

    enrol(&lab, &["new", &key(2), "--dry-run"]).finish().succeeds();
    enrol(&lab, &["old", &key(3)]).finish().ends(2, "--replace");
    enrol(&lab, &["stolen", &key(3), "--replace"]).finish().ends(2, "banned");
    assert_eq!(lab.read("fleet.csv"), before);

    enrol(&lab, &[&key(2), "New", "b=2,c:NoSchedule", "192.0.2.1"]).finish().succeeds();
    enrol(&lab, &["old", &key(3), "--replace"]).finish().succeeds();
    let (replaced, added) = (key(3), key(2));
    let expected = format!(
        "\u{feff}Identity;Name\r\n{replaced} old a=1 # by the door\r\nban;stolen\r\n\
         {added} new 192.0.2.1 b=2 c:NoSchedule\r\n"
    );
    assert_eq!(lab.read("fleet.csv"), expected);
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn runs_at_the_same_time_lose_no_line() {
    let lab = Lab::new();
    lab.write("fleet", "# Nobody yet.\n");
    in_parallel(12, 12, |number| drop(enrol(&lab, &[&format!("n{number}"), &key(number)]).finish().succeeds()));
    assert_eq!(lab.read("fleet").lines().count(), 13);
}

#[test]
fn a_mistake_in_the_arguments_or_in_one_row_changes_nothing() {
    let lab = Lab::new();
    lab.write("fleet", "# Nobody yet.\n");
    let rows = lab.write("rows.csv", format!("{},good\n\u{1b}[2J,b\n{},c_d\n", key(1), key(2)));
    let listed = enrol(&lab, &["--from", &rows]).finish().ends(2, "has 2 errors").stdout;
    assert!(listed.contains("line 2: ") && listed.contains("line 3: ") && !listed.contains('\u{1b}'), "{listed}");

    let (identity, header) = (key(1), lab.write("header.csv", "Serial,Name\n"));
    for arguments in [
        &[][..],
        &["a"],
        &["a", &identity, "--from", &rows],
        &["--from", &header],
        &["a", "10000000a1b2c3d4"],
        &["a", &identity, "x=1\nban b"],
        &["a", &identity, "x=1#2"],
        // Only a cluster knows which machine this is.
        &["a", "serial:1"],
    ] {
        assert_eq!(enrol(&lab, arguments).finish().code, Some(2), "{arguments:?}");
    }
    assert_eq!(lab.read("fleet"), "# Nobody yet.\n");
}
