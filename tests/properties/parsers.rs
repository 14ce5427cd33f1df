use std::path::Path;

use node_authorizer::base::text::{from_base64, printable};
use node_authorizer::base::time::parse_duration;
use node_authorizer::identity::azure::issuers::{DEFAULT_FOLDERS, Issuers};
use node_authorizer::identity::check_identity;
use node_authorizer::identity::cloud::Nonce;
use node_authorizer::identity::gcp::token::{IdentityToken, KeySet};
use node_authorizer::identity::tpm::credential::Credential;
use node_authorizer::identity::tpm::messages::{Proof, PublicAreas};
use node_authorizer::identity::tpm::public::Template;
use node_authorizer::identity::tpm::wire::sized;
use node_authorizer::inventory::Machines;
use node_authorizer::kube::grant::{BUILT_IN, Grant};
use node_authorizer::kube::kubeconfig::Access;
use node_authorizer::net::BaseUrl;
use node_authorizer::pki::cms::SignedData;
use node_authorizer::pki::{HostName, PrivateKey, pem};
use node_authorizer::protocol::{NodeName, Token};

use crate::support::*;
use crate::{gcp, invariants, mutate, rng};

/// Runs `check` on edits of the examples, which it must neither all accept nor all refuse.
#[track_caller]
fn vary(rounds: usize, examples: &[impl AsRef<[u8]>], check: impl Fn(&[u8]) -> bool) {
    let mut rng = rng();
    let accepted =
        (0..rounds).filter(|round| check(&mutate(&mut rng, examples[round % examples.len()].as_ref()))).count();
    assert!(0 < accepted && accepted < rounds, "{accepted} of {rounds} were accepted");
}

/// Also leaves the examples for the fuzz target of that name, if `FUZZ_CORPUS` is set.
fn vary_and_keep(target: &str, examples: &[impl AsRef<[u8]>], check: fn(&[u8]) -> bool) {
    if let Some(corpus) = std::env::var_os("FUZZ_CORPUS") {
        let folder = Path::new(&corpus).join(target);
        std::fs::create_dir_all(&folder).unwrap();
        examples
            .iter()
            .zip(0..)
            .for_each(|(bytes, number)| std::fs::write(folder.join(format!("example-{number}")), bytes).unwrap());
    }
    vary(10_000, examples, check);
}

fn as_text(check: impl Fn(&str) -> bool) -> impl Fn(&[u8]) -> bool {
    move |bytes| check(&String::from_utf8_lossy(bytes))
}

#[test]
fn http_requests() {
    let examples = [
        "POST /authorize/a?b HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\nExpect: 100-continue\r\n\r\nhelloGET",
        "\r\nGET /health HTTP/1.0\nTransfer-Encodin: chunked\n\n",
    ];
    vary_and_keep("http", &examples, invariants::http);
}

#[test]
fn signed_documents_never_verify_with_other_content() {
    let lab = Lab::new();
    lab.issue("signer", "rsa:2048", "/CN=signer", "subjectAltName=DNS:a.example,IP:::1", 1);
    lab.write("content", "what was signed");
    let examples = ["-stream", "-noattr", "-nocerts"].map(|style| {
        lab.openssl(&format!("cms -sign -nodetach -binary -in content -signer signer.pem -inkey signer-key.pem -outform DER -out signed {style}"));
        std::fs::read(lab.file("signed")).unwrap()
    });
    vary_and_keep("cms", &examples, invariants::cms);

    let signer = pem::read_certificates(lab.file("signer.pem").as_ref()).unwrap().remove(0);
    vary(5000, &examples, |input| {
        let content = SignedData::parse(input).and_then(|signed| signed.verify(&signer).map(<[u8]>::to_vec));
        content.inspect(|content| assert_eq!(content, b"what was signed")).is_ok()
    });
}

#[test]
fn tpm_messages() {
    let public_key = PrivateKey::generate().unwrap().public_key();
    let (x, y) = public_key[public_key.len() - 64..].split_at(32);
    let template = Template::Endorsement.to_bytes();
    let key = [&template[..template.len() - 68], &sized(x), &sized(y)].concat();
    let examples = [
        PublicAreas { endorsement_key: key.clone(), object: Template::Object.to_bytes() }.to_json(),
        Credential { blob: vec![1; 68], seed: vec![2; 68] }.to_json(),
        Proof::of(invariants::TPM_SECRET).to_json(),
        [&[0x80, 0, 0, 0, 0, 0, 0, 99], &sized(&key)[..]].concat(),
        vec![0x80, 1, 0, 0, 0, 10, 0, 0, 0, 0],
        vec![0, 0, 0, 0, 1, 0, 0, 0, 2, 0x80, 0, 0, 0, 0x80, 0, 0, 1],
        key,
    ];
    vary_and_keep("tpm", &examples, invariants::tpm);
}

#[test]
fn machines_files() {
    let examples =
        [format!("# a\r\ntpm:{} a 192.0.2.1,::1\nban b # c\n\nBAN aws:i-1\naws:i-2\tB.c\n", "aB".repeat(32))];
    vary_and_keep("machines", &examples, invariants::machines);
}

#[test]
fn no_line_that_is_a_statement_further_down_is_skipped_at_the_top() {
    let firsts = ["node", "NODE", "ban", "Ban", "aws:id", "aws:i-1", "gcp:1", "alwaysallow:name"];
    let names = ["node", "name", "host", "id", "ip", "node-1", "ip-10-0-0-1", "host_name", "7", "*", "aws:id"];
    let details = ["label=name", "1=", "ip=", "key:NoSchedule", "1:NoExecute", "1.io/ip:NoSchedule", "::1", "10.0.0.1"];
    let parse = |text: String| Machines::parse(&text, check_identity);
    let (mut rng, mut statements) = (rng(), 0);
    for round in 0..20_000 {
        let mut words = vec![rng.choice(firsts).unwrap(), rng.choice(names).unwrap()];
        words.extend((0..rng.usize(..3)).map(|_| rng.choice(details).unwrap()));
        let mut line = words.join(rng.choice([" ", ",", ";", "\t"]).unwrap());
        if round % 2 == 1 {
            line = String::from_utf8_lossy(&mutate(&mut rng, line.as_bytes())).into_owned();
        }
        if parse(format!("ban first\n{line}")).is_err() {
            continue;
        }
        statements += 1;
        assert!(parse(line.clone()).unwrap().skipped_lines().is_empty(), "{line:?}");
        // Above a header, it makes the header an error. Only a line with no words can stand there.
        if let Ok(machines) = parse(format!("{line}\nidentity,name")) {
            assert_eq!(machines.skipped_lines().len(), 1, "{line:?}");
        }
    }
    assert!(statements > 5000, "{statements}");
}

#[test]
fn names_tokens_and_urls_keep_to_their_alphabets_and_survive_printing() {
    let only = |text: &str, allowed: &str| {
        text.chars().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || allowed.contains(it))
    };
    let name = |text: &str| text.parse::<NodeName>().inspect(|name| assert!(only(name.as_str(), "-."))).is_ok();
    vary(5000, &["Node-1.example.internal"], as_text(name));
    let token = |text: &str| {
        Token::parse(text).inspect(|token| assert!(token.whole().expose() == text && only(text, "."))).is_some()
    };
    vary(5000, &["abcdef.0123456789abcdef"], as_text(token));
    let url = |text: &str| {
        text.parse::<BaseUrl>()
            .inspect(|url| assert_eq!(url.to_string().parse::<BaseUrl>().unwrap().to_string(), url.to_string()))
            .is_ok()
    };
    vary(20_000, &["https://Api.example:6443/prefix/", "http://[2001:db8::1]:80"], as_text(url));
    let host = |text: &str| {
        text.parse::<HostName>()
            .inspect(|host| assert_eq!(&host.to_string().parse::<HostName>().unwrap(), host))
            .is_ok()
    };
    vary(5000, &["Master-1.example.", "[::ffff:192.0.2.1]"], as_text(host));
    let duration = |text: &str| parse_duration(text).inspect(|it| assert!(it.as_secs() <= u32::MAX.into())).is_ok();
    vary(20_000, &["1h30m0.5s", "9999999999999ms"], as_text(duration));
    let shown = |text: &str| {
        assert!(!printable(text).contains(char::is_control));
        printable(text) == text
    };
    vary(5000, &["text \u{202e}"], as_text(shown));
}

#[test]
fn what_a_cloud_or_a_node_sends_stays_inside_its_url_or_header() {
    let issuers = Issuers::new(DEFAULT_FOLDERS).unwrap();
    let located = |text: &str| {
        let location = issuers.locate(text);
        location
            .inspect(|it| {
                assert!(DEFAULT_FOLDERS.contains(&it.folder.to_string()) && !it.file[1..].contains(['/', '?', '#']))
            })
            .is_some()
    };
    vary(10_000, &["http://www.microsoft.com/pkiops/certs/Some%20CA%2002.crt"], as_text(located));
    let nonce = |input: &[u8]| {
        Nonce::parse(input).inspect(|it| assert!(!(it.nonce.clone() + &it.cluster).contains([' ', '\r', '\n']))).is_ok()
    };
    vary(5000, &[r#"{"Nonce": "0123456789abcdef", "Cluster": "a\u002eb"}"#], nonce);
}

#[test]
fn only_the_token_that_google_signed_verifies_and_only_with_its_key() {
    let claims = json!({"iss": "accounts.google.com", "aud": "a", "iat": 1, "exp": 2, "google": {"compute_engine": {
        "instance_id": "1", "instance_name": "a", "project_id": "p", "zone": "z",
    }}});
    let (token, keys) = (gcp::sign(&gcp::header("k"), &claims), gcp::key_set(&["k"]));
    let verifies = |token: &[u8], keys: &KeySet| {
        IdentityToken::parse(token)
            .is_ok_and(|token| keys.find(&token.key_id).is_some_and(|key| token.verify(key).is_ok()))
    };
    let real_keys = KeySet::parse(keys.to_string().as_bytes()).unwrap();
    vary(5000, &[&token], |input| {
        let is_accepted = verifies(input, &real_keys);
        assert_eq!(is_accepted, input.trim_ascii() == token.as_bytes(), "{}", String::from_utf8_lossy(input));
        is_accepted
    });
    let modulus = keys["keys"][0]["n"].as_str().unwrap();
    vary(3000, &[keys.to_string()], |input| {
        let is_accepted = KeySet::parse(input).is_ok_and(|keys| verifies(token.as_bytes(), &keys));
        assert!(!is_accepted || String::from_utf8_lossy(input).contains(modulus), "another key verified the token");
        is_accepted
    });
}

#[test]
fn errors_about_keys_kubeconfigs_and_grants_quote_no_secret() {
    let lab = Lab::new();
    let (certificate, key) = (lab.read("client.pem"), lab.read("client-key.pem"));
    let secret = &key.lines().nth(1).unwrap()[48..];
    let accepts = |outcome: anyhow::Result<()>, secret: &str| {
        outcome.inspect_err(|error| assert!(!format!("{error:#}").contains(secret), "{error:#}")).is_ok()
    };
    vary(3000, &[format!("{certificate}{key}")], |input| {
        accepts(pem::certificates(input).and(PrivateKey::from_pem(input)).map(drop), secret)
    });
    let der = from_base64(&certificate.lines().filter(|line| !line.starts_with('-')).collect::<String>()).unwrap();
    vary(5000, &[der], |input| {
        node_authorizer::pki::Certificate::from_der(input).map(|it| (it.common_name(), it.host_names())).is_ok()
    });

    let kubeconfig = "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: u}}]\n\
                      clusters: [{name: c, cluster: {server: 'https://a'}}]\nusers:\n- name: u\n  user:\n    token: hunter2hunter2\n";
    vary(
        5000,
        &[kubeconfig],
        as_text(|text| accepts(Access::parse(text, Path::new("/none/kubeconfig")).map(drop), "hunter2hunter2")),
    );
    vary(300, &[BUILT_IN], as_text(|text| Grant::parse(text).inspect(|grant| assert!(!grant.0.is_empty())).is_ok()));
}
