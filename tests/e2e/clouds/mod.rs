//! What holds alike for AWS, Azure and Google Cloud.

mod access;
mod rig;
mod serving_csrs;
