//! The server's decisions.

mod admission;
mod approval;
mod faults_api;
mod grant;
mod join;
mod machines;
mod observability;
mod original;
mod rotation;
mod serving;
