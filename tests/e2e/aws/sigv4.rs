//! The signer against AWS's own test vectors.

use std::fs;

use node_authorizer::base::secret::Secret;
use node_authorizer::identity::aws::sigv4::{Request, timestamp};

use crate::support::*;

/// The `Authorization` header that a request has, and the one that we would give it.
fn authorizations(request: &str, context: &Value) -> (String, String) {
    let (head, body) = request.split_once("\n\n").unwrap();
    let (start, headers) = head.split_once('\n').unwrap();
    let (method, path) = start.trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
    let (given, headers): (Vec<_>, Vec<_>) =
        headers.lines().filter_map(|line| line.split_once(':')).partition(|(name, _)| *name == "Authorization");

    let text = |pointer| context.pointer(pointer).unwrap().as_str().unwrap();
    assert_has(head, &timestamp(humantime::parse_rfc3339(text("/timestamp")).unwrap()));
    let (service, region, body) = (text("/service"), text("/region"), body.as_bytes());
    let request = Request { service, region, method, path, headers, body };
    let signature = request.signature(&Secret::new(text("/credentials/secret_access_key")));
    (given[0].1.to_owned(), request.authorization(text("/credentials/access_key_id"), &signature))
}

#[test]
#[ignore = "needs tests/run"]
fn every_vector_without_a_query_matches_until_it_is_altered() {
    let cases = fs::read_dir(need!(samples("sigv4"))).unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = cases.filter(|path| path.is_dir()).collect();
    assert!(!cases.is_empty());
    for case in cases {
        let request = fs::read_to_string(case.join("header-signed-request.txt")).unwrap();
        // Our requests never have a query.
        if request.lines().next().unwrap().contains('?') {
            continue;
        }
        let context = serde_json::from_slice(&fs::read(case.join("context.json")).unwrap()).unwrap();
        let (given, ours) = authorizations(&request, &context);
        assert_eq!(ours, given, "{}", case.display());
        for altered in [format!("{request}x"), format!("X{request}"), request.replace("Host:", "Host:x")] {
            assert_ne!(authorizations(&altered, &context).1, given, "{}", case.display());
        }
    }
}
