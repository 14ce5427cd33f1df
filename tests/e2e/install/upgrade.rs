//! A folder and a cluster that the last release has made.

use super::*;

#[test]
#[ignore = "needs tests/run"]
fn a_folder_of_the_last_release_opens_whole() {
    let (released, site) = (need!(second_release_binary()), need!(Site::bare()));
    let as_released = |folder: &str, arguments: &[&str]| {
        site.command(folder, arguments).with_program(&released).finish().succeeds();
    };
    as_released("a", &[&FIRST_RUN[..], &["--authorizer=tpm", "--set=TOKEN_TTL=2m", "--machine=m"]].concat());
    site.copy("a", "old");
    site.add_line("a", &format!("ban stolen\n{}", enrolment(1)));
    site.lab.write("a/node/client.env", site.lab.read("a/node/client.env") + "CRI_SOCKET=/run/crio.sock\n");
    as_released("a", &["--image=ours:2"]);
    let old_list = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/node-authorizer-shut-out";
    let subject = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "system:node:by-hand"});
    site.cluster.must("PATCH", old_list, json!({"subjects": [subject]}));
    site.clone_folder("a", "clone");
    site.copy("a", "unused");

    let said = site.refuses("old", &[], "has not seen");
    ["ban stolen", &enrolment(1), "image=ours:2"].iter().for_each(|fact| assert_has(&said, fact));
    assert_has(&site.install("clone", &[]).succeeds().stdout, "warning: the server's certificate does not name");
    assert!(site.is_shut_out("stolen") && site.is_shut_out("by-hand") && site.cluster.get(old_list).is_none());
    assert_eq!(site.named_cas(), []);

    let kept = || {
        let files =
            ["machines", "settings.json", "node/client.env", "pki/ca.pem", "pki/server-key.pem", "pki/machines/m.pem"];
        files.map(|file| site.lab.read(&format!("a/{file}")))
    };
    let before = kept();
    assert!(!site.install("a", &[]).succeeds().stdout.contains("Next,"));
    assert_eq!((kept(), site.named_cas()), (before, vec![pin(&site.cluster.file("ca.pem"))]));
    site.install("clone", &["--image=ours:3"]).succeeds();
    assert_eq!(site.named_cas().len(), 1);
    assert_eq!(data(&site.cluster, "configmaps/node-authorizer")["FEATURES"], "verify-client-cert=false");

    // A colleague still has the last release, and an old copy.
    site.install("a", &[]).succeeds();
    let machines = site.machines("a");
    as_released("old", &[]);
    site.install("a", &[]).succeeds();
    assert_eq!(
        (site.machines("a"), site.cluster_machines(), site.image()),
        (machines.clone(), machines, "ours:3".into())
    );

    // To a folder that remembers no cluster, one without our server may be another.
    site.admin(&["uninstall", "--force"]).succeeds();
    site.refuses("unused", &[], "--rebuilt");
    site.command("fresh", &FIRST_RUN).arg("--authorizer=tpm").finish().succeeds();
    assert_eq!(site.machines("fresh"), site.machines("a"));
}
