//! How many tokens one machine can hold, and when they go.

use nix::sys::signal::Signal;

use super::alone::Alone;
use crate::support::*;

fn live(cluster: &Cluster, tokens: &[String]) -> Vec<bool> {
    tokens.iter().map(|token| cluster.token_secret(token).is_some()).collect()
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_holds_three_tokens_at_most_and_none_a_while_after_its_certificate_even_if_their_issuer_dies() {
    let (cluster, lab, [name, orphan]) = (need!(Cluster::shared()), Lab::new(), ["looping", "orphan"].map(unique));
    let replicas = [(); 3].map(|()| lab.server(cluster, "alwaysallow", &[]));
    let ask = |replica| (0..6).map(|_| lab.authorize(replica, &name).token()).collect::<Vec<_>>();
    let tokens = replicas.each_ref().map(ask);
    for tokens in &tokens {
        assert_eq!(live(cluster, tokens), [false, false, false, true, true, true]);
    }
    lab.await_metric(&replicas[0], "node_authorizer_unused_tokens_total 3");
    until("the list of refused machines tells of the unused tokens", || {
        let entry = super::refused_list::entry(cluster, &format!("alwaysallow:{name}"));
        entry.is_some_and(|entry| entry.status.code() == "token-unused")
    });

    let spent = [tokens[0][5].clone(), lab.authorize(&lab.server(cluster, "alwaysallow", &[]), &orphan).token()];
    cluster.redeem(&spent[1], &orphan);
    cluster.redeem(&spent[0], &name);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(live(cluster, &spent), [true; 2]);
    until("all tokens are gone", || !live(cluster, &[&tokens.concat()[..], &spent].concat()).contains(&true));
    lab.await_metric(&replicas[0], "node_authorizer_unused_tokens_total 3");
}

#[test]
#[ignore = "needs tests/run"]
fn a_new_name_costs_one_call_and_a_known_one_reads_its_node() {
    let (cluster, lab) = (need!(Alone::cluster()), Lab::new());
    cluster.add_node("known", "Unknown", json!({}));
    let proxy = ApiProxy::to(&cluster);
    let server = lab.server(&cluster, "x509", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)]);
    until("the Nodes are watched", || {
        proxy.calls().iter().any(|it| it.path == "/api/v1/nodes" && it.query.contains("watch"))
    });
    for (name, expected) in [("new", &["POST"][..]), ("known", &["GET", "POST"])] {
        proxy.take_calls();
        lab.authorize_machine(&server, name).token();
        let is_of_the_join =
            |call: &ApiCall| call.path.ends_with(name) || (call.is_write() && call.path.ends_with("/secrets"));
        assert_eq!(
            proxy.calls().into_iter().filter(is_of_the_join).map(|call| call.method).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_stop_leaves_only_what_a_kubelet_is_about_to_use_and_a_start_deletes_nothing() {
    let (cluster, lab) = (need!(Alone::cluster()), Lab::new());
    let mut server = lab.server(&cluster, "alwaysallow", &[]);
    for name in (0..10).map(|number| format!("joined-{number}")) {
        cluster.redeem(&lab.authorize(&server, &name).token(), &name);
    }
    let waiting = [(); 3].map(|()| lab.authorize(&server, "waiting").token());
    server.signal(Signal::SIGTERM);
    server.wait().succeeds();
    assert_eq!((cluster.token_count(), live(&cluster, &waiting)), (1, vec![false, false, true]));

    let proxy = ApiProxy::to(&cluster);
    let restarted = lab.server(
        &cluster,
        "alwaysallow",
        &["--verbose", "--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)],
    );
    restarted.logs("listed /apis/certificates");
    cluster.redeem(&waiting[2], "waiting");
    let deletes = || proxy.calls().into_iter().filter(|call| call.method == "DELETE").collect::<Vec<_>>();
    until("the spent token is deleted", || deletes().iter().any(|call| call.path.ends_with(&waiting[2][..6])));
    let statuses: Vec<_> = deletes().iter().map(|call| call.status).collect();
    assert_eq!((statuses, cluster.token_count()), (vec![200; 2], 0), "only the trial and the spent token");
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
