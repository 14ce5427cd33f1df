//! The azure source.
