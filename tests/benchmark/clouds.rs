//! What a join costs with each identity source, and how many joins a second each cloud's quotas allow.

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
use std::time::{Duration, Instant};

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

pub fn run() {
    within_quotas();
    costs();
}

/// Each cloud's APIs are 100 ms away, behind TLS, and throttle as their documents say.
fn within_quotas() {
    const LATENCY: Duration = Duration::from_millis(100);
    let lab = Lab::new();
    let measure = |source,
                   nodes,
                   api: &Mock,
                   server: &dyn Fn(Command) -> Command,
                   node: &dyn Fn(usize) -> Vec<(&'static str, String)>| {
        let cluster = Cluster::own().unwrap();
        let server =
            Server::ready(server(lab.server_command(&cluster, source, &[])).env("SSL_CERT_FILE", lab.file("ca.pem")));
        let started = Instant::now();
        let joined =
            start_together(&lab, nodes, &|number| with(lab.client(&cluster, &server.url, source, &[]), node(number)));
        let seconds = started.elapsed().as_secs_f64();
        println!(
            "{source}, 100 ms away and throttled: {joined} of {nodes} in {seconds:.1} s = {:.0} joins a second, {} calls, peak {:.1} MiB",
            joined as f64 / seconds,
            api.requests().len(),
            server.peak_mib()
        );
    };

    let cloud = aws::Cloud::start();
    let api = cloud.0.remote(&lab, LATENCY);
    let server = |command| with(with(command, cloud.server_environment()), [("AWS_ENDPOINT_URL", api.url.clone())]);
    measure("aws", 1000, &api, &server, &|number| cloud.client_environment(aws::Instance(number as u32 + 1)));

    // A join costs two reads. After the first 125 machines, Azure allows 12.5 a second, so more would only take longer.
    let cloud = azure::Cloud::start().unwrap();
    let api = cloud.mock.remote(&lab, LATENCY);
    let server = |command| {
        let mut command = with(command, cloud.server_environment());
        command.args(cloud.server_flags()).env("AZURE_RESOURCE_MANAGER_ENDPOINT", &api.url);
        command
    };
    measure("azure", 400, &api, &server, &|number| cloud.client_environment(number));

    // A join costs one read, so these fit into one minute's quota. Beyond it, Google allows 25 a second.
    let cloud = gcp::Cloud::start().unwrap();
    let api = cloud.mock.remote(&lab, LATENCY);
    let server = |command| with(command, cloud.environment_through(&api));
    measure("gcp", 1000, &api, &server, &|number| cloud.client_environment(number as u64).into());
}

/// The clouds are on loopback, over plain HTTP, so that only our own costs show.
fn costs() {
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
    cloud.limit_reads(1e6, 1e6);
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
