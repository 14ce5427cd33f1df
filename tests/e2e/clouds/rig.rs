//! The three mock clouds behind one face.

use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::aws::cloud as aws;
use crate::azure::cloud as azure;
use crate::gcp::cloud as gcp;
use crate::support::*;

/// Every mock machine has this address beside 127.0.0.1.
pub const PUBLIC_ADDRESS: &str = aws::PUBLIC_ADDRESS;

/// How the cloud's API treats the server.
#[derive(Clone, Copy, Default)]
pub enum Api {
    #[default]
    Works,
    Forbids,
    IsDown,
}

type Environment = Vec<(&'static str, String)>;

pub struct Cloud {
    pub source: &'static str,
    /// The permission that the server needs.
    pub permission: &'static str,
    pub node_name: String,
    pub provider_id: String,
    server_flags: Vec<String>,
    server_environment: Environment,
    node_environment: Environment,
    api: Switch,
    _mock: Box<dyn Send + Sync>,
}

#[derive(Clone, Default)]
struct Switch(Arc<Mutex<Api>>);

impl Switch {
    /// The reply that takes the place of the API's usual one.
    fn fault(&self, refusal: MockReply) -> Option<MockReply> {
        match *self.0.lock().unwrap() {
            Api::Works => None,
            Api::Forbids => Some(refusal),
            Api::IsDown => Some(MockReply::new(503, "")),
        }
    }
}

impl Cloud {
    pub fn all() -> Result<[Self; 3], String> {
        Ok([Self::aws(), Self::azure()?, Self::gcp()?])
    }

    fn aws() -> Self {
        let (api, node) = (Switch::default(), aws::Instance(fastrand::u32(..aws::MASTER)));
        let switch = api.clone();
        let mock = aws::Cloud::altered(move |request, usual| match aws::action(request).as_str() {
            "DescribeInstances" | aws::DRY_RUN => {
                switch.fault(aws::ec2_error(403, "UnauthorizedOperation")).unwrap_or(usual)
            }
            _ => usual,
        });
        Self {
            source: "aws",
            permission: "ec2:DescribeInstances",
            node_name: node.name(),
            provider_id: format!("aws:///{}a/{}", aws::REGION, node.id()),
            server_flags: Vec::new(),
            server_environment: mock.server_environment(),
            node_environment: mock.client_environment(node),
            api,
            _mock: Box::new(mock),
        }
    }

    fn azure() -> Result<Self, String> {
        let (api, mock) = (Switch::default(), azure::Cloud::start()?);
        let switch = api.clone();
        mock.intercept(move |request| {
            let fault = switch.fault(azure::error(403, "AuthorizationFailed"));
            fault.filter(|_| request.path.starts_with("/subscriptions/"))
        });
        Ok(Self {
            source: "azure",
            permission: "Microsoft.Compute/virtualMachines/read",
            node_name: mock.node_name(1),
            provider_id: format!(
                "azure://{}",
                azure::resource_id(1).replace(azure::GROUP, &azure::GROUP.to_lowercase())
            ),
            server_flags: mock.server_flags(),
            server_environment: mock.server_environment(),
            node_environment: mock.client_environment(1),
            api,
            _mock: Box::new(mock),
        })
    }

    fn gcp() -> Result<Self, String> {
        let api = Switch::default();
        let switch = api.clone();
        let mock = gcp::Cloud::start_with(move |_, request| {
            let fault = switch.fault(gcp::error_for(403, "forbidden", "A permission is required."));
            fault.filter(|_| request.path.starts_with("/compute/v1/"))
        })?;
        let node_name = mock.fleet.name(1);
        Ok(Self {
            source: "gcp",
            permission: "compute.instances.get",
            provider_id: format!("gce://{}/{}/{node_name}", gcp::PROJECT, gcp::ZONE),
            node_name,
            server_flags: Vec::new(),
            server_environment: mock.server_environment().into(),
            node_environment: mock.client_environment(1).into(),
            api,
            _mock: Box::new(mock),
        })
    }

    pub fn set_api(&self, state: Api) {
        *self.api.0.lock().unwrap() = state;
    }

    pub fn server_command(&self, cluster: &Cluster, lab: &Lab, flags: &[&str]) -> Command {
        let mut command = lab.server_command(cluster, self.source, flags);
        command.args(&self.server_flags).envs(self.server_environment.clone());
        command
    }

    /// The real client, on the machine that has [`Self::node_name`].
    #[track_caller]
    pub fn join(&self, cluster: &Cluster, lab: &Lab, server: &Server) {
        let mut client = lab.client(cluster, &server.url, self.source, &["--kubelet-env", &lab.file("kubelet.env")]);
        client.envs(self.node_environment.clone()).finish().ends(0, &format!("authorized as {}", self.node_name));
    }
}
