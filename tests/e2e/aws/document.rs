//! The signed document as the proof, with `--aws-identity-cert`.

use std::fs;

use node_authorizer::base::text::{from_base64, to_base64};

use super::cloud::{self, ACCOUNT, Instance, REGION};
use super::cms::stems;
use super::rig::*;
use crate::support::*;

fn as_proof(signed_document: &str) -> Value {
    json!({"Document": to_base64(signed_document)})
}

/// Stands in for a region's key, and returns the certificate's path.
fn make_signer(lab: &Lab, name: &str, bits: u32) -> String {
    let [certificate, key] = ["", "-key"].map(|suffix| lab.file(&format!("{name}{suffix}.pem")));
    let mut openssl =
        tool("openssl", &["req", "-x509", "-nodes", "-subj=/O=test", "-out", &certificate, "-keyout", &key]);
    openssl.arg(format!("-newkey=rsa:{bits}")).finish().succeeds();
    certificate
}

fn sign(lab: &Lab, signer: &str, document: &str) -> String {
    let (input, output) = (lab.write("document", document), lab.file("signed"));
    let mut openssl = tool("openssl", &["cms", "-sign", "-stream", "-binary", "-nocerts", "-outform=DER"]);
    openssl.args(["-md=sha256", "-signer", signer, "-inkey", &signer.replace(".pem", "-key.pem")]);
    openssl.args(["-in", &input, "-out", &output]).finish().succeeds();
    to_base64(fs::read(output).unwrap())
}

#[test]
#[ignore = "needs tests/run"]
fn real_documents_join_without_sts_and_fail_when_altered() {
    let (rig, data) = (need!(Rig::new()), need!(samples("aws")));
    for stem in stems(&data.join("documents/rsa2048"), ".b64") {
        let [signed, json] = ["b64", "json"].map(|ending| fs::read_to_string(format!("{stem}.{ending}")).unwrap());
        let document: Value = serde_json::from_str(&json).unwrap();
        let [account, region, id] = ["accountId", "region", "instanceId"].map(|it| document[it].as_str().unwrap());
        let server_with = |certificates_region: &str| {
            let certificate = data.join(format!("certs/rsa2048/{certificates_region}.pem"));
            let certificate = format!("--aws-identity-cert={}", certificate.display());
            rig.server(&["--aws-account", account, "--aws-region", region, "--aws-node-name=instance-id", &certificate])
        };
        let described =
            body_of(&cloud::instances(&[rig.node], "")).replace(&rig.node.id(), id).replace(ACCOUNT, account);
        let served = signed.clone();
        rig.alter("", move |request, usual| match cloud::action(request).as_str() {
            EC2 => MockReply::new(200, &described),
            _ if request.path.ends_with("/rsa2048") => MockReply::new(200, &served),
            _ => usual,
        });

        let server = server_with(region);
        rig.client(&server, &[]).finish().ends(0, &format!("authorized as {id}"));
        let ber = from_base64(&signed).unwrap();
        let in_id = ber.windows(id.len()).position(|window| window == id.as_bytes()).unwrap() + 3;
        for position in [in_id, ber.len() - 20] {
            let mut altered = ber.clone();
            altered[position] ^= 1;
            rig.send_unchallenged(&server, as_proof(&to_base64(altered))).is_refused(403, "bad-signature");
        }
        let elsewhere = server_with(if region == "sa-east-1" { "eu-west-1" } else { "sa-east-1" });
        rig.send_unchallenged(&elsewhere, as_proof(&signed)).is_refused(403, "bad-signature");
    }
    assert_eq!(rig.cloud.calls(STS), 0);
}

#[test]
#[ignore = "needs tests/run"]
fn the_originals_dsa_document_is_refused_by_name_in_either_mode() {
    let (rig, data) = (need!(Rig::new()), need!(samples("aws")));
    let certificate = format!("--aws-identity-cert={}", data.join("certs/rsa2048/eu-west-2.pem").display());
    for server in [rig.server(&[]), rig.server(&[&certificate])] {
        for stem in stems(&data.join("documents/dsa"), ".b64") {
            let proof = as_proof(&fs::read_to_string(format!("{stem}.b64")).unwrap());
            assert_has(&rig.send_unchallenged(&server, proof).is_refused(403, "bad-proof"), "signed with DSA");
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn each_check_of_a_signed_document_fails_alone() {
    let (rig, _) = (need!(Rig::new()), need!(program("openssl")));
    let [spare, signer, stranger] = ["spare", "region", "stranger"].map(|name| make_signer(&rig.lab, name, 2048));
    let both = [&spare, &signer].map(|file| fs::read_to_string(file).unwrap()).concat();
    let server = rig.server(&["--aws-identity-cert", &rig.lab.write("both.pem", both)]);
    let document = rig.node.document().to_string();
    let send =
        |signer: &str, document: &str| rig.send_unchallenged(&server, as_proof(&sign(&rig.lab, signer, document)));

    send(&stranger, &document).is_refused(403, "bad-signature");
    send(&signer, "{}").is_refused(403, "bad-proof");
    for (from, to) in [(ACCOUNT, "999999999999"), (REGION, "us-east-2")] {
        assert_has(&send(&signer, &document.replace(from, to)).is_refused(403, "foreign-machine"), to);
    }
    rig.join_with(&server, |challenge| proof(rig.node, &challenge, &[])).is_refused(403, "bad-proof");
    assert_eq!((rig.cloud.calls(STS), rig.cloud.calls(EC2)), (0, 0));
    send(&signer, &document).token();

    // A replay, from a machine with another address.
    rig.replace(EC2, "127.0.0.1", &Instance(1).address().to_string());
    send(&signer, &document).is_refused(403, "address-mismatch");

    // A replay from a pod, which has one of the instance's secondary addresses.
    rig.alter(EC2, |_, usual| {
        MockReply::new(200, body_of(&usual).replace("127.0.0.1", "10.0.0.1").replace(cloud::POD_ADDRESS, "127.0.0.1"))
    });
    send(&signer, &document).is_refused(403, "address-mismatch");

    rig.restore();
    let alone = rig.send_unchallenged(&rig.server(&[]), as_proof(&sign(&rig.lab, &signer, &document)));
    assert_has(&alone.is_refused(403, "bad-proof"), "no signed STS request");
}

#[test]
#[ignore = "needs tests/run"]
fn a_wrong_certificate_or_a_check_turned_off_stops_the_server() {
    let (rig, _) = (need!(Rig::new()), need!(program("openssl")));
    let [signer, weak] = [("region", 2048), ("weak", 1024)].map(|(name, bits)| make_signer(&rig.lab, name, bits));
    for (certificate, feature, complaint) in [
        (&signer, "verify-ip=false", "replayed"),
        (&signer, "verify-client-cert=false", "fresh proof"),
        (&weak, "verify-ip", "not RSA-2048"),
        (&rig.lab.file("ca.pem"), "verify-ip", "not RSA-2048"),
        (&rig.lab.file("absent.pem"), "verify-ip", "--aws-identity-cert"),
    ] {
        rig.server_command(&["--aws-identity-cert", certificate, "--feature", feature])
            .start()
            .wait()
            .ends(2, complaint);
    }
}
