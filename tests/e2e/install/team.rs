//! Several administrators, each with a copy of the folder.

use node_authorizer::admin::certs::CA_LIFETIME;

use super::*;

#[test]
#[ignore = "needs tests/run"]
fn an_old_copy_is_merged_and_only_two_changes_to_one_thing_conflict() {
    let site = need!(Site::new());
    ["edited", "untouched", "rival"].iter().for_each(|copy| site.copy("a", copy));
    let empty = site.machines("a");
    let (first, second) = (enrolment(1), enrolment(2));
    site.add_line("a", &format!("ban stolen # in Lyon\n# Rack 1\n{first}"));
    let before = site.state("a");
    let planned = site.install("a", &["--image=ours:2", "--dry-run"]).succeeds().stdout;
    assert_eq!(site.state("a"), before);
    let done = site.install("a", &["--image=ours:2"]).succeeds().stdout;
    for said in [planned, done] {
        let enrols = format!("enrols {first}");
        for line in
            ["bans stolen", &enrols, "sets image to ours:2, from registry.test/ours:1", "stolen matches no Node"]
        {
            assert_has(&said, line);
        }
        assert!(!said.contains("Next,"));
    }

    let error = site.refuses("untouched", &["--image=registry.test/ours:1"], "`image=registry.test/ours:1`");
    assert_has(&error, "`image=ours:2`");
    assert_has(&site.install("untouched", &[]).succeeds().stdout, "takes a change from the cluster, which bans stolen");
    assert_eq!(site.machines("untouched"), site.machines("a"));
    assert_eq!(site.lab.read("untouched/settings.json"), site.lab.read("a/settings.json"));

    site.lab.write("edited/machines", format!("{empty}\n# Rack 2\n{second}\n").replace('\n', "\r\n"));
    site.install("edited", &["--set=TOKEN_TTL=2m"]).succeeds();
    let merged =
        format!("{empty}ban stolen # in Lyon\n# Rack 1\n{first}\n\n# Rack 2\n{second}\n").replace('\n', "\r\n");
    assert_eq!((site.machines("edited"), site.cluster_machines()), (merged.clone(), merged));
    assert_eq!(data(&site.cluster, "configmaps/node-authorizer")["TOKEN_TTL"], "2m");
    assert_eq!(site.image(), "ours:2");

    let rival = enrolment(9).replace("edge-9", "edge-1");
    site.add_line("rival", &rival);
    assert_has(&site.refuses("rival", &[], &rival), &first);
    site.install("rival", &["--force"]).succeeds();
    let file = site.cluster_machines();
    assert!(file.contains(&rival) && !file.contains(&first) && file.contains(&second), "{file}");
    assert!(file.contains("ban stolen") && site.is_shut_out("stolen"));

    site.remove_line("a", "# Rack 1");
    site.install("a", &[]).succeeds();
    assert!(site.machines("a").contains(&rival) && !site.cluster_machines().contains("# Rack 1"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_clone_needs_no_key_and_follows_edits_by_hand() {
    let site = need!(Site::new());
    site.clone_folder("a", "clone");
    let secret = data(&site.cluster, "secrets/node-authorizer");
    site.add_line("clone", &enrolment(3));
    site.install("clone", &["--image=ours:3"]).succeeds();
    assert_has(&site.install("clone", &["--print"]).succeeds().stdout, &enrolment(3));
    site.refuses("clone", &["--machine=new"], "needs the CA's key");
    site.refuses("clone", &["--machine=new", "--dry-run"], "needs the CA's key");
    site.refuses("clone", &["--san=new.test", "--dry-run"], "not valid for new.test");
    assert_eq!((data(&site.cluster, "secrets/node-authorizer"), site.image()), (secret, "ours:3".into()));
    assert!(!site.state("clone").1.contains("-key.pem"));

    let by_hand = ["-n=kube-system", "set", "image", "daemonset/node-authorizer", "node-authorizer=ours:4"];
    site.cluster.kubectl(&by_hand).finish().succeeds();
    // A right that was narrowed by hand is given back, although the rest of its object is as it should be.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/node-authorizer";
    let rules = site.cluster.get(role).unwrap()["rules"].take();
    let mut narrowed = rules.clone();
    narrowed[0]["resourceNames"] = json!(["nothing"]);
    site.cluster.must("PATCH", role, json!({"rules": narrowed}));
    site.install("clone", &[]).succeeds();
    assert_has(&site.lab.read("clone/settings.json"), "ours:4");
    assert_eq!(site.cluster.get(role).unwrap()["rules"], rules);

    // A setting that another tool has made can be taken back.
    let settings = format!("{KUBE_SYSTEM}/configmaps/node-authorizer");
    site.cluster.must("PATCH", &settings, json!({"data": {"TOKEN_TTL": "2m"}}));
    site.install("clone", &[]).succeeds();
    site.install("clone", &["--set=TOKEN_TTL="]).succeeds();
    assert_eq!(data(&site.cluster, "configmaps/node-authorizer")["TOKEN_TTL"], Value::Null);

    // An edit that is saved during a run is not overwritten by what that run takes from the cluster.
    site.add_line("a", &enrolment(4));
    let (mut run, release) = site.held_at("/node-authorizer-machines", site.command("a", &[]));
    site.add_line("a", &enrolment(5));
    drop(release);
    run.wait().ends(1, "was changed while install ran");
    site.install("a", &[]).succeeds();
    (3..=5).for_each(|number| assert_has(&site.cluster_machines(), &enrolment(number)));

    // An old copy takes the renewed certificate of our CA, and does not put its own back.
    let issued = pem::read_certificates(site.lab.file("a/pki/ca.pem").as_ref()).unwrap()[0].not_after() - CA_LIFETIME;
    until("a certificate's times can differ", || issued.elapsed().is_ok_and(|age| age.as_secs() >= 1));
    std::fs::remove_file(site.lab.file("a/pki/ca.pem")).unwrap();
    binary(&["certs", "--dir", &site.lab.file("a/pki")]).finish().succeeds();
    site.install("a", &[]).succeeds();
    assert_ne!(site.lab.read("clone/pki/ca.pem"), site.lab.read("a/pki/ca.pem"));
    site.install("clone", &[]).succeeds();
    assert_eq!(site.lab.read("clone/node/ca.pem"), site.lab.read("a/pki/ca.pem"));

    // A new key for the server, as after a theft of the Secret.
    site.copy("a", "old-key");
    for file in ["a/pki/server.pem", "a/pki/server-key.pem"] {
        std::fs::remove_file(site.lab.file(file)).unwrap();
    }
    site.install("a", &[]).succeeds();
    site.refuses("old-key", &[], "only the cluster has server.pem with the key");
}
