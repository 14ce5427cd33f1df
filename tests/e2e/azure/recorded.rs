//! Documents that Azure signed, and replies that Resource Manager gave.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use node_authorizer::base::text::{from_base64, to_base64};
use node_authorizer::base::time::Deadline;
use node_authorizer::identity::azure::chain::Chains;
use node_authorizer::identity::azure::document::{Attested, Signed};
use node_authorizer::identity::azure::issuers::{DEFAULT_FOLDERS, Issuers, issuer_urls};
use node_authorizer::pki::pem;
use node_authorizer::protocol::{Reason, Refusal};

use super::cloud::*;
use super::rig::*;
use crate::support::*;

/// `--azure-certs` and `--azure-roots`.
#[derive(Default)]
struct TrustFiles {
    certs: Option<PathBuf>,
    roots: Option<PathBuf>,
}

struct Sample {
    signature: String,
    content: Value,
    created: SystemTime,
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn files_in(folder: &Path) -> impl Iterator<Item = String> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path().to_str().unwrap().to_owned())
}

fn documents(azure: &Path) -> Vec<Sample> {
    let sample = |path: String| {
        let content = read_json(format!("{}.content.json", path.strip_suffix(".imds.json")?).as_ref());
        let stamp = content["timeStamp"]["createdOn"].as_str().unwrap();
        let created = format!("20{}-{}-{}T{}Z", &stamp[6..8], &stamp[..2], &stamp[3..5], &stamp[9..17]);
        let signature = read_json(path.as_ref())["signature"].as_str().unwrap().to_owned();
        Some(Sample { signature, created: humantime::parse_rfc3339(&created).unwrap(), content })
    };
    let found: Vec<_> = files_in(&azure.join("documents")).filter_map(sample).collect();
    assert!(!found.is_empty());
    found
}

fn bundle(lab: &Lab, azure: &Path, folder: &str) -> String {
    let texts: Vec<_> = files_in(&azure.join(folder)).map(|path| std::fs::read_to_string(path).unwrap()).collect();
    lab.write(folder, texts.join("\n"))
}

/// The binary has no flag for its clock, so these go through the library. Nothing is fetched.
fn verify(signature: &str, settings: &TrustFiles, now: SystemTime) -> Result<Attested, Refusal> {
    let chains = Chains::new(settings.roots.as_deref(), settings.certs.clone(), Issuers::new("").unwrap()).unwrap();
    Signed::open(signature)?.verify("public".parse().unwrap(), &chains, now, Deadline::after(PATIENCE))
}

fn trusting_the_samples(lab: &Lab, azure: &Path) -> TrustFiles {
    let [certs, roots] = ["intermediates", "roots"].map(|folder| Some(bundle(lab, azure, folder).into()));
    TrustFiles { certs, roots }
}

#[test]
#[ignore = "needs tests/run"]
fn every_real_document_verifies_at_its_own_time_only() {
    let (azure, lab) = (need!(samples("azure")), Lab::new());
    let settings = trusting_the_samples(&lab, &azure);
    for Sample { signature, content, created } in documents(&azure) {
        let attested = verify(&signature, &settings, created).unwrap();
        assert_eq!(json!([attested.vm_id, attested.subscription]), json!([content["vmId"], content["subscriptionId"]]));
        let nonce = content["nonce"].as_str().unwrap();
        attested.check_fresh(nonce, created + Duration::from_secs(60)).unwrap();
        assert!(attested.check_fresh("another", created).is_err());
        assert!(attested.check_fresh(nonce, created + Duration::from_secs(600)).is_err());
        let years_later = verify(&signature, &settings, created + Duration::from_secs(3 * 365 * 86400));
        assert_eq!(years_later.unwrap_err().reason, Reason::StaleProof);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn real_documents_since_2023_need_only_the_built_in_roots() {
    let (azure, lab) = (need!(samples("azure")), Lab::new());
    let settings = TrustFiles { roots: None, ..trusting_the_samples(&lab, &azure) };
    let end_of_baltimore = humantime::parse_rfc3339("2023-01-01T00:00:00Z").unwrap();
    for Sample { signature, content, created } in documents(&azure) {
        assert_eq!(verify(&signature, &settings, created).is_ok(), created > end_of_baltimore, "{content}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_real_document_fails_when_altered_or_signed_by_a_web_certificate() {
    let (azure, lab, _) = (need!(samples("azure")), Lab::new(), need!(program("openssl")));
    let settings = trusting_the_samples(&lab, &azure);
    let root = issue("Web Root", None, rsa_key(), &[CA]);
    let web = issue("metadata.azure.com", Some(&root), rsa_key(), &["subjectAltName=DNS:www.example.com"]);
    let web_roots =
        TrustFiles { roots: Some(lab.write("web.pem", certificate_pem(&root)).into()), ..Default::default() };
    for Sample { signature, content, created } in documents(&azure) {
        let bytes = from_base64(&signature).unwrap();
        let find = |part: &[u8]| bytes.windows(part.len()).position(|window| window == part).unwrap();
        let certificate = Signed::open(&signature).unwrap().signer().der().to_vec();
        let end_of_certificate = find(&certificate) + certificate.len() - 1;
        for position in [find(content["vmId"].as_str().unwrap().as_bytes()), end_of_certificate, bytes.len() - 1] {
            let mut altered = bytes.clone();
            altered[position] ^= 1;
            assert!(verify(&to_base64(altered), &settings, created).is_err(), "byte {position} of {content}");
        }
        let refusal = verify(&sign(&content, &web), &web_roots, SystemTime::now()).unwrap_err();
        assert_eq!(refusal.reason, Reason::BadSignature);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn every_real_issuer_url_is_on_the_default_list() {
    let (azure, lab) = (need!(samples("azure")), Lab::new());
    let issuers = Issuers::new(DEFAULT_FOLDERS).unwrap();
    let signers = documents(&azure).into_iter().map(|sample| Signed::open(&sample.signature).unwrap().signer().clone());
    let signers: Vec<_> = signers.inspect(|signer| assert!(!issuer_urls(signer).is_empty())).collect();
    let intermediates = pem::read_certificates(bundle(&lab, &azure, "intermediates").as_ref()).unwrap();
    for url in signers.iter().chain(&intermediates).flat_map(issuer_urls) {
        let found = issuers.locate(&url).unwrap_or_else(|| panic!("{url}"));
        assert_eq!(
            format!("{}{}", found.folder, found.file).replace("https:", "http:"),
            url.replace("https:", "http:")
        );
    }
}

/// Resource Manager's recorded replies for one machine, with our ids, tag and address put in.
pub fn replies(rig: &Rig, azure: &Path, file: &str) -> (String, Replies) {
    let mut vm = read_json(&azure.join("arm").join(file));
    let recorded_group = vm["id"].as_str().unwrap().split("/providers/").next().unwrap().to_owned();
    let our_group = format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}");
    vm = serde_json::from_str(&vm.to_string().replace(&recorded_group, &our_group)).unwrap();
    vm["tags"] = rig.cloud.vm(NODE)["tags"].take();
    vm["properties"]["vmId"] = json!(vm_id(NODE));
    vm["properties"]["instanceView"] = read_json(&azure.join("arm/vmss-vm-instance-view.json"));
    let mut interface = read_json(&azure.join("arm/nic-get.json"));
    interface["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"] = json!("127.0.0.1");
    let [id, interface_id] = [&vm["id"], &vm["properties"]["networkProfile"]["networkInterfaces"][0]["id"]]
        .map(|id| id.as_str().unwrap().to_owned());
    (id.clone(), vec![(id, 200, vm), (interface_id, 200, interface)])
}

#[test]
#[ignore = "needs tests/run"]
fn recorded_machines_join_under_their_computer_names() {
    let (azure, rig) = (need!(samples("azure")), need!(Rig::new()));
    let server = rig.server(&[]);
    for (file, name, version) in
        [("vm-get.json", "sample-compute", "2022-01-01"), ("vmss-vm-get.json", "vmss000000", "2018-10-01")]
    {
        let (id, replies) = replies(&rig, &azure, file);
        rig.serve(replies);
        assert_eq!(rig.ask_as(&server, &id).json()["Spec"]["NodeName"], name);
        assert_eq!(rig.calls(&id)[0].fields()["$expand"], "instanceView");
        assert_eq!(rig.calls("/networkInterfaces/").pop().unwrap().fields()["api-version"], version);
        server.logs(&format!("name={name} "));
    }
    assert_eq!(server.log().matches("outcome=allowed").count(), 2);
}

#[test]
#[ignore = "needs tests/run"]
fn recorded_errors_are_passed_on_and_retried() {
    let (azure, rig) = (need!(samples("azure")), need!(Rig::new()));
    let server = rig.server(&[]);
    rig.serve(vec![(resource_id(NODE), 404, read_json(&azure.join("arm/vm-404.json")))]);
    assert_has(&rig.ask(&server).is_refused(409, "not-in-cluster"), "was not found");
    rig.serve(vec![(resource_id(NODE), 400, read_json(&azure.join("arm/vmss-vm-400.json")))]);
    assert_has(&rig.ask(&server).is_refused(503, "unavailable"), "must be a number");
}
