//! The list of all sources. Only this file knows every source, and it hands each one its settings.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::source::{Naming, ProofKind, Source, WhenCopied};
use super::{alwaysallow, aws, azure, gcp, key, tpm, x509};
use crate::base::text::excerpt;
use crate::inventory::is_key_hash;
use crate::protocol::Identity;

pub const SOURCES: &[&Source] = &[&AWS, &AZURE, &GCP, &KEY, &TPM, &X509, &ALWAYS_ALLOW];

pub const AWS: Source = Source {
    name: aws::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    when_copied: WhenCopied::OtherIdentity,
    check: |settings| match settings.aws.identity_cert {
        Some(_) => Ok(ProofKind::Replayable),
        None => Ok(ProofKind::Fresh),
    },
    prover: |settings| Ok(Box::new(aws::Imds::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(aws::AwsAuthorizer::new(settings.for_any_cloud(), &settings.aws)?)),
};

pub const AZURE: Source = Source {
    name: azure::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Fresh),
    prover: |settings| Ok(Box::new(azure::AzureMetadata::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(azure::AzureAuthorizer::new(settings.for_any_cloud(), &settings.azure)?)),
};

pub const GCP: Source = Source {
    name: gcp::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Fresh),
    prover: |settings| Ok(Box::new(gcp::GcpMetadata::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(gcp::GcpAuthorizer::new(settings.for_any_cloud(), &settings.gcp)?)),
};

pub const KEY: Source = Source {
    name: key::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: true,
    is_cloud: false,
    when_copied: WhenCopied::KeyOnDisk,
    check: |settings| {
        ensure!(settings.has_machines_file, "--authorizer=key needs --machines, the file of enrolled machines");
        Ok(ProofKind::Fresh)
    },
    prover: |settings| Ok(Box::new(key::KeyProver::new(settings))),
    authorizer: |settings| Ok(Box::new(key::KeyAuthorizer { cluster_name: settings.cluster_name.clone() })),
};

pub const TPM: Source = Source {
    name: tpm::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: true,
    is_cloud: false,
    when_copied: WhenCopied::MayShareTpm,
    check: |settings| {
        ensure!(settings.has_machines_file, "--authorizer=tpm needs --machines, the file of enrolled machines");
        Ok(ProofKind::Fresh)
    },
    prover: |settings| Ok(Box::new(tpm::TpmProver::new(settings))),
    authorizer: |_| Ok(Box::new(tpm::TpmAuthorizer)),
};

pub const X509: Source = Source {
    name: x509::SOURCE_NAME,
    naming: Naming::ClientCertificate,
    id_is_key_hash: true,
    is_cloud: false,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Certificate),
    prover: |settings| Ok(Box::new(x509::prover(settings)?)),
    authorizer: |settings| Ok(Box::new(x509::authorizer(settings.client_common_name.clone()))),
};

pub const ALWAYS_ALLOW: Source = Source {
    name: alwaysallow::SOURCE_NAME,
    naming: Naming::Asked,
    id_is_key_hash: false,
    is_cloud: false,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Certificate),
    prover: |settings| Ok(Box::new(alwaysallow::prover(settings))),
    authorizer: |_| Ok(Box::new(alwaysallow::authorizer())),
};

/// Fails unless one of the sources could give a machine this identity.
pub fn check_identity(identity: &Identity) -> Result<()> {
    let shown = || excerpt(identity.as_str());
    let Ok(source) = identity.source().parse::<&Source>() else {
        bail!("{:?} is not an identity such as tpm:HASH or aws:i-0abc", shown());
    };
    if source.id_is_key_hash {
        ensure!(is_key_hash(identity.id()), "{:?} must have 64 hex digits after the colon", shown());
    }
    Ok(())
}

impl FromStr for &'static Source {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = SOURCES.iter().copied().find(|source| source.name.eq_ignore_ascii_case(name.trim()));
        found.with_context(|| {
            let known: Vec<_> = SOURCES.iter().map(|source| source.name).collect();
            format!("{name:?} is not one of {}", known.join(", "))
        })
    }
}
