//! The label and the path by which the objects that we have created are found again.

/// The label on what the server makes: its tokens, and the list of refused machines.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "node-authorizer");

pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
