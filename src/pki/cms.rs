//! CMS signed data (RFC 5652), as clouds sign their documents: BER, one signer, RSA with SHA-256.

use std::convert::Infallible;

use anyhow::{Result, anyhow, ensure};
use bcder::decode::{Constructed, Content, DecodeError, Source};
use bcder::{Mode, Tag};
use der::asn1::ObjectIdentifier;
use ring::digest::{SHA256, digest};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};

use super::Certificate;

const DATA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.1");
const SIGNED_DATA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.2");
const MESSAGE_DIGEST: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.9.4");
const SHA_256: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.1");
const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");
const RSA_WITH_SHA_256: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.11");
const DSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10040.4.1");
const DSA_WITH_SHA_1: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10040.4.3");

const SET_OF: u8 = 0x31;
/// BER lets the chunks of a string nest without end, which could overflow the stack. Nothing else here recurses.
const MAX_CHUNK_DEPTH: u8 = 4;

type Decoded<T> = Result<T, DecodeError<Infallible>>;

pub struct SignedData {
    /// The certificates that the sender embedded. Nothing vouches for them yet.
    pub certificates: Vec<Certificate>,
    content: Vec<u8>,
    signer: Signer,
}

struct Signer {
    digest_algorithm: ObjectIdentifier,
    attributes: Option<SignedAttributes>,
    signature_algorithm: ObjectIdentifier,
    signature: Vec<u8>,
}

struct SignedAttributes {
    /// The bytes that the signature covers.
    encoded: Vec<u8>,
    message_digest: Vec<u8>,
}

impl SignedData {
    pub fn parse(ber: &[u8]) -> Result<Self> {
        let parsed = Mode::Ber.decode(ber, |outer| {
            outer.take_sequence(|info| {
                expect_oid(info, SIGNED_DATA)?;
                info.take_constructed_if(Tag::CTX_0, |explicit| explicit.take_sequence(Self::take))
            })
        });
        parsed.map_err(|error| anyhow!("not CMS signed data: {error}"))
    }

    pub fn is_signed_with_dsa(&self) -> bool {
        [DSA, DSA_WITH_SHA_1].contains(&self.signer.signature_algorithm)
    }

    /// The content, if this certificate's key signed it. Whether to trust the certificate is the
    /// caller's business.
    pub fn verify(&self, certificate: &Certificate) -> Result<&[u8]> {
        let Signer { digest_algorithm, attributes, signature_algorithm, signature } = &self.signer;
        ensure!(!self.is_signed_with_dsa(), "it is signed with DSA, which is not accepted");
        // Azure names a signature algorithm where the digest belongs.
        ensure!(
            [SHA_256, RSA_WITH_SHA_256].contains(digest_algorithm)
                && [RSA, RSA_WITH_SHA_256].contains(signature_algorithm),
            "it is signed with {signature_algorithm} over {digest_algorithm}, not with RSA over SHA-256"
        );
        let key = certificate.fields().subject_public_key_info().subject_public_key.raw_bytes();
        let signed = attributes.as_ref().map_or(&self.content, |attributes| &attributes.encoded);
        let holds = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key).verify(signed, signature).is_ok();
        ensure!(holds, "the signature was not made with the certificate's key over these bytes");
        ensure!(
            attributes.as_ref().is_none_or(|signed| signed.message_digest == digest(&SHA256, &self.content).as_ref()),
            "the content is not what was signed"
        );
        Ok(&self.content)
    }

    fn take<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<Self> {
        let _version = fields.take_u8()?;
        fields.take_set(skip_rest)?;
        let content = fields.take_sequence(|encapsulated| {
            expect_oid(encapsulated, DATA)?;
            encapsulated.take_constructed_if(Tag::CTX_0, take_octets)
        })?;
        let certificates = fields.take_opt_constructed_if(Tag::CTX_0, take_certificates)?.unwrap_or_default();
        let _revocations = fields.take_opt_constructed_if(Tag::CTX_1, skip_rest)?;
        let signer = fields.take_set(|signers| signers.take_sequence(Signer::take))?;
        Ok(Self { certificates, content, signer })
    }
}

impl Signer {
    fn take<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<Self> {
        let _version = fields.take_u8()?;
        let _signer_id = fields.skip_one()?;
        let digest_algorithm = take_algorithm(fields)?;
        let attributes = SignedAttributes::take(fields)?;
        let signature_algorithm = take_algorithm(fields)?;
        let signature = take_octets(fields)?;
        let _unsigned_attributes = fields.take_opt_constructed_if(Tag::CTX_1, skip_rest)?;
        Ok(Self { digest_algorithm, attributes, signature_algorithm, signature })
    }
}

impl SignedAttributes {
    fn take<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<Option<Self>> {
        let mut digests = Vec::new();
        let tagged = fields.capture(|fields| {
            fields.take_opt_constructed_if(Tag::CTX_0, |attributes| {
                while let Some(digest) = attributes.take_opt_sequence(take_message_digest)? {
                    digests.extend(digest);
                }
                Ok(())
            })?;
            Ok(())
        })?;
        let Some((_, untagged)) = tagged.split_first() else { return Ok(None) };
        let [message_digest] = digests.try_into().map_err(|_| fields.content_err("not exactly one message digest"))?;
        Ok(Some(Self { encoded: [&[SET_OF], untagged].concat(), message_digest }))
    }
}

fn take_message_digest<S: Source<Error = Infallible>>(attribute: &mut Constructed<S>) -> Decoded<Option<Vec<u8>>> {
    if take_oid(attribute)? == MESSAGE_DIGEST {
        attribute.take_set(take_octets).map(Some)
    } else {
        attribute.skip_all().map(|()| None)
    }
}

fn take_certificates<S: Source<Error = Infallible>>(set: &mut Constructed<S>) -> Decoded<Vec<Certificate>> {
    let mut certificates = Vec::new();
    loop {
        let der = set.capture(|set| set.take_opt_sequence(skip_rest).map(drop))?;
        if der.is_empty() {
            return Ok(certificates);
        }
        certificates.push(Certificate::from_der(&der).map_err(|_| set.content_err("a malformed certificate"))?);
    }
}

/// Parameters are ignored: AWS has sent them both as NULL and not at all.
fn take_algorithm<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<ObjectIdentifier> {
    fields.take_sequence(|identifier| {
        let algorithm = take_oid(identifier)?;
        identifier.skip_all().map(|()| algorithm)
    })
}

fn expect_oid<S: Source<Error = Infallible>>(fields: &mut Constructed<S>, expected: ObjectIdentifier) -> Decoded<()> {
    if take_oid(fields)? == expected { Ok(()) } else { Err(fields.content_err("another type of content")) }
}

fn take_oid<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<ObjectIdentifier> {
    let encoded = fields.take_primitive_if(Tag::OID, |primitive| primitive.take_all())?;
    ObjectIdentifier::from_bytes(&encoded).map_err(|_| fields.content_err("a malformed object identifier"))
}

fn take_octets<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<Vec<u8>> {
    let mut octets = Vec::new();
    fields.take_value_if(Tag::OCTET_STRING, |string| append_chunks(string, &mut octets, MAX_CHUNK_DEPTH))?;
    Ok(octets)
}

fn append_chunks<S: Source<Error = Infallible>>(string: &mut Content<S>, to: &mut Vec<u8>, depth: u8) -> Decoded<()> {
    match string {
        Content::Primitive(chunk) => to.extend_from_slice(&chunk.take_all()?),
        Content::Constructed(chunks) => {
            let depth = depth.checked_sub(1).ok_or_else(|| chunks.content_err("a string is nested too deeply"))?;
            while chunks.take_opt_value_if(Tag::OCTET_STRING, |chunk| append_chunks(chunk, to, depth))?.is_some() {}
        }
    }
    Ok(())
}

fn skip_rest<S: Source<Error = Infallible>>(fields: &mut Constructed<S>) -> Decoded<()> {
    fields.skip_all()
}
