//! CMS signed data (RFC 5652), as clouds sign their documents: BER, one signer, RSA with SHA-256.

use anyhow::{Context, Result, anyhow, bail, ensure};
use der::asn1::ObjectIdentifier;
use der::oid::db::rfc5911::{ID_DATA, ID_MESSAGE_DIGEST, ID_SIGNED_DATA};
use der::oid::db::rfc5912::{DSA_WITH_SHA_1, ID_DSA, ID_SHA_256, RSA_ENCRYPTION, SHA_256_WITH_RSA_ENCRYPTION};
use der::{Decode, EncodingRules, ErrorKind, Header, Length, Reader, SliceReader, Tag, TagNumber};
use ring::digest::{SHA256, digest};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};

use super::Certificate;

const SET_OF: u8 = 0x31;
/// Such an element ends with two zeros, which the library counts as part of it.
const INDEFINITE_LENGTH: u8 = 0x80;
/// The tags of the optional fields.
const FIELD_0: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(0) };
const FIELD_1: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(1) };
/// BER lets the chunks of a string nest without end, which could overflow the stack. Nothing else here recurses.
const MAX_CHUNK_DEPTH: u8 = 4;
const TOO_DEEP: &str = "it is nested too deeply";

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

/// The BER elements that are left of a document or of a constructed element.
struct Elements<'a>(&'a [u8]);

struct Element<'a> {
    header: Header,
    value: &'a [u8],
    /// With its header.
    whole: &'a [u8],
}

impl SignedData {
    pub fn parse(ber: &[u8]) -> Result<Self> {
        Self::take(Elements(ber)).map_err(|error| anyhow!("not CMS signed data: {error:#}"))
    }

    pub fn is_signed_with_dsa(&self) -> bool {
        [ID_DSA, DSA_WITH_SHA_1].contains(&self.signer.signature_algorithm)
    }

    /// The content, if this certificate's key signed it. Whether to trust the certificate is the
    /// caller's business.
    pub fn verify(&self, certificate: &Certificate) -> Result<&[u8]> {
        let Signer { digest_algorithm, attributes, signature_algorithm, signature } = &self.signer;
        ensure!(!self.is_signed_with_dsa(), "it is signed with DSA, which is not accepted");
        // Azure names a signature algorithm where the digest belongs.
        ensure!(
            [ID_SHA_256, SHA_256_WITH_RSA_ENCRYPTION].contains(digest_algorithm)
                && [RSA_ENCRYPTION, SHA_256_WITH_RSA_ENCRYPTION].contains(signature_algorithm),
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

    fn take(mut document: Elements) -> Result<Self> {
        let mut fields = document.content_of_type(ID_SIGNED_DATA)?.enter(Tag::Sequence)?;
        let _version = fields.take(Tag::Integer)?;
        let _digest_algorithms = fields.take(Tag::Set)?;
        let content = fields.content_of_type(ID_DATA)?.octets(MAX_CHUNK_DEPTH)?;
        let mut embedded = Elements(fields.take_optional(FIELD_0)?.map_or(&[], |field| field.value));
        let mut certificates = Vec::new();
        while !embedded.0.is_empty() {
            certificates.push(Certificate::from_der(embedded.take(Tag::Sequence)?.whole)?);
        }
        let _revocations = fields.take_optional(FIELD_1)?;
        let mut signers = fields.enter(Tag::Set)?;
        let signer = Signer::take(signers.enter(Tag::Sequence)?)?;
        ensure!(signers.0.is_empty(), "it has more than one signer");
        Ok(Self { certificates, content, signer })
    }
}

impl Signer {
    fn take(mut fields: Elements) -> Result<Self> {
        let _version = fields.take(Tag::Integer)?;
        let _signer_id = fields.take_any()?;
        // An algorithm's parameters are ignored: AWS has sent them both as NULL and not at all.
        Ok(Self {
            digest_algorithm: fields.enter(Tag::Sequence)?.oid()?,
            attributes: fields.take_optional(FIELD_0)?.map(SignedAttributes::read).transpose()?,
            signature_algorithm: fields.enter(Tag::Sequence)?.oid()?,
            signature: fields.octets(MAX_CHUNK_DEPTH)?,
        })
    }
}

impl SignedAttributes {
    fn read(field: Element) -> Result<Self> {
        let mut attributes = Elements(field.value);
        let mut digests = Vec::new();
        while !attributes.0.is_empty() {
            let mut attribute = attributes.enter(Tag::Sequence)?;
            if attribute.oid()? == ID_MESSAGE_DIGEST {
                digests.push(attribute.enter(Tag::Set)?.octets(MAX_CHUNK_DEPTH)?);
            }
        }
        let Ok([message_digest]) = <[_; 1]>::try_from(digests) else { bail!("not exactly one message digest") };
        // The signature covers the attributes with the tag SET OF in place of their own (RFC 5652, section 5.4).
        Ok(Self { encoded: [&[SET_OF], &field.whole[1..]].concat(), message_digest })
    }
}

impl<'a> Elements<'a> {
    fn take_any(&mut self) -> Result<Element<'a>> {
        let mut reader = SliceReader::new_with_encoding_rules(self.0, EncodingRules::Ber)?;
        let header = Header::decode(&mut reader)
            .map_err(|error| if error.kind() == ErrorKind::NestingDepth { anyhow!(TOO_DEEP) } else { error.into() })?;
        let mut value = reader.read_slice(Length::new(header.length().into()))?;
        if self.0.get(1) == Some(&INDEFINITE_LENGTH) {
            value = value.strip_suffix(&[0, 0]).context("an element has no end")?;
        }
        let whole = self.0.split_off(..usize::try_from(reader.position())?).context("it ends early")?;
        Ok(Element { header, value, whole })
    }

    fn take_optional(&mut self, tag: Tag) -> Result<Option<Element<'a>>> {
        let is_next = Elements(self.0).take_any()?.header.tag() == tag;
        is_next.then(|| self.take_any()).transpose()
    }

    fn take(&mut self, tag: Tag) -> Result<Element<'a>> {
        self.take_optional(tag)?.with_context(|| format!("expected {tag}"))
    }

    fn enter(&mut self, tag: Tag) -> Result<Self> {
        Ok(Self(self.take(tag)?.value))
    }

    fn oid(&mut self) -> Result<ObjectIdentifier> {
        ObjectIdentifier::from_bytes(self.take(Tag::ObjectIdentifier)?.value).ok().context("a malformed identifier")
    }

    fn content_of_type(&mut self, expected: ObjectIdentifier) -> Result<Self> {
        let mut info = self.enter(Tag::Sequence)?;
        ensure!(info.oid()? == expected, "another type of content");
        info.enter(FIELD_0)
    }

    /// A string, which may come in chunks.
    fn octets(&mut self, depth: u8) -> Result<Vec<u8>> {
        let string = self.take(Tag::OctetString)?;
        if !string.header.is_constructed() {
            return Ok(string.value.to_vec());
        }
        let mut chunks = Self(string.value);
        let mut octets = Vec::new();
        while !chunks.0.is_empty() {
            octets.extend(chunks.octets(depth.checked_sub(1).context(TOO_DEEP)?)?);
        }
        Ok(octets)
    }
}
