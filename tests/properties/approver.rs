//! No CSR for another name is ever approved.

use fastrand::Rng;
use node_authorizer::base::text::to_base64;
use node_authorizer::kube::objects::CsrSpec;
use node_authorizer::pki::pem;
use node_authorizer::protocol::binding::{Binding, Holder};
use node_authorizer::server::csr::client_rules::check_request;

use crate::support::csr::{COMMON_NAME, ORGANIZATION};
use crate::support::*;
use crate::{mutate, rng};

/// From so few parts that names often coincide, or nearly do.
fn name(rng: &mut Rng) -> String {
    let labels: Vec<_> = (0..rng.usize(1..3)).map(|_| ["a", "b", "a-b", "node"][rng.usize(..4)]).collect();
    labels.join(".")
}

/// As the API server would record it for a token that is bound to `name`.
fn submitted(name: &str, shape: &CsrShape) -> CsrSpec {
    let mut spec = shape.spec();
    let binding =
        Binding { name: name.parse().unwrap(), holder: Holder::of(&"aws:i-1".parse().unwrap()), cri_socket: None };
    let groups = format!("system:bootstrappers,{},system:authenticated", binding.to_groups().unwrap());
    spec["groups"] = groups.split(',').collect();
    spec["username"] = "system:bootstrap:abcdef".into();
    serde_json::from_value(spec).unwrap()
}

#[test]
fn a_request_is_approved_exactly_when_it_is_a_kubelets_for_the_bound_name() {
    let (mut rng, mut approved) = (rng(), 0);
    for _ in 0..4000 {
        let bound = name(&mut rng);
        let (right, mut shape) = (CsrShape::kubelet(&bound), CsrShape::kubelet(&bound));
        for _ in 0..rng.usize(..3) {
            let last = shape.subject.len() - 1;
            match rng.u8(..9) {
                0 => shape.subject[last].1 = format!("system:node:{}", name(&mut rng)),
                1 => {
                    shape.subject[last].1 =
                        String::from_utf8_lossy(&mutate(&mut rng, right.subject[1].1.as_bytes())).into()
                }
                2 => shape.subject[last].1 = format!("system:node:{}", bound.replace('.', [":", "-"][rng.usize(..2)])),
                3 => shape
                    .subject
                    .push(([COMMON_NAME, ORGANIZATION, 11][rng.usize(..3)], right.subject[rng.usize(..2)].1.clone())),
                4 => shape.subject.reverse(),
                5 => shape.alternative_names.push(bound.clone()),
                6 => shape.usages.push(["server auth", "cert sign", "any"][rng.usize(..3)]),
                7 => shape.signer = "kubernetes.io/kube-apiserver-client",
                _ => shape.signed_by_another_key = true,
            }
        }
        let mut sorted = shape.clone();
        sorted.subject.sort_by(|one, other| other.cmp(one));
        let verdict = check_request(&submitted(&bound, &shape)).ok();
        assert_eq!(
            verdict.as_ref().map(|binding| binding.name.as_str()),
            (sorted == right).then_some(&*bound),
            "{shape:?}"
        );
        approved += usize::from(verdict.is_some());
    }
    assert!((1000..3000).contains(&approved));
}

#[test]
fn no_edit_of_a_request_and_no_second_request_beside_it_is_approved() {
    let mut rng = rng();
    let (own, other) = (CsrShape::kubelet("a").to_der(), CsrShape::kubelet("b").to_der());
    let encode = |der: &[u8]| pem::encode("CERTIFICATE REQUEST", der).unwrap();
    let is_approved = |text: String| {
        check_request(&CsrSpec { request: to_base64(text), ..submitted("a", &CsrShape::kubelet("a")) }).is_ok()
    };
    for round in 0..4000 {
        let edited = mutate(&mut rng, [&own, &other][round % 2]);
        assert_eq!(is_approved(encode(&edited)), edited == own, "{}", hex::encode(&edited));
    }
    assert!(!is_approved(encode(&own) + &encode(&other)) && !is_approved(encode(&other) + &encode(&own)));
}

#[test]
fn a_token_with_no_name_or_with_two_buys_nothing() {
    let bound = || submitted("a", &CsrShape::kubelet("a"));
    assert!(check_request(&bound()).is_ok());
    for left_out in [1, 2] {
        let mut csr = bound();
        csr.groups.remove(left_out);
        assert!(check_request(&csr).is_err());
    }
    let mut csr = bound();
    csr.groups.push("system:bootstrappers:node-authorizer:node:b".into());
    assert!(check_request(&csr).is_err());
    assert!(check_request(&CsrSpec { username: "someone".into(), ..bound() }).is_err());
}
