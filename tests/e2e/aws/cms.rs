//! The CMS reader, on documents that the clouds really signed.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use node_authorizer::pki::cms::SignedData;
use node_authorizer::pki::{Certificate, pem};

use crate::support::*;

struct Sample {
    ber: Vec<u8>,
    signer: Certificate,
    content: Vec<u8>,
}

fn decode(base64: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(base64.split_whitespace().collect::<String>()).unwrap()
}

/// Each path without its ending.
pub fn stems(folder: &Path, ending: &str) -> Vec<String> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let stems: Vec<_> = paths.filter_map(|path| Some(path.to_str()?.strip_suffix(ending)?.to_owned())).collect();
    assert!(!stems.is_empty(), "no samples in {}", folder.display());
    stems
}

fn signed_samples(data: PathBuf) -> Vec<Sample> {
    let aws = stems(&data.join("aws/documents/rsa2048"), ".b64").into_iter().map(|stem| {
        let content = fs::read(format!("{stem}.json")).unwrap();
        let region = serde_json::from_slice::<Value>(&content).unwrap()["region"].as_str().unwrap().to_owned();
        let signer = pem::read_certificates(&data.join(format!("aws/certs/rsa2048/{region}.pem"))).unwrap().remove(0);
        Sample { ber: decode(&fs::read_to_string(format!("{stem}.b64")).unwrap()), signer, content }
    });
    let azure = stems(&data.join("azure/documents"), ".imds.json").into_iter().map(|stem| {
        let envelope: Value = serde_json::from_slice(&fs::read(format!("{stem}.imds.json")).unwrap()).unwrap();
        let ber = decode(envelope["signature"].as_str().unwrap());
        let signer = SignedData::parse(&ber).unwrap().certificates.remove(0);
        Sample { ber, signer, content: fs::read(format!("{stem}.content.json")).unwrap() }
    });
    aws.chain(azure).collect()
}

#[test]
#[ignore = "needs tests/run"]
fn real_documents_verify_with_their_signer_alone() {
    let all = signed_samples(need!(samples("")));
    for sample in &all {
        let signed = SignedData::parse(&sample.ber).unwrap();
        assert_eq!(signed.verify(&sample.signer).unwrap(), sample.content);
        for other in all.iter().filter(|other| other.signer.public_key() != sample.signer.public_key()) {
            assert!(signed.verify(&other.signer).is_err());
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn no_damage_yields_other_content_or_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for Sample { ber, signer, content } in signed_samples(need!(samples(""))) {
        for round in 0..1500 {
            let mut damaged = ber.clone();
            let position = if round < ber.len() { round } else { random.usize(..ber.len()) };
            damaged[position] ^= random.u8(1..);
            if let Ok(signed) = SignedData::parse(&damaged) {
                assert!(signed.verify(&signer).ok().is_none_or(|verified| verified == content));
            }
            assert!(SignedData::parse(&ber[..position]).is_err());
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn dsa_is_recognised_and_refused_by_name() {
    let data = need!(samples("aws"));
    let certificate = pem::read_certificates(&data.join("certs/rsa2048/eu-west-2.pem")).unwrap().remove(0);
    for stem in stems(&data.join("documents/dsa"), ".b64") {
        let signed = SignedData::parse(&decode(&fs::read_to_string(format!("{stem}.b64")).unwrap())).unwrap();
        assert!(signed.is_signed_with_dsa());
        assert_has(&signed.verify(&certificate).unwrap_err().to_string(), "DSA");
    }
}

#[test]
fn endless_nesting_is_an_error() {
    let up_to_digests = hex::decode("308006092a864886f70d010702a0803080020101").unwrap();
    let up_to_content = hex::decode("3100308006092a864886f70d010701a080").unwrap();
    let chunks = [&up_to_digests[..], &up_to_content, &[0x24, 0x80].repeat(500_000)].concat();
    assert_has(&SignedData::parse(&chunks).err().unwrap().to_string(), "nested too deeply");
    assert!(SignedData::parse(&[up_to_digests, [0x31, 0x80].repeat(500_000)].concat()).is_err());
}
