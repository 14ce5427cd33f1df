//! From what the real earlier releases have set up and stored to today, and from one Kubernetes to the next.

mod cluster;
mod kubernetes;
mod stored_files;
