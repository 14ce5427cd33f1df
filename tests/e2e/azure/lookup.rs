//! Each check of what Resource Manager says, failing alone.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::cloud::*;
use super::rig::*;
use crate::support::*;

const CLUSTER_API: &str = "sigs.k8s.io_cluster-api-provider-azure";

/// Asks as a machine that is healthy but for the value at `pointer`.
fn ask_with(rig: &Rig, server: &Server, pointer: &str, value: Value) -> Answer {
    let mut vm = rig.cloud.vm(NODE);
    *vm.pointer_mut(pointer).unwrap() = value;
    rig.serve(vec![(resource_id(NODE), 200, vm)]);
    rig.ask(server)
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_cannot_claim_anothers_resource_id() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    assert_has(&rig.ask_as(&server, &resource_id(8)).is_refused(403, "foreign-machine"), "vm-8");
    assert_has(&server.logs("foreign-machine"), &format!("azure:{}", vm_id(NODE)));
    ask_with(&rig, &server, "/properties/vmId", json!(vm_id(NODE).to_uppercase())).token();
}

#[test]
#[ignore = "needs tests/run"]
fn what_azure_does_not_show_yet_is_worth_retrying() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    // Each row changes one field of a machine that is accepted at the end, so only that field can cause the refusal.
    for (pointer, value) in [
        ("/properties/instanceView/statuses/1/code", json!("PowerState/deallocated")),
        ("/properties/instanceView", json!({"computerName": "a"})),
        ("/properties/vmId", Value::Null),
        ("/properties/osProfile", Value::Null),
        ("/properties/networkProfile", Value::Null),
        ("/tags", Value::Null),
    ] {
        ask_with(&rig, &server, pointer, value).is_refused(409, "not-in-cluster");
    }
    for missing in [resource_id(NODE), in_group("Network/networkInterfaces/nic-7")] {
        rig.serve(vec![(missing.clone(), 404, json!({}))]);
        assert_has(&rig.ask(&server).is_refused(409, "not-in-cluster"), &missing);
    }
    rig.serve(Vec::new());
    rig.ask(&server).token();
}

#[test]
#[ignore = "needs tests/run"]
fn the_cluster_tag_is_kops_or_cluster_apis() {
    let rig = need!(Rig::new());
    let (server, cluster) = (rig.server(&[]), Lab::CLUSTER_NAME);
    let owner = format!("{CLUSTER_API}_cluster_{cluster}");
    for tags in [json!({"kubernetescluster": cluster}), json!({&owner: "owned", format!("{CLUSTER_API}_role"): "node"})]
    {
        ask_with(&rig, &server, "/tags", tags).token();
    }
    for tags in
        [json!({"KubernetesCluster": "other"}), json!({&owner: "shared"}), json!({format!("{owner}2"): "owned"})]
    {
        ask_with(&rig, &server, "/tags", tags).is_refused(409, "not-in-cluster");
    }
    let server = rig.server(&["--cluster-tag=example.com/Cluster"]);
    ask_with(&rig, &server, "/tags", json!({"example.com_Cluster": cluster})).token();
    ask_with(&rig, &server, "/tags", json!({"KubernetesCluster": cluster})).is_refused(409, "not-in-cluster");
}

#[test]
#[ignore = "needs tests/run"]
fn a_master_is_refused() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let role = format!("{CLUSTER_API}_role");
    for (name, value) in [("k8s.io_role_control-plane", "1"), ("K8s.io_role_Master", ""), (&role, "control-plane")] {
        let tags = json!({"KubernetesCluster": Lab::CLUSTER_NAME, name: value});
        ask_with(&rig, &server, "/tags", tags).is_refused(403, "control-plane-name");
    }
    for (name, code) in [
        ("k8s.io_role_apiserver", "control-plane-name"),
        ("k8s.io_role_scheduler", "control-plane-name"),
        ("k8s.io_role_bastion", "foreign-machine"),
    ] {
        let tags = json!({"KubernetesCluster": Lab::CLUSTER_NAME, name: "1"});
        ask_with(&rig, &server, "/tags", tags).is_refused(403, code);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_computer_name_that_is_no_node_name_is_refused() {
    let rig = need!(Rig::new());
    ask_with(&rig, &rig.server(&[]), "/properties/osProfile/computerName", json!("a_b")).is_refused(403, "bad-name");
}

#[test]
#[ignore = "needs tests/run"]
fn the_peer_must_be_on_one_of_the_machines_interfaces() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let first = in_group("Network/networkInterfaces/nic-7");
    let second = first.replace(GROUP, "networks");
    let mut vm = rig.cloud.vm(NODE);
    vm["properties"]["networkProfile"]["networkInterfaces"] = json!([{"id": first}, {"id": second}]);
    let serve = |addresses: &[&str]| {
        let (first, second) =
            ((first.clone(), 200, interface(&["10.0.0.4"])), (second.clone(), 200, interface(addresses)));
        rig.serve(vec![(resource_id(NODE), 200, vm.clone()), first, second]);
    };
    serve(&["10.0.1.4"]);
    rig.ask(&server).is_refused(403, "address-mismatch");
    serve(&["fd00::4", "127.0.0.1"]);
    rig.ask(&server).token();
}

#[test]
#[ignore = "needs tests/run"]
fn a_flexible_scale_sets_member_is_read_as_an_ordinary_machine() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    rig.ask_as(&server, &in_group("Compute/virtualMachineScaleSets/pool/virtualMachines/vm-7")).token();
    assert_eq!(rig.calls("/subscriptions/")[0].path, resource_id(NODE));
}

#[test]
#[ignore = "needs tests/run"]
fn a_rejoining_machine_is_known_by_its_provider_id_in_any_case() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let provider_id = json!({"providerID": format!("azure://{}", resource_id(NODE).to_lowercase())});
    rig.cluster.add_node(&rig.cloud.node_name(NODE), "Unknown", provider_id.clone());
    rig.joins_as(&server, &rig.cloud.node_name(NODE));

    let taken = unique("taken");
    rig.cluster.add_node(&taken, "Unknown", json!({"providerID": format!("azure://{}", resource_id(8))}));
    ask_with(&rig, &server, "/properties/osProfile/computerName", json!(taken)).is_refused(409, "name-in-use");
}

#[test]
#[ignore = "needs tests/run"]
fn trouble_at_azure_is_ours_and_passes() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let forbidden = json!({"error": {"code": "AuthorizationFailed", "message": "no authorization to perform action"}});
    rig.serve(vec![(resource_id(NODE), 403, forbidden)]);
    assert_has(&rig.ask(&server).is_refused(503, "unavailable"), "no authorization to perform action");

    let calls = AtomicUsize::new(0);
    rig.cloud.intercept(move |request| {
        match request.path.contains("/virtualMachines/").then(|| calls.fetch_add(1, Ordering::SeqCst))? {
            0 => Some(MockReply::new(500, "")),
            1 => Some(MockReply::new(429, "").header("Retry-After", "1")),
            _ => None,
        }
    });
    rig.ask(&server).token();
}

#[test]
#[ignore = "needs tests/run"]
fn a_long_retry_after_holds_back_that_machine_across_its_requests_and_no_other() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let throttled = || MockReply::new(429, "").header("Retry-After", "500");
    rig.cloud.intercept(move |request| (request.path == resource_id(NODE)).then(throttled));
    assert_has(&rig.ask(&server).is_refused(503, "unavailable"), "status 429");
    assert_has(&rig.ask(&server).is_refused(503, "unavailable"), "asked us to wait");
    assert_eq!(rig.calls("/virtualMachines/").len(), 1);
    rig.client(&server, &[]).envs(rig.cloud.client_environment(8)).finish().ends(0, &rig.cloud.node_name(8));
}

#[test]
#[ignore = "needs tests/run"]
fn a_token_is_shared_until_azure_rejects_it() {
    let rig = need!(Rig::new());
    let server = Server::ready(rig.server_command(&[]).env("AZURE_CLIENT_ID", "one-of-several"));
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| rig.ask(&server).token()))));
    let [request] = &rig.calls("/oauth2/token")[..] else { panic!("not one token request") };
    assert_eq!(request.fields()["client_id"], "one-of-several");
    assert_eq!(rig.calls("/certs/").len(), 1);

    rig.cloud.intercept(|request| match request.header("authorization").ends_with(MANAGED_TOKEN) {
        true => Some(MockReply::new(401, "")),
        false => (request.path.ends_with("/token"))
            .then(|| MockReply::json(200, &json!({"access_token": "token-2", "expires_in": "3599"}))),
    });
    rig.ask(&server).is_refused(503, "unavailable");
    rig.joins_as(&server, &rig.cloud.node_name(NODE));
}

#[test]
#[ignore = "needs tests/run"]
fn only_a_machine_outside_a_scale_set_is_named_by_its_vm_name() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--azure-node-name=vm-name"]);
    let (name_in, computer_name) =
        (|answer: Answer| answer.json()["Spec"]["NodeName"].take(), rig.cloud.node_name(NODE));
    assert_eq!(name_in(rig.ask(&server)), "vm-7");
    // A machine that was made from a disk has no computer name.
    assert_eq!(name_in(ask_with(&rig, &server, "/properties/osProfile", Value::Null)), "vm-7");

    let mut flexible = rig.cloud.vm(NODE);
    flexible["properties"]["virtualMachineScaleSet"] = json!({"id": in_group("Compute/virtualMachineScaleSets/pool")});
    let uniform = in_group("Compute/virtualMachineScaleSets/pool/virtualMachines/7");
    rig.serve(vec![(resource_id(NODE), 200, flexible), (uniform.clone(), 200, rig.cloud.vm(NODE))]);
    assert_eq!(name_in(rig.ask(&server)), computer_name);
    assert_eq!(name_in(rig.ask_as(&server, &uniform)), computer_name);
}

#[test]
#[ignore = "needs tests/run"]
fn ssl_cert_file_is_trusted_for_calls_to_azure_and_never_for_documents() {
    let rig = need!(Rig::new());
    let remote = rig.cloud.mock.remote(&rig.lab, std::time::Duration::ZERO);
    let both = rig.lab.write("both.pem", rig.lab.read("ca.pem") + &certificate_pem(&rig.cloud.root));
    let ask = |mut command: std::process::Command, roots: &str| {
        command.envs([("AZURE_RESOURCE_MANAGER_ENDPOINT", remote.url.as_str()), ("SSL_CERT_FILE", roots)]);
        rig.ask(&Server::ready(&mut command))
    };
    ask(rig.server_command(&[]), "").is_refused(503, "unavailable");
    ask(rig.server_command(&[]), &both).token();

    let mut without_azure_roots = rig.lab.server_command(rig.cluster, "azure", &[]);
    without_azure_roots.envs(rig.cloud.server_environment());
    assert_has(&ask(without_azure_roots, &both).is_refused(403, "bad-signature"), "no path to a trusted root");
}
