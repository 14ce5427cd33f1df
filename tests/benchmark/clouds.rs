//! What a join costs with each identity source.

#[allow(dead_code)]
#[path = "../e2e/aws/cloud.rs"]
mod aws;
#[allow(dead_code)]
#[path = "../e2e/azure/cloud.rs"]
mod azure;
#[allow(dead_code)]
#[path = "../e2e/gcp/cloud.rs"]
mod gcp;
#[allow(dead_code)]
#[path = "../e2e/tpm/swtpm.rs"]
mod swtpm;

use std::process::Command;
use std::time::Instant;

use crate::measure::{Cost, cpu_ms};
use crate::storm::start_together;
use crate::support::*;

fn source(name: &str, lab: &Lab, server: &Server, nodes: usize, client: &dyn Fn(usize) -> Command) {
    let mut number = 0..;
    Cost::of(51, || client(number.next().unwrap() % nodes)).print(&format!("{name}: client"), None);
    let (cpu_before, started) = (cpu_ms(server), Instant::now());
    let joined = start_together(lab, nodes, client);
    let cpu = (cpu_ms(server) - cpu_before) / joined as f64;
    println!(
        "{name}: {joined} of {nodes} together in {:.1?}, server {cpu:.2} ms CPU a token, peak {:.1} MiB",
        started.elapsed(),
        server.peak_mib()
    );
}

fn with(mut command: Command, environment: impl IntoIterator<Item = (&'static str, String)>) -> Command {
    command.envs(environment);
    command
}

/// The clouds are mocks on loopback, over plain HTTP.
pub fn run() {
    const NODES: usize = 500;
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let start = |source, flags: Vec<String>, environment: Vec<_>| {
        Server::ready(with(lab.server_command(&cluster, source, &[]), environment).args(flags))
    };
    let client = |server: &Server, source| lab.client(&cluster, &server.url, source, &[]);

    let server = start("alwaysallow", vec![], vec![]);
    source("alwaysallow", &lab, &server, NODES, &|_| client(&server, "alwaysallow"));

    let server = start("x509", vec![], vec![]);
    source("x509", &lab, &server, NODES, &|number| lab.machine(&cluster, &server.url, &format!("machine-{number}")));

    let cloud = aws::Cloud::start();
    let server = start("aws", vec![], cloud.server_environment());
    source("aws", &lab, &server, NODES, &|number| {
        with(client(&server, "aws"), cloud.client_environment(aws::Instance(number as u32 + 1)))
    });

    let cloud = azure::Cloud::start().unwrap();
    let server = start("azure", cloud.server_flags(), cloud.server_environment());
    source("azure", &lab, &server, NODES, &|number| with(client(&server, "azure"), cloud.client_environment(number)));

    let cloud = gcp::Cloud::start().unwrap();
    let server = start("gcp", vec![], cloud.server_environment().into());
    source("gcp", &lab, &server, NODES, &|number| {
        with(client(&server, "gcp"), cloud.client_environment(number as u64))
    });

    let chips: Vec<_> = (0..50).map(|_| swtpm::Swtpm::start().unwrap()).collect();
    let enrolled: String =
        chips.iter().zip(0..).map(|(chip, number)| chip.enrolment(&format!("chip-{number}"))).collect();
    let server = start("tpm", vec![format!("--machines={}", lab.write("enrolled", enrolled))], vec![]);
    source("tpm", &lab, &server, chips.len(), &|number| {
        with(client(&server, "tpm"), [("TPM", chips[number].socket.clone())])
    });
}
