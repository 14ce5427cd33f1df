//! The signer's name and chain, and the fetching of intermediates.

use node_authorizer::pki::{Credential, PrivateKey};

use super::cloud::*;
use super::rig::*;
use crate::support::*;

fn link(rig: &Rig, file: &str) -> String {
    issuer_link(&format!("{}/certs/{file}", rig.cloud.mock.url))
}

fn authority(name: &str, issuer: Option<&Credential>, link: &str) -> Credential {
    issue(name, issuer, PrivateKey::generate().unwrap(), &[CA, link])
}

fn publish(rig: &Rig, files: Vec<(String, Vec<u8>)>) {
    rig.cloud.intercept(move |request| {
        files
            .iter()
            .find(|(name, _)| request.path == format!("/certs/{name}"))
            .map(|(_, body)| MockReply::new(200, body))
    });
}

#[test]
#[ignore = "needs tests/run"]
fn an_ordinary_web_certificate_cannot_sign() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let signer =
        |name| issue("metadata.azure.com", Some(&rig.cloud.root), rsa_key(), &[&format!("subjectAltName=DNS:{name}")]);
    for name in ["www.example.com", "notmetadata.azure.com", "metadata.azure.com.example.com", "*.azure.com"] {
        let reason = rig.ask_signed_by(&server, &signer(name)).is_refused(403, "bad-signature");
        assert_has(&reason, "no certificate for metadata.azure.com");
    }
    for name in ["metadata.azure.com", "WestUS.metadata.azure.com"] {
        rig.ask_signed_by(&server, &signer(name)).token();
    }
}

#[test]
#[ignore = "needs tests/run"]
fn azures_certificate_beside_the_signers_does_not_help() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let key = PrivateKey::from_pem(tool("openssl", &["genrsa", "2048"]).finish().stdout.as_bytes()).unwrap();
    let mut signer = issue("web", Some(&rig.cloud.root), key, &["subjectAltName=DNS:www.example.com"]);
    signer.others.push(rig.cloud.signer().leaf.clone());
    assert_has(&rig.ask_signed_by(&server, &signer).is_refused(403, "bad-signature"), "no certificate for");
}

#[test]
#[ignore = "needs tests/run"]
fn neither_a_sent_nor_a_fetched_certificate_is_a_root() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    rig.ask_signed_by(&server, &issue("self", None, rsa_key(), &[AZURES_NAMES])).is_refused(403, "bad-signature");

    let root = issue("Test Root", None, PrivateKey::generate().unwrap(), &[CA]);
    publish(&rig, vec![("root.crt".into(), root.leaf.der().to_vec())]);
    let mut signer = issue("signer", Some(&root), rsa_key(), &[AZURES_NAMES, &link(&rig, "root.crt")]);
    signer.others.push(root.leaf.clone());
    assert_has(&rig.ask_signed_by(&server, &signer).is_refused(403, "bad-signature"), "no path to a trusted root");
    assert_eq!(rig.calls("root.crt").len(), 1);
}

#[test]
#[ignore = "needs tests/run"]
fn by_default_only_the_public_webs_roots_count() {
    let rig = need!(Rig::new());
    let server = Server::ready(rig.lab.server_command(rig.cluster, "azure", &[]).envs(rig.cloud.server_environment()));
    assert_has(&rig.ask(&server).is_refused(403, "bad-signature"), "ends at Test Root");
}

#[test]
#[ignore = "needs tests/run"]
fn a_web_certificate_cannot_issue_and_a_client_certificate_cannot_sign() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let web = issue("web", Some(&rig.cloud.root), PrivateKey::generate().unwrap(), &["basicConstraints=CA:FALSE"]);
    let mut signer = issue("signer", Some(&web), rsa_key(), &[AZURES_NAMES]);
    signer.others.push(web.leaf.clone());
    rig.ask_signed_by(&server, &signer).is_refused(403, "bad-signature");
    let client = issue("signer", Some(&rig.cloud.root), rsa_key(), &[AZURES_NAMES, "extendedKeyUsage=clientAuth"]);
    rig.ask_signed_by(&server, &client).is_refused(403, "bad-signature");
}

#[test]
#[ignore = "needs tests/run"]
fn a_new_chain_is_fetched_once_over_two_hops_and_a_dead_first_url() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    rig.ask(&server).token();

    let cross = authority("Cross-signed Root", Some(&rig.cloud.root), &link(&rig, "root.crt"));
    let issuing = authority("Test CA 02", Some(&cross), &link(&rig, "cross.crt"));
    let links = format!("{},caIssuers;URI:{}/certs/02.crt", link(&rig, "gone.crt"), rig.cloud.mock.url);
    let signer = issue("signer", Some(&issuing), rsa_key(), &[AZURES_NAMES, &links]);
    publish(
        &rig,
        vec![("02.crt".into(), issuing.leaf.der().to_vec()), ("cross.crt".into(), certificate_pem(&cross).into())],
    );
    for _ in 0..3 {
        rig.ask_signed_by(&server, &signer).token();
        rig.ask(&server).token();
    }
    let fetched: Vec<_> = rig.calls("/certs/").into_iter().map(|request| request.path).collect();
    assert_eq!(fetched, ["/certs/Test%20CA%2001.crt", "/certs/gone.crt", "/certs/02.crt", "/certs/cross.crt"]);
}

#[test]
#[ignore = "needs tests/run"]
fn an_intermediate_that_cannot_be_had_is_an_outage_that_heals() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let elsewhere = format!("{}/redirected", rig.cloud.mock.url);
    for (reply, cause) in [
        (MockReply::new(503, ""), "status 503"),
        (MockReply::new(302, "").header("Location", &elsewhere), "status 302"),
        (MockReply::new(200, "<html>"), "not an X.509 certificate"),
        (MockReply::new(200, [0; 17 << 10]), "over the limit"),
    ] {
        rig.cloud.intercept(move |request| request.path.starts_with("/certs/").then(|| MockReply(reply.0.clone())));
        until(cause, || rig.ask(&server).is_refused(503, "unavailable").contains(cause));
    }
    assert!(rig.calls("/redirected").is_empty());
    rig.cloud.intercept(|_| None);
    rig.joins_as(&server, &rig.cloud.node_name(NODE));
}

#[test]
#[ignore = "needs tests/run"]
fn an_issuer_url_off_the_list_is_not_called_and_azure_certs_stand_in_without_a_restart() {
    let rig = need!(Rig::new());
    let certs = rig.lab.write("intermediates.pem", certificate_pem(&rig.cloud.root));
    let mut command = rig.server_command(&["--azure-certs", &certs]);
    let server = Server::ready(command.env("AZURE_ISSUER_URLS", format!("{}/another", rig.cloud.mock.url)));
    let reason = rig.ask(&server).is_refused(503, "unavailable");
    assert!(reason.contains("--azure-certs") && reason.contains("AZURE_ISSUER_URLS"), "{reason}");

    rig.lab.write("intermediates.pem", certificate_pem(rig.cloud.issuing_ca()));
    rig.ask(&server).token();
    assert!(rig.calls(".crt").is_empty());
}

#[test]
#[ignore = "needs tests/run"]
fn a_chain_is_followed_for_four_hops_at_most() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let mut chain = vec![authority("CA 0", Some(&rig.cloud.root), &link(&rig, "root.crt"))];
    for depth in 1..5 {
        chain.push(authority(&format!("CA {depth}"), chain.last(), &link(&rig, &format!("{}.crt", depth - 1))));
    }
    publish(&rig, chain.iter().zip(0..).map(|(ca, depth)| (format!("{depth}.crt"), ca.leaf.der().to_vec())).collect());
    let under = |depth: usize| {
        issue("signer", Some(&chain[depth]), rsa_key(), &[AZURES_NAMES, &link(&rig, &format!("{depth}.crt"))])
    };
    rig.ask_signed_by(&server, &under(4)).is_refused(403, "bad-signature");
    assert_eq!(rig.calls("/certs/").len(), 4);
    rig.ask_signed_by(&server, &under(3)).token();
}
