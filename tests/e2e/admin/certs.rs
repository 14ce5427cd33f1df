//! `certs`, with openssl as the judge.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn each_certificate_is_fit_for_its_one_purpose() {
    let lab = Lab::new();
    lab.certs(&["--machine", "Edge-1.Example"]);
    let verifies = |purpose: &str, file: &str| {
        let arguments =
            ["verify", "-x509_strict", "-purpose", purpose, "-CAfile", &lab.file("ca.pem"), &lab.file(file)];
        tool("openssl", &arguments).finish().code == Some(0)
    };
    for (file, is_server) in [("server.pem", true), ("client.pem", false), ("machines/edge-1.example.pem", false)] {
        assert_eq!((verifies("sslserver", file), verifies("sslclient", file)), (is_server, !is_server), "{file}");
        let mode = std::fs::metadata(lab.file(&file.replace(".pem", "-key.pem"))).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }
    lab.openssl("verify -CAfile ca.pem -verify_ip ::1 -verify_hostname authorizer.test server.pem");
    assert_has(
        &lab.openssl("x509 -noout -subject -nameopt RFC2253 -in machines/edge-1.example.pem"),
        "CN=edge-1.example\n",
    );
}

#[test]
fn no_key_is_ever_overwritten() {
    let lab = Lab::new();
    let keys = || ["ca", "server", "client"].map(|stem| lab.read(&format!("{stem}-key.pem")));
    let before = keys();
    let run = |arguments: &[&str]| binary(&["certs", "--dir", &lab.file("")]).args(arguments).finish();
    assert!(!run(&["--san=localhost"]).succeeds().stdout.contains("wrote"));
    run(&["--san=new.example"]).ends(2, "not valid for new.example").ends(2, "delete");
    std::fs::remove_file(lab.file("server.pem")).unwrap();
    run(&["--san=new.example"]).succeeds();
    lab.openssl("verify -CAfile ca.pem -verify_hostname new.example server.pem");
    assert_eq!(keys(), before);

    for bad in ["--machine=../ca", "--machine=node-authorizer-client", "--san=a b", "--lifetime=0s"] {
        assert_eq!(run(&[bad]).code, Some(2), "{bad}");
    }
    std::fs::remove_file(lab.file("ca-key.pem")).unwrap();
    run(&["--machine=a"]).ends(2, "ca-key.pem");
    assert!(!lab.has("ca-key.pem"));
}

#[test]
fn an_existing_rsa_ca_can_issue() {
    let lab = Lab::new();
    std::fs::create_dir(lab.file("own")).unwrap();
    lab.openssl(
        "req -x509 -nodes -newkey rsa:2048 -subj /O=Example/CN=CA -days 2 -keyout own/ca-key.pem -out own/ca.pem",
    );
    binary(&["certs", "--dir", &lab.file("own"), "--machine=a"]).finish().succeeds();
    lab.openssl("verify -purpose sslclient -CAfile own/ca.pem own/machines/a.pem");
    assert_eq!(
        lab.openssl("x509 -noout -enddate -in own/machines/a.pem"),
        lab.openssl("x509 -noout -enddate -in own/ca.pem")
    );
}
