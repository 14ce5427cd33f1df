//! The gcp source.
