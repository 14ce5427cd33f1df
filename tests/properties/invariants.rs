//! What must hold of each parser for any input, beside that it does not panic. The property tests
//! and the fuzz targets share these. Each says whether the input was accepted.

use node_authorizer::base::text::to_base64;
use node_authorizer::identity::azure::document::Signed;
use node_authorizer::identity::tpm::credential::Credential;
use node_authorizer::identity::tpm::messages::{Proof, PublicAreas};
use node_authorizer::identity::tpm::public::{EndorsementKey, ObjectName};
use node_authorizer::identity::tpm::wire;
use node_authorizer::inventory::Machines;
use node_authorizer::pki::Certificate;
use node_authorizer::pki::cms::SignedData;
use node_authorizer::server::transport::http::{self, MAX_BODY_BYTES, MAX_HEAD_BYTES, Parsed};

/// The secret from which the example of a TPM's proof is made.
pub const TPM_SECRET: &[u8] = b"secret";

/// A request does not depend on how its bytes arrive, and the wait for one is bounded.
pub fn http(input: &[u8]) -> bool {
    match http::parse(input) {
        Ok(Parsed::Complete { request, length }) => {
            assert!(request.body.len() <= MAX_BODY_BYTES && input[..length].ends_with(&request.body));
            for cut in [length / 3, length / 2, length - 1] {
                assert!(matches!(http::parse(&input[..cut]), Ok(Parsed::Incomplete { .. })));
            }
            assert_eq!(http::parse(&input[..length]), Ok(Parsed::Complete { request, length }));
            true
        }
        Ok(Parsed::Incomplete { .. }) => {
            assert!(input.len() < MAX_HEAD_BYTES + MAX_BODY_BYTES);
            false
        }
        Err(refusal) => {
            assert!(matches!(refusal.reason.status(), 400 | 413));
            false
        }
    }
}

/// Azure's reading of a document agrees with the parser's, and the signature covers the content.
pub fn cms(input: &[u8]) -> bool {
    let opened = Signed::open(&to_base64(input));
    let Ok(signed) = SignedData::parse(input) else {
        assert!(opened.is_err());
        return false;
    };
    for certificate in &signed.certificates {
        let _ = (certificate.common_name(), certificate.host_names(), certificate.is_ca(), certificate.not_after());
        if let Ok(content) = signed.verify(certificate) {
            check_content_is_covered(input, content, certificate);
        }
    }
    assert!(opened.map_or(true, |opened| signed.verify(opened.signer()).is_ok()));
    true
}

/// A document that verifies must stop verifying when a bit of its content changes.
fn check_content_is_covered(document: &[u8], content: &[u8], signer: &Certificate) {
    // Content that is empty, or that BER has cut into chunks, cannot be found this way.
    let Some(start) = document.windows(content.len().max(1)).position(|window| window == content) else { return };
    let mut altered = document.to_vec();
    altered[start] ^= 1;
    let verified = SignedData::parse(&altered).and_then(|signed| signed.verify(signer).map(<[u8]>::to_vec));
    assert!(verified.map_or(true, |verified| verified == content), "altered content was accepted");
}

/// What a TPM answers, and what either side makes of the other's messages.
pub fn tpm(input: &[u8]) -> bool {
    let header = wire::header(input);
    assert!(header.as_ref().map_or(true, |it| (wire::HEADER_BYTES..=wire::MAX_MESSAGE_BYTES).contains(&it.size)));
    // Each reader finds a buffer exactly if a size and that many bytes stand at its offset.
    for (offset, part) in
        [(8, wire::created_area(input)), (0, wire::read_area(input)), (4, wire::activated_secret(input))]
    {
        let size = input.get(offset..offset + 2).map(|size| usize::from(size[0]) << 8 | usize::from(size[1]));
        assert_eq!(part.ok(), size.and_then(|size| input.get(offset + 2..offset + 2 + size)));
    }
    if let Ok(handles) = wire::listed_handles(input) {
        let count = handles.len() as u32;
        let encoded: Vec<_> =
            [count].into_iter().chain(handles.iter().map(|handle| handle.0)).flat_map(u32::to_be_bytes).collect();
        assert!(input[5..].starts_with(&encoded), "the handles are not those that were listed");
    }
    if let Ok(proof) = Proof::parse(input) {
        assert_eq!(proof.is_of(TPM_SECRET), proof.to_json() == Proof::of(TPM_SECRET).to_json());
    }
    if let Ok(credential) = Credential::parse(input) {
        assert_eq!(Credential::parse(&credential.to_json()).ok().map(|again| again.blob), Some(credential.blob));
    }
    let areas =
        PublicAreas::parse(input).unwrap_or(PublicAreas { endorsement_key: input.into(), object: input.into() });
    let (Ok(key), Ok(object)) = (EndorsementKey::parse(&areas.endorsement_key), ObjectName::of(&areas.object)) else {
        return header.is_ok();
    };
    assert_eq!(key.identity().as_str().len(), "tpm:".len() + 64);
    Credential::make(&key, &object, &[7; 32]).is_ok()
}

/// No line of an accepted file is lost, and a refused file names a line.
pub fn machines(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let machines = match Machines::parse(&text, node_authorizer::identity::check_identity) {
        Ok(machines) => machines,
        Err(error) => {
            assert!(error.to_string().starts_with("line "), "{error}");
            return false;
        }
    };
    for line in text.split(['\n', '\r']) {
        let content = line.split('#').next().unwrap_or_default().trim_start_matches('\u{feff}').to_ascii_lowercase();
        match content.replace([',', ';', '"'], " ").split_whitespace().collect::<Vec<_>>()[..] {
            ["ban", target] if target.contains(':') => assert!(machines.bans_identity(&target.parse().unwrap())),
            ["ban", target] => assert!(machines.bans_name(&target.parse().unwrap())),
            ["ban", ..] => panic!("{line:?} was accepted"),
            [first, ref rest @ ..] if first.starts_with(char::is_alphabetic) => {
                // Any other line is a node line, a header or a title.
                let Ok(identity) = first.parse() else { continue };
                assert_eq!(machines.enrolled(&identity).unwrap().name.as_str(), rest[0]);
            }
            _ => {}
        }
    }
    true
}
