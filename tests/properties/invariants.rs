//! What must hold of each parser for any input, beside that it does not panic. The property tests
//! and the fuzz targets share these. Each says whether the input was accepted.

use node_authorizer::base::text::to_base64;
use node_authorizer::identity::azure::document::Signed;
use node_authorizer::identity::tpm::credential::Credential;
use node_authorizer::identity::tpm::messages::{Proof, PublicAreas};
use node_authorizer::identity::tpm::public::{EndorsementKey, ObjectName};
use node_authorizer::identity::tpm::wire;
use node_authorizer::inventory::Machines;
use node_authorizer::pki::cms::SignedData;
use node_authorizer::server::http::{self, MAX_BODY_BYTES, MAX_HEAD_BYTES, Parsed};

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

/// Azure's reading of a document agrees with the parser's, and content is never invented.
pub fn cms(input: &[u8]) -> bool {
    let opened = Signed::open(&to_base64(input));
    let Ok(signed) = SignedData::parse(input) else {
        assert!(opened.is_err());
        return false;
    };
    for certificate in &signed.certificates {
        let _ = (certificate.common_name(), certificate.host_names(), certificate.is_ca(), certificate.not_after());
        assert!(signed.verify(certificate).map_or(true, |content| content.len() < input.len()));
    }
    assert!(opened.map_or(true, |opened| signed.verify(opened.signer()).is_ok()));
    true
}

/// What a TPM answers, and what either side makes of the other's messages.
pub fn tpm(input: &[u8]) -> bool {
    let header = wire::header(input);
    assert!(header.as_ref().map_or(true, |it| (wire::HEADER_BYTES..=wire::MAX_MESSAGE_BYTES).contains(&it.size)));
    for part in [wire::created_area(input), wire::read_area(input), wire::activated_secret(input)] {
        assert!(part.map_or(true, |part| part.len() < input.len()));
    }
    assert!(wire::listed_handles(input).map_or(true, |handles| handles.len() * 4 < input.len()));
    assert!(Proof::parse(input).map_or(true, |proof| !proof.is_of(b"a secret that no input was made from")));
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
