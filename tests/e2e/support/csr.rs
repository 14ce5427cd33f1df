//! Certificate requests, right and wrong, encoded with none of the product's parsers.

use std::net::IpAddr;

use node_authorizer::base::text::to_base64;
use node_authorizer::pki::{PrivateKey, pem};
use rustls::SignatureScheme;

use super::{Value, json};

pub const COMMON_NAME: u8 = 3;
pub const ORGANIZATION: u8 = 10;

#[derive(Clone, Debug, PartialEq)]
pub struct CsrShape {
    /// The last arc of each attribute's OID under 2.5.4, and its value.
    pub subject: Vec<(u8, String)>,
    /// DNS names and addresses.
    pub alternative_names: Vec<String>,
    pub usages: Vec<&'static str>,
    pub signer: &'static str,
    pub signed_by_another_key: bool,
}

impl CsrShape {
    pub fn kubelet(name: &str) -> Self {
        Self {
            subject: vec![(ORGANIZATION, "system:nodes".into()), (COMMON_NAME, format!("system:node:{name}"))],
            alternative_names: Vec::new(),
            usages: vec!["digital signature", "client auth"],
            signer: "kubernetes.io/kube-apiserver-client-kubelet",
            signed_by_another_key: false,
        }
    }

    pub fn serving(name: &str, alternative_names: &[&str]) -> Self {
        Self {
            alternative_names: alternative_names.iter().map(|name| name.to_string()).collect(),
            usages: vec!["digital signature", "server auth"],
            signer: "kubernetes.io/kubelet-serving",
            ..Self::kubelet(name)
        }
    }

    pub fn spec(&self) -> Value {
        let request = pem::encode("CERTIFICATE REQUEST", &self.to_der()).unwrap();
        json!({"request": to_base64(request), "signerName": self.signer, "usages": self.usages})
    }

    pub fn to_der(&self) -> Vec<u8> {
        let sequence = |parts: &[Vec<u8>]| tagged(0x30, &parts.concat());
        let oid = |hex: &str| tagged(6, &hex::decode(hex).unwrap());
        let attribute = |(arc, value): &(u8, String)| {
            tagged(0x31, &sequence(&[oid(&format!("5504{arc:02x}")), tagged(0x0c, value.as_bytes())]))
        };
        let general_name = |name: &String| match name.parse() {
            Ok(IpAddr::V4(address)) => tagged(0x87, &address.octets()),
            Ok(IpAddr::V6(address)) => tagged(0x87, &address.octets()),
            Err(_) if name.contains('@') => tagged(0x81, name.as_bytes()),
            Err(_) => tagged(0x82, name.as_bytes()),
        };
        let names: Vec<_> = self.alternative_names.iter().map(general_name).collect();
        let extension_request = (!names.is_empty()).then(|| {
            let names = sequence(&[oid("551d11"), tagged(4, &sequence(&names))]);
            sequence(&[oid("2a864886f70d01090e"), tagged(0x31, &sequence(&[names]))])
        });
        let key = PrivateKey::generate().unwrap();
        let content = sequence(&[
            tagged(2, &[0]),
            sequence(&self.subject.iter().map(attribute).collect::<Vec<_>>()),
            key.public_key(),
            tagged(0xa0, &extension_request.unwrap_or_default()),
        ]);
        let key = if self.signed_by_another_key { PrivateKey::generate().unwrap() } else { key };
        let signature = key.signer.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]).unwrap().sign(&content);
        sequence(&[content, sequence(&[oid("2a8648ce3d040302")]), tagged(3, &[vec![0], signature.unwrap()].concat())])
    }
}

fn tagged(tag: u8, content: &[u8]) -> Vec<u8> {
    let head = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, short @ ..128] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&head, content].concat()
}
