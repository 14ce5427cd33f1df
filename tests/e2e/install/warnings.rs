//! What `install` says will need the administrator.

use super::*;

#[test]
fn a_certificate_that_ends_within_90_days_is_named() {
    let lab = Lab::new();
    let certs =
        |arguments: &[&str]| binary(&["certs", "--dir", &lab.file("a/pki")]).args(arguments).finish().succeeds();
    let warnings = || {
        let mut print = binary(&["install", "--print", "--dir", &lab.file("a"), "--authorizer=x509"]);
        let said = print.args(FIRST_RUN).finish().succeeds().stderr;
        said.lines().filter(|line| line.contains("warning: ")).map(str::to_owned).collect::<Vec<_>>()
    };
    certs(&["--lifetime=2184h", "--san=127.0.0.1", "--machine=later"]);
    assert_eq!(warnings(), [""; 0]);

    for file in ["server.pem", "client.pem"] {
        std::fs::remove_file(lab.file(&format!("a/pki/{file}"))).unwrap();
    }
    certs(&["--lifetime=2137h", "--san=127.0.0.1", "--machine=m1,m2,m3"]);
    let ca_key = lab.file("a/pki/ca-key.pem");
    lab.openssl(&format!("req -x509 -subj /CN=old -key {ca_key} -days 30 -out soon.pem"));
    lab.write("a/pki/ca.pem", lab.read("a/pki/ca.pem") + &lab.read("soon.pem"));
    let said = warnings();
    let expected = ["ca.pem expires in ", "server.pem expires in 89 days", "client.pem expires in 89 days", "m1.pem"];
    assert_eq!(said.len(), expected.len(), "{said:#?}");
    said.iter().zip(expected).for_each(|(warning, part)| assert_has(warning, part));
    assert_has(&said[3], "2 more");
}

#[test]
#[ignore = "needs tests/run"]
fn one_image_joins_by_key_and_an_edit_that_does_not_reach_its_node_has_a_remedy() {
    let site = need!(Site::bare());
    let said = site.command("a", &FIRST_RUN).arg("--authorizer=key,x509").finish().succeeds().stdout;
    assert_has(&said, "node-authorizer enrol");
    let settings = site.lab.read("a/node/client.env").replace("/etc/node-authorizer", &site.lab.file("a/node"));
    assert!(settings.contains("AUTHORIZER=key\n") && site.lab.has("a/node/client-key.pem"), "{settings}");

    let pod = Pod::start(&site.cluster);
    let board = SimulatedNode::new(&site.lab, "board");
    let client = || {
        let mut client = binary(&["client"]);
        client.envs(board.client(&site.lab, &pod.url).get_envs().filter_map(|(name, value)| Some((name, value?))));
        client.envs(settings.lines().filter_map(|line| line.split_once('='))).env_remove("KUBEADM");
        client.env("NODE_AUTHORIZER_URL", &pod.url).arg("--state-dir").arg(board.on_disk("state"));
        client
    };
    let refusal = client().start().logs("not-enrolled");
    let identity = &refusal[refusal.find("key:").unwrap()..][.."key:".len() + 64];
    let warnings_after = |line: &str| {
        site.lab.write("a/machines", format!("{identity} {line}\n"));
        let said = site.install("a", &[]).succeeds().stdout;
        said.lines().filter_map(|line| line.strip_prefix("warning: ")).map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(warnings_after("board old=1:NoSchedule"), [""; 0]);
    board.join(&mut client());
    let node = || site.cluster.get(&board.node_path()).unwrap();
    until("the Node is marked", || node()["metadata"]["annotations"].to_string().contains(identity));
    site.cluster.must(
        "PATCH",
        &board.node_path(),
        json!({"spec": {"taints": [{"key": "old", "value": "1", "effect": "NoSchedule"}]}}),
    );

    let [warning] = &warnings_after("board site=lyon new=2:NoExecute")[..] else { panic!("not one warning") };
    let command: Vec<_> = warning.split('`').nth(1).unwrap().split(' ').skip(1).collect();
    site.cluster.kubectl(&command).finish().succeeds();
    let taints = node()["spec"]["taints"].take();
    assert_eq!(
        (taints.as_array().unwrap().len(), &taints[0]["key"], &taints[0]["value"]),
        (1, &json!("new"), &json!("2"))
    );

    let renaming = "renamed\nnode board new=2:NoExecute";
    let [warning] = &warnings_after(renaming)[..] else { panic!("not one warning") };
    assert_has(warning, "the Node board keeps its name");
    assert_eq!(warnings_after(&format!("{renaming}\nnode other a=1")), [""; 0]);
    client().finish().succeeds();
    assert_eq!(board.certified_name().as_deref(), Some("board"));

    // The remedy.
    std::fs::remove_file(board.on_disk("kubelet.kubeconfig")).unwrap();
    client().finish().succeeds();
    assert!(board.certified_name().is_none() && board.ask_for_certificate("renamed", PATIENCE).is_some());
}
