//! How many tokens one machine can hold, and when they go.

use nix::sys::signal::Signal;

use crate::support::*;

fn live(cluster: &Cluster, tokens: &[String]) -> Vec<bool> {
    tokens.iter().map(|token| cluster.token_secret(token).is_some()).collect()
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_holds_three_tokens_at_most_and_none_once_it_has_registered() {
    let (cluster, lab, name) = (need!(Cluster::shared()), Lab::new(), unique("looping"));
    let replicas = [(); 3].map(|()| lab.server(cluster, "alwaysallow", &[]));
    let ask = |replica| (0..6).map(|_| lab.authorize(replica, &name).token()).collect::<Vec<_>>();
    let tokens = replicas.each_ref().map(ask);
    for tokens in &tokens {
        assert_eq!(live(cluster, tokens), [false, false, false, true, true, true]);
    }
    lab.await_metric(&replicas[0], "node_authorizer_unused_tokens_total 3");

    cluster.redeem(&tokens[0][5], &name);
    for tokens in &tokens {
        until("the older tokens are gone", || !live(cluster, &tokens[..5]).contains(&true));
    }
    cluster.add_node(&name, "True", json!({}));
    until("all tokens are gone", || !live(cluster, &tokens.concat()).contains(&true));
    lab.await_metric(&replicas[0], "node_authorizer_unused_tokens_total 3");
}

#[test]
#[ignore = "needs tests/run"]
fn a_spent_token_outlives_its_certificate_for_a_while_even_if_its_issuer_dies() {
    let (cluster, lab, name) = (need!(Cluster::shared()), Lab::new(), unique("slow"));
    let [issuer, survivor] = [(); 2].map(|()| lab.server(cluster, "alwaysallow", &[]));
    let [own, orphan] = ["own", "orphan"].map(|suffix| format!("{name}-{suffix}"));
    let tokens = [lab.authorize(&survivor, &own).token(), lab.authorize(&issuer, &orphan).token()];
    drop(issuer);
    cluster.redeem(&tokens[1], &orphan);
    cluster.redeem(&tokens[0], &own);
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(live(cluster, &tokens), [true; 2]);
    until("both are deleted", || live(cluster, &tokens) == [false; 2]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_stop_leaves_only_what_a_kubelet_is_about_to_use_and_a_start_deletes_nothing() {
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    let mut server = lab.server(&cluster, "alwaysallow", &[]);
    for name in (0..10).map(|number| format!("joined-{number}")) {
        cluster.redeem(&lab.authorize(&server, &name).token(), &name);
    }
    let waiting = [(); 3].map(|()| lab.authorize(&server, "waiting").token());
    server.signal(Signal::SIGTERM);
    server.wait().succeeds();
    assert_eq!((cluster.token_count(), live(&cluster, &waiting)), (1, vec![false, false, true]));

    let proxy = ApiProxy::to(&cluster);
    let mut restarted = lab.server(
        &cluster,
        "alwaysallow",
        &["--verbose", "--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)],
    );
    restarted.logs("listed /apis/certificates");
    cluster.redeem(&waiting[2], "waiting");
    // A stop sends every delete that was planned.
    restarted.signal(Signal::SIGTERM);
    restarted.wait().succeeds();
    let deletes = proxy.calls().into_iter().filter(|call| call.method == "DELETE");
    assert!(
        deletes.clone().count() <= 2 && deletes.clone().all(|call| call.status == 200),
        "only the trial and the spent token"
    );
}

#[test]
#[ignore = "needs tests/run"]
fn an_api_server_that_takes_no_tokens_is_named_to_the_node() {
    let (cluster, lab) = (need!(Cluster::bare_with("--enable-bootstrap-token-auth=false")), Lab::new());
    binary(&["grant", "--kubeconfig", &cluster.file("admin.kubeconfig")]).finish();
    cluster.write_server_kubeconfig();
    let server = Server::listening(&mut lab.server_command(&cluster, "alwaysallow", &[]));
    assert_has(&server.logs("--enable-bootstrap-token-auth"), "not ready");
    lab.get(&server, "/ready").is_refused(503, "unavailable");
    let dry_run = lab.client(&cluster, &server.url, "alwaysallow", &["--dry-run"]).finish();
    dry_run.ends(1, "--enable-bootstrap-token-auth");

    cluster.control("stop-api");
    let flags = std::fs::read_to_string(cluster.file("kube-apiserver.flags")).unwrap();
    std::fs::write(cluster.file("kube-apiserver.flags"), flags.replace("token-auth=false", "token-auth=true")).unwrap();
    cluster.control("start-api");
    lab.await_readiness(&server, 200);
    cluster.redeem(&lab.authorize(&server, "at-last").token(), "at-last");
}
