//! The `aws` source.

mod cms;
