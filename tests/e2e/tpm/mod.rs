//! The tpm source.
