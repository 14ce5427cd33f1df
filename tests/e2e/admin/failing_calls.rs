//! The commands, when calls to the API server fail or their answers are lost.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use node_authorizer::base::time::Deadline;
use node_authorizer::kube::{Api, OutcomeUnknown, Rejected};

use super::setup::*;
use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn every_command_comes_through_when_a_tenth_of_its_calls_fail() {
    let (cluster, lab) = (need!(Cluster::bare()), Lab::new());
    as_if_made_by_kubeadm(&cluster);
    let proxy = ApiProxy::to(&cluster);
    let kubeconfig = proxy.admin_kubeconfig(&cluster, &lab);
    let run = |command: &mut std::process::Command| command.env("KUBECONFIG", &kubeconfig).finish().succeeds();
    proxy.disturb_share(0.1);

    run(&mut binary(&["grant"]));
    run(install(&cluster, &lab, &FIRST_RUN).arg("--authorizer=alwaysallow"));
    assert!(cluster.get(DAEMON_SET).is_some());
    run(&mut binary(&["ban", "--force", "stolen"]));
    assert_has(&run(&mut binary(&["machines"])).stdout, "stolen");
    run(&mut binary(&["unban", "stolen"]));
    run(&mut binary(&["uninstall"]));
    assert!(cluster.get(DAEMON_SET).is_none());
    assert_eq!(cluster.token_count(), 0);
    assert!(proxy.calls().iter().any(|call| matches!(call.status, 0 | 500..)));
}

#[test]
#[ignore = "needs tests/run"]
fn an_outage_is_not_blamed_on_an_object() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let proxy = ApiProxy::to(cluster);
    let kubeconfig = proxy.admin_kubeconfig(cluster, &lab);
    proxy.fail_when(|call| call.method == "PATCH");
    let said = binary(&["grant", "--kubeconfig", &kubeconfig]).finish().ends(1, "the API server is failing").stderr;
    assert!(!said.contains("refuses"), "{said}");
}

#[test]
#[ignore = "needs tests/run"]
fn a_write_is_stored_refused_or_of_unknown_outcome() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let proxy = ApiProxy::to(cluster);
    let api = Api::connect(Some(proxy.admin_kubeconfig(cluster, &lab).as_ref())).unwrap();
    let name = unique("swapped");
    let path = format!("/api/v1/namespaces/default/configmaps/{name}");
    let swap = |version: &Value, data: Value| {
        let wanted = json!({"metadata": {"name": name, "resourceVersion": version}, "data": data});
        api.compare_and_swap(&path, &wanted, Deadline::after(PATIENCE))
    };
    let version = || cluster.get(&path).unwrap()["metadata"]["resourceVersion"].take();

    // The second attempt conflicts with the first, whose answer was lost.
    let mut last_version = Value::Null;
    for fault in [ApiFault::LostAnswer, ApiFault::CutAnswer, ApiFault::StatusAfterActing(504)] {
        let is_first = AtomicBool::new(true);
        proxy.inject(move |call| (call.is_write() && is_first.swap(false, SeqCst)).then_some(fault));
        let stored = swap(&last_version, json!({"key": format!("{fault:?}")})).unwrap().unwrap();
        last_version = version();
        assert_eq!(stored["metadata"]["resourceVersion"], last_version);
    }

    proxy.inject(|call| call.is_write().then_some(ApiFault::LostAnswer));
    assert!(swap(&version(), json!({"key": "found by reading"})).unwrap().is_some());

    proxy.inject(|_| Some(ApiFault::LostAnswer));
    let error = swap(&version(), json!({"key": "unconfirmed"})).unwrap_err();
    assert!(error.is::<OutcomeUnknown>() && !error.is::<Rejected>(), "{error:#}");
    assert_eq!(cluster.get(&path).unwrap()["data"]["key"], "unconfirmed");

    proxy.heal();
    assert_eq!(swap(&last_version, json!({"key": "too late"})).unwrap(), None);
    let error = swap(&version(), json!({"not a key": ""})).unwrap_err();
    assert!(error.is::<Rejected>() && !error.is::<OutcomeUnknown>(), "{error:#}");
}
