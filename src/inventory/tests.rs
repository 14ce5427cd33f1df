//! Whole files, and what they must mean.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use super::Machines;
use crate::protocol::{Identity, NodeName};

fn known_source(identity: &Identity) -> Result<()> {
    ensure!(["aws", "tpm"].contains(&identity.source()), "no such source");
    Ok(())
}

fn parse(text: &str) -> Machines {
    Machines::parse(text, known_source).unwrap_or_else(|error| panic!("{text:?}: {error}"))
}

fn errors(text: &str) -> Vec<String> {
    let mut found = Vec::new();
    let machines = Machines::parse_reporting(text, known_source, &mut |bad_line| found.push(bad_line.to_string()));
    assert_eq!(machines.is_some(), found.is_empty());
    found
}

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

/// A node's labels and then its taints, as they would be written.
fn properties(machines: &Machines, node: &str) -> String {
    let labels = machines.labels_for(&name(node)).into_iter().map(|(key, value)| format!("{key}={value}"));
    labels.chain(machines.taints_for(&name(node))).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_way_to_save_a_file_gives_the_same_result() {
    let csv = "tpm:ab,edge-1,\"192.0.2.1, 2001:db8::1\",site=Lyon\nban,old,,\n";
    for text in [
        "tpm:ab edge-1 192.0.2.1 2001:db8::1 site=Lyon\nban old",
        "# 19\" rack\r\n\r\n TPM:aB\tEdge-1  ::ffff:192.0.2.1,2001:DB8::1 site=Lyon # top, left\r\r\nBAN\u{a0}Old\r\n",
        "# bans\rban old\rtpm:ab edge-1 site=Lyon 192.0.2.1 2001:db8::1\r",
        csv,
        &csv.replace(',', ";"),
        &csv.replace(',', "\t"),
        "\"tpm:ab\",\"edge-1\",\"192.0.2.1\",\"2001:db8::1\",\"site=Lyon\"\n\"# a, b\",\"\"\n\"ban\",\"old\",\"\"",
        ",,,\n,tpm:ab,edge-1,,192.0.2.1,2001:db8::1,site=Lyon\n;;;\n,ban,old",
        &format!("\u{feff}Identity,Node name,Addresses,Labels (KEY=VALUE)\n{csv}"),
        &format!("sep=,\nLab machines,,,\nExported 2026-01-01 10:30\n,,,\nTPM hash,node_name,IP,Site\n{csv}"),
        &format!("Node inventory\n\"identity\";\"name\"\n{csv}"),
        &format!("Bangalore edge fleet, DC1\nAs of: 2027-01-02\nTPM hash;Node name;IP address;Labels\n{csv}"),
        &format!("machine-id,hostname,IPv4,Rack,Owner\n{csv}"),
    ] {
        let machines = parse(text);
        let enrolled = machines.enrolled(&"tpm:ab".parse().unwrap()).unwrap();
        assert_eq!(format!("{} {:?}", enrolled.name, enrolled.addresses), "edge-1 [192.0.2.1, 2001:db8::1]", "{text}");
        assert_eq!(properties(&machines, "edge-1"), "site=Lyon", "{text}");
        assert_eq!(machines.bans().map(|ban| ban.to_string()).collect::<Vec<_>>(), ["old"], "{text}");
        assert_eq!(machines.summary(), "1 enrolled, 1 banned");
    }
}

#[test]
fn a_statement_is_never_taken_for_a_header() {
    let machines = parse("ban name\naws:id hostname\nban ab12cd34\nnode node label=name");
    assert_eq!(machines.summary(), "1 enrolled, 2 banned");
    assert_eq!(properties(&machines, "node"), "label=name");
}

#[test]
fn a_first_line_is_obeyed_or_refused_also_above_a_header() {
    let machines = parse("node node-1 nvidia.com/gpu:NoSchedule");
    assert_eq!(properties(&machines, "node-1"), "nvidia.com/gpu:NoSchedule");
    for line in [
        "ban-node node-7",
        "Ban: node-7, node-8",
        "Ban: old",
        "revoke machine node-7",
        "block ip-10-0-0-1 ip-10-0-0-2",
        &format!("tpm {} node-1", "0f".repeat(32)),
        &format!("tpm {} host", "0f".repeat(32)),
        "node host nvidia.com/gpu:NoShedule",
        "nodes host site=Lyon",
    ] {
        for rest in ["", "identity,name\naws:i-1,a"] {
            let found = errors(&format!("{line}\n{rest}"));
            assert!(found.first().is_some_and(|error| error.starts_with("line 1: ")), "{line}: {found:?}");
        }
    }
    assert_eq!(errors("revoke machine name old").len(), 1);
}

#[test]
fn skipped_lines_are_listed() {
    let machines = parse("# ours\nLab \u{1b}machines\n\nTPM hash;Node name\ntpm:ab;a");
    assert_eq!(
        machines.skipped_lines(),
        [
            "line 2: skipped as a title or header: Lab \\u{1b}machines",
            "line 4: skipped as a title or header: TPM hash;Node name"
        ]
    );
    assert!(parse("tpm:ab a").skipped_lines().is_empty());
}

#[test]
fn a_ban_on_a_machine_covers_its_name() {
    let machines = parse("aws:i-1 a\naws:i-2 b\nBAN aws:I-1\nban c");
    assert_eq!(["a", "b", "c"].map(|node| machines.bans_name(&name(node))), [true, false, true]);
}

#[test]
fn enrolments_are_found_by_name_and_address() {
    let machines = parse("aws:i-1 a 192.0.2.1\naws:i-2 b 192.0.2.1 192.0.2.2\naws:i-3 c");
    assert_eq!(machines.enrolled_as(&name("b")).unwrap().key, Identity::new("aws", "i-2").key());
    assert!(machines.enrolled_as(&name("d")).is_none());
    for (address, expected) in [("192.0.2.1", &["a", "b"][..]), ("::ffff:192.0.2.2", &["b"]), ("192.0.2.3", &[])] {
        let mut found: Vec<_> = machines.names_with_address(address.parse().unwrap()).collect();
        found.sort();
        assert_eq!(found.iter().map(NodeName::as_str).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_name_beats_a_pattern_and_a_later_line_an_earlier_one() {
    let machines = parse(
        "aws:i-1 gpu-1 Site=Lyon dedicated=ml:NoSchedule
         node * Site=Paris tier=base
         NODE GPU-* tier=fast node-role.kubernetes.io/gpu= dedicated=gpu:NoSchedule dedicated:NoExecute
         node cpu-1 tier=old
         node cpu-1 tier=new",
    );
    for (node, expected) in [
        ("gpu-1", "Site=Lyon node-role.kubernetes.io/gpu= tier=fast dedicated:NoExecute dedicated=ml:NoSchedule"),
        ("gpu-2", "Site=Paris node-role.kubernetes.io/gpu= tier=fast dedicated=gpu:NoSchedule dedicated:NoExecute"),
        ("cpu-1", "Site=Paris tier=new"),
        ("cpu-10", "Site=Paris tier=base"),
    ] {
        assert_eq!(properties(&machines, node), expected);
    }
    assert!(!machines.has_name(&name("cpu-1")), "a node line enrols nobody");
}

#[test]
fn a_bad_line_is_named() {
    for (text, message) in [
        ("aws:i-1 a\n\naws:I-1 b", "line 3: duplicate identity, already on line 1"),
        ("aws:i-1 a\naws:i-2 A", "line 2: duplicate name, already on line 1"),
        ("#\naws:i-1", "line 2: expected"),
        ("ibm:1 a", "no such source"),
        ("a aws:i-1", "a line starts with its identity"),
        ("aws:i-1,,192.0.2.1", "name must come before"),
        ("aws:i-1 a 192.0.2.0/24", "not an IP address"),
        ("aws:i-1 a 2001:db8:::1", "not an IP address"),
        ("aws:i-1,a,\"192.0.2.1\n192.0.2.2\"", "line 1: a quote is not closed"),
        ("ban 192.0.2.7", "not the address"),
        ("ban a b", "one identity or one name"),
        ("ban a,b", "one identity or one name"),
        ("ban gpu-*", "not a valid node name"),
        (&format!("ban {}", "a".repeat(64)), "needs its source"),
        ("node a", "needs a label"),
        ("node a 192.0.2.1", "takes no address"),
        ("node gpu-? a=b", "or a pattern"),
        ("node a node-role.kubernetes.io/control-plane=", "would make the node a master"),
        ("aws:i-1 a node-role.kubernetes.io/master=true", "would make the node a master"),
        ("node host-1 a=b:noschedule", "effect is one of"),
        ("node host-1 a:NoShedule", "not an IP address, a label"),
        ("node a Example.com/b=c", "prefix must be"),
        ("node a machine.node-restriction.kubernetes.io/b=", "the server keeps this prefix"),
        ("node a set.node-restriction.kubernetes.io/b=", "the server keeps this prefix"),
        ("node a example.com.set.node-restriction.kubernetes.io/b=", "the server keeps this prefix"),
        (&format!("node a {}b/c=", "a.".repeat(110)), "a label's prefix can have at most"),
        ("node a =c", "a key must"),
        ("node a a/b/c=d", "a key must"),
        ("node a site=Zürich", "a value must"),
        ("node a site=$(x)", "a value must"),
        (&format!("node a b={}", "c".repeat(64)), "a value must"),
        ("node a b=c b=d", "set the same key"),
        // An invalid line may be a mistyped ban, so only a header and the titles above it are skipped.
        ("Our fleet\naws:i-1 a", "line 1: \"Our\" is not an identity"),
        ("bna host-1\naws:i-1 a", "line 1"),
        ("bna,old\nidentity,name\naws:i-1,a", "line 1"),
        ("block aws:i-2\nidentity,name\naws:i-1,a", "line 1"),
        ("identity,name\nblock,old\naws:i-1,a", "line 2"),
        ("aws:i-1,a\nblock,old\nidentity,name", "line 2"),
    ] {
        let found = errors(text);
        assert!(found.first().is_some_and(|error| error.contains(message)), "{text:?}: {found:?}");
    }
}

#[test]
fn every_bad_line_is_reported_and_an_error_names_the_first_few() {
    let text = format!("aws:i-1 a\naws:i-2 a\n{}", "ban\n".repeat(7));
    let lines: Vec<_> = errors(&text).iter().map(|error| error[5..6].to_owned()).collect();
    assert_eq!(lines.concat(), "23456789");
    let error = Machines::parse(&text, known_source).err().unwrap().to_string();
    assert!(error.contains("line 6:") && !error.contains("line 7:") && error.ends_with("all 8 errors"), "{error}");
}

#[test]
fn the_digest_is_that_of_the_text() {
    assert!(hex::encode(parse("").digest()).starts_with("e3b0c44298fc1c14"));
    assert_ne!(parse("ban a").digest(), parse("ban b").digest());
}

#[test]
fn every_one_of_100_000_entries_is_found() {
    let details =
        |n: u32| if n < 5000 { format!("{} rack=r{}", IpAddr::from(n.to_be_bytes()), n % 40) } else { "".into() };
    let text: String = (0..100_000).map(|n| format!("tpm:{n:064x} node-{n} {}\n", details(n))).collect();
    let machines = parse(&text);
    for n in 0..100_000 {
        let enrolled = machines.enrolled(&format!("tpm:{n:064x}").parse().unwrap()).unwrap();
        assert_eq!(enrolled.name.as_str(), format!("node-{n}"));
        assert_eq!(machines.labels_for(&enrolled.name).remove("rack"), (n < 5000).then(|| format!("r{}", n % 40)));
    }
}
