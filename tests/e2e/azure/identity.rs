//! The server's credentials from an AzureClusterIdentity.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use node_authorizer::base::text::to_base64;
use node_authorizer::base::time::unix_seconds;
use node_authorizer::pki::{Credential, PrivateKey, pem, sha256_hex};

use super::cloud::*;
use super::recorded;
use super::rig::*;
use crate::support::*;

const PASSWORD: &str = "Qx8~p+a&s=s w0rd";
const TOKEN_PATH: &str = "/entra/the-tenant/oauth2/v2.0/token";
const SCOPE: &str = "https://management.core.windows.net//.default";

/// As `kubectl get azureclusteridentity/a secret/b namespace/c -o yaml` prints them.
fn objects(kind: &str, more_spec: &str, secret: impl AsRef<[u8]>) -> String {
    let secret = to_base64(secret);
    format!(
        "apiVersion: v1
items:
- apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
  kind: AzureClusterIdentity
  metadata:
    name: identity
    namespace: capz
  spec:
    allowedNamespaces: {{}}
    clientID: the-client
    clientSecret:
      name: password
      namespace: capz
    resourceID: deprecated
    tenantID: the-tenant
    type: {kind}
    {more_spec}
  status:
    conditions: []
- apiVersion: v1
  data:
    clientSecret: {secret}
  kind: Secret
  metadata:
    name: password
    namespace: capz
  type: Opaque
- apiVersion: v1
  kind: Namespace
  metadata:
    labels:
      env: prod
    name: team
kind: List
metadata:
  resourceVersion: \"\"
"
    )
}

fn with_password() -> String {
    objects("ServicePrincipal", "", PASSWORD)
}

fn command(rig: &Rig, objects: &str) -> Command {
    let path = rig.lab.write("identity.yaml", objects);
    rig.server_command(&["--verbose", "--azure-identity", &path, "--cluster-namespace=team"])
}

fn issue_tokens(rig: &Rig, mut replies: Replies) {
    let token = json!({"token_type": "Bearer", "expires_in": 3599, "access_token": "token-from-entra"});
    replies
        .extend([TOKEN_PATH, "/regional/own-tenant/oauth2/v2.0/token"].map(|path| (path.into(), 200, token.clone())));
    rig.serve(replies);
}

/// A whole join, with Resource Manager's recorded replies where they are at hand. Returns the token request.
fn join(rig: &Rig, command: &mut Command) -> (Server, BTreeMap<String, String>) {
    let (name, mut replies) = (rig.cloud.node_name(NODE), Vec::new());
    if let Ok(azure) = samples("azure") {
        replies = recorded::replies(rig, &azure, "vm-get.json").1;
        replies[0].0 = resource_id(NODE);
        replies[0].2["properties"]["osProfile"]["computerName"] = json!(name);
    }
    issue_tokens(rig, replies);
    let server = Server::ready(command);
    rig.joins_as(&server, &name);
    let [request] = &rig.calls("/token")[..] else { panic!("not one token request") };
    let token = if request.method == "POST" { "token-from-entra" } else { MANAGED_TOKEN };
    assert!(request.method == "GET" || request.header("content-type") == "application/x-www-form-urlencoded");
    assert_eq!(rig.calls("/virtualMachines/")[0].header("authorization"), format!("Bearer {token}"));
    assert!(!server.log().contains(token) && !server.log().contains(PASSWORD));
    (server, request.fields())
}

/// What the server sends to sign in, when it next has to.
fn next_sign_in(rig: &Rig, server: &Server) -> BTreeMap<String, String> {
    rig.ask(server).token();
    rig.calls("/token").pop().unwrap().fields()
}

fn certificate(name: &str) -> (Credential, String) {
    let credential = issue(name, None, rsa_key(), &["basicConstraints=CA:FALSE"]);
    let bundle = credential.key.to_pem().unwrap().to_string() + &certificate_pem(&credential);
    (credential, bundle)
}

fn assertion_in<'a>(fields: &'a BTreeMap<String, String>, client_id: &str) -> &'a str {
    let expected = json!({
        "grant_type": "client_credentials", "client_id": client_id, "scope": SCOPE,
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "client_assertion": fields["client_assertion"],
    });
    assert_eq!(json!(fields), expected);
    &fields["client_assertion"]
}

/// Checks it as Entra would, with openssl as the judge of the signature. Returns its header.
fn check_assertion(rig: &Rig, assertion: &str, signer: &Credential, client_id: &str, path: &str) -> Value {
    let parts: Vec<_> = assertion.split('.').map(|part| URL_SAFE_NO_PAD.decode(part).unwrap()).collect();
    let [header, claims] = [0, 1].map(|part| serde_json::from_slice::<Value>(&parts[part]).unwrap());
    let key = rig.lab.write("public.pem", pem::encode("PUBLIC KEY", &signer.leaf.public_key()).unwrap());
    tool("openssl", &["dgst", "-sha256", "-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:32"])
        .args(["-verify", &key, "-signature", &rig.lab.write("signature", &parts[2])])
        .arg(rig.lab.write("signed", assertion.rsplit_once('.').unwrap().0))
        .finish()
        .succeeds();

    let thumbprint = hex::encode(URL_SAFE_NO_PAD.decode(header["x5t#S256"].as_str().unwrap()).unwrap());
    assert_eq!((header["alg"].as_str(), thumbprint), (Some("PS256"), sha256_hex(signer.leaf.der())));
    assert_eq!(claims["aud"], format!("{}{path}", rig.cloud.mock.url));
    assert!(claims["iss"] == client_id && claims["sub"] == client_id && claims["jti"].is_string(), "{claims}");
    let [start, end] = ["nbf", "exp"].map(|name| claims[name].as_u64().unwrap());
    assert!((start..end).contains(&unix_seconds(SystemTime::now())) && end - start == 600);
    header
}

fn credentials_file(rig: &Rig, bundle: impl AsRef<[u8]>, not_before: &str) -> Value {
    json!({
        "client_id": "own-client", "tenant_id": "own-tenant", "client_secret": to_base64(bundle),
        "authentication_endpoint": format!("{}/regional/", rig.cloud.mock.url), "not_before": not_before,
    })
}

fn with_credentials(rig: &Rig, content: &Value, cloud: &str) -> String {
    let path = rig.lab.write("credentials.json", content.to_string());
    let spec =
        format!("userAssignedIdentityCredentialsPath: {path}\n    userAssignedIdentityCredentialsCloudType: {cloud}");
    objects("UserAssignedIdentityCredential", &spec, "")
}

#[test]
#[ignore = "needs tests/run"]
fn a_service_principal_signs_in_with_its_secret_which_may_rotate() {
    for kind in ["ServicePrincipal", "ManualServicePrincipal"] {
        let rig = need!(Rig::new());
        let (server, fields) = join(&rig, &mut command(&rig, &objects(kind, "", format!("{PASSWORD}\n"))));
        let expected = json!({"grant_type": "client_credentials", "client_id": "the-client", "scope": SCOPE, "client_secret": PASSWORD});
        assert_eq!(json!(fields), expected);
        rig.ask(&server).token();
        assert_eq!(rig.calls("/token").len(), 1);

        rig.lab.write("identity.yaml", objects(kind, "", "rotated"));
        assert_eq!(next_sign_in(&rig, &server)["client_secret"], "rotated");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_certificate_comes_from_cert_path_before_the_secret_and_may_rotate() {
    let rig = need!(Rig::new());
    let [in_secret, on_disk, rotated] = ["in secret", "on disk", "rotated"].map(certificate);
    let from_secret = objects("ServicePrincipalCertificate", "", &in_secret.1);
    let (server, fields) = join(&rig, &mut command(&rig, &from_secret));
    let check =
        |fields, signer| check_assertion(&rig, assertion_in(&fields, "the-client"), signer, "the-client", TOKEN_PATH);
    assert!(check(fields, &in_secret.0)["x5c"].is_null());

    let spec = format!("certPath: {}", rig.lab.write("identity.pem", &on_disk.1));
    rig.lab.write("identity.yaml", objects("ServicePrincipalCertificate", &spec, &in_secret.1));
    check(next_sign_in(&rig, &server), &on_disk.0);
    rig.lab.write("identity.pem", &rotated.1);
    check(next_sign_in(&rig, &server), &rotated.0);
    rig.lab.write("identity.yaml", from_secret.replace("    clientSecret: ", "    certificate: "));
    check(next_sign_in(&rig, &server), &in_secret.0);
}

#[test]
#[ignore = "needs tests/run"]
fn a_workload_identity_sends_the_projected_token_as_it_is_now() {
    let rig = need!(Rig::new());
    let mut command = command(&rig, &objects("WorkloadIdentity", "", ""));
    command.env("AZURE_FEDERATED_TOKEN_FILE", rig.lab.write("projected", "first.projected.token\n"));
    let (server, fields) = join(&rig, &mut command);
    assert_eq!(assertion_in(&fields, "the-client"), "first.projected.token");

    rig.lab.write("projected", "second.projected.token");
    rig.serve(vec![(resource_id(NODE), 401, json!({}))]);
    until("it signs in again", || rig.ask(&server).status == 503 && rig.calls("/token").len() > 1);
    assert_eq!(rig.calls("/token")[1].fields()["client_assertion"], "second.projected.token");
}

#[test]
#[ignore = "needs tests/run"]
fn a_user_assigned_identity_is_asked_for_by_its_client_id() {
    let rig = need!(Rig::new());
    let (_, fields) = join(&rig, &mut command(&rig, &objects("UserAssignedMSI", "", "")));
    let resource = "https://management.core.windows.net/";
    assert_eq!(json!(fields), json!({"api-version": "2018-02-01", "resource": resource, "client_id": "the-client"}));
}

#[test]
#[ignore = "needs tests/run"]
fn a_credentials_file_overrides_the_ids_and_is_replaced_only_by_a_later_one() {
    let rig = need!(Rig::new());
    let [first, second] = ["first", "second"].map(certificate);
    let content = credentials_file(&rig, &first.1, "2026-01-02T00:00:00Z");
    let (server, fields) = join(&rig, &mut command(&rig, &with_credentials(&rig, &content, "Public")));
    let check = |fields, signer: &Credential| {
        let (assertion, path) = (assertion_in(&fields, "own-client"), "/regional/own-tenant/oauth2/v2.0/token");
        assert_eq!(
            check_assertion(&rig, assertion, signer, "own-client", path)["x5c"],
            json!([to_base64(signer.leaf.der())])
        );
    };
    check(fields, &first.0);
    for (not_before, signer) in [("2026-01-01T00:00:00Z", &first.0), ("2026-01-02T00:00:00.5+00:00", &second.0)] {
        rig.lab.write("credentials.json", credentials_file(&rig, &second.1, not_before).to_string());
        check(next_sign_in(&rig, &server), signer);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_credentials_cloud_type_chooses_the_cloud_and_must_agree_with_the_flag() {
    let rig = need!(Rig::new());
    let objects = with_credentials(&rig, &credentials_file(&rig, certificate("a").1, "2026-01-02T00:00:00Z"), "china");
    command(&rig, &objects).arg("--azure-cloud=public").finish().ends(2, "for the china cloud, not the public cloud");

    issue_tokens(&rig, Vec::new());
    let server = Server::ready(&mut command(&rig, &objects));
    let signer = issue("signer", Some(&rig.cloud.root), rsa_key(), &["subjectAltName=DNS:metadata.azure.cn"]);
    rig.ask_signed_by(&server, &signer).token();
    assert_eq!(rig.calls("/token")[0].fields()["scope"], "https://management.core.chinacloudapi.cn//.default");
}

#[test]
#[ignore = "needs tests/run"]
fn a_namespace_that_may_not_use_the_identity_stops_the_server_or_its_joins() {
    let rig = need!(Rig::new());
    let allowing = |rule: &str| with_password().replace("allowedNamespaces: {}", &format!("allowedNamespaces: {rule}"));
    for (rule, reason) in [
        ("null", "is absent"),
        ("{list: []}", "not in spec.allowedNamespaces.list"),
        ("{selector: {}}", "empty selector selects nothing"),
        ("{selector: {matchLabels: {env: dev}}}", "condition on the label env"),
        ("{selector: {matchExpressions: [{key: env, operator: Is}]}}", "\"Is\" is not one of"),
        ("{lists: [other]}", "only the fields list and selector"),
    ] {
        let ended = command(&rig, &allowing(rule)).finish().ends(2, reason);
        assert_has(&ended.stderr, "the namespace \"team\" may not use this identity");
    }
    let selected = allowing("{list: [other], selector: {matchLabels: {env: prod}}}");
    command(&rig, &selected.replace("name: team", "name: another")).finish().ends(2, "needs its Namespace");

    let (server, _) = join(&rig, &mut command(&rig, &selected));
    rig.lab.write("identity.yaml", selected.replace("      env: prod", "      env: dev"));
    assert_has(&rig.ask(&server).is_refused(503, "unavailable"), "may not use this identity");
    rig.lab.write("identity.yaml", allowing("{list: [team]}"));
    rig.ask(&server).token();
}

#[test]
#[ignore = "needs tests/run"]
fn objects_written_by_hand_as_several_documents_work_too() {
    let rig = need!(Rig::new());
    let text = "\u{feff}# the server's identity\n---\nkind: Secret\nmetadata: {name: password, namespace: elsewhere}\n\
                stringData: {clientSecret: wrong}\n---\nkind: Secret\nmetadata: {name: password, namespace: capz}\n\
                stringData: {clientSecret: by-hand}\n---\nkind: AzureClusterIdentity\nspec:\n  type: ServicePrincipal\n  \
                tenantID: the-tenant\n  clientID: the-client\n  clientSecret: {name: password, namespace: capz}\n  \
                allowedNamespaces:\n    list:\n    - team\n---\n";
    assert_eq!(join(&rig, &mut command(&rig, &text.replace('\n', "\r\n"))).1["client_secret"], "by-hand");
}

#[test]
#[ignore = "needs tests/run"]
fn a_faulty_identity_is_named_without_its_secret() {
    let rig = need!(Rig::new());
    let good = with_password();
    let (credential, bundle) = certificate("a");
    let elliptic = issue("a", None, PrivateKey::generate().unwrap(), &[CA]);
    let with_certificate = |bundle: &str| objects("ServicePrincipalCertificate", "", bundle);
    let stops = |objects: &str, complaint: &str| {
        let log = command(&rig, objects).finish().ends(2, complaint).stderr;
        for secret in [PASSWORD, &to_base64(PASSWORD), bundle.lines().nth(2).unwrap()] {
            assert!(!log.contains(secret), "{log}");
        }
    };
    let reference = "clientSecret:\n      name: password\n      namespace: capz";
    for (objects, complaint) in [
        (objects("Password", "", PASSWORD), "spec.type \"Password\" is not one of"),
        (good.replace("    tenantID: the-tenant\n", ""), "spec.tenantID is missing"),
        (good.replace("the-tenant", "a/b"), "spec.tenantID"),
        (good.replace("the-client", "\"\""), "spec.clientID is missing"),
        (good.replace(reference, "clientSecret: {name: password}"), "spec.clientSecret.namespace is missing"),
        (good.replace(reference, &format!("clientSecret: {PASSWORD}")), "must be a Secret's name and namespace"),
        (good.replace("kind: Secret", "kind: ConfigMap"), "does not hold the Secret capz/password"),
        (good.replace("    clientSecret: ", "    password: "), "has no clientSecret"),
        (good.replace(&to_base64(PASSWORD), PASSWORD), "not valid base64"),
        (good.replace(&to_base64(PASSWORD), &format!("[{PASSWORD}")), "line"),
        (good.replace("kind: AzureClusterIdentity", "kind: AzureCluster"), "holds no AzureClusterIdentity"),
        (format!("{good}---\n{good}"), "more than one AzureClusterIdentity"),
        (with_certificate(&certificate_pem(&credential)), "holds no PEM private key"),
        (with_certificate(&(certificate_pem(&elliptic) + &elliptic.key.to_pem().unwrap())), "not RSA"),
        (with_certificate(&(certificate_pem(&elliptic) + &credential.key.to_pem().unwrap())), "does not match"),
        (objects("ServicePrincipalCertificate", "certPath: /nonexistent", &bundle), "spec.certPath"),
        (objects("UserAssignedIdentityCredential", "", ""), "spec.userAssignedIdentityCredentialsPath is missing"),
    ] {
        stops(&objects, complaint);
    }

    let credentials = credentials_file(&rig, &bundle, "2026-01-02T00:00:00Z");
    stops(&with_credentials(&rig, &credentials, "germany"), "CloudType: the cloud \"germany\" is not one of");
    for field in credentials.as_object().unwrap().keys() {
        let mut partial = credentials.clone();
        partial.as_object_mut().unwrap().remove(field);
        stops(&with_credentials(&rig, &partial, "public"), &format!("{field} is missing"));
    }
    let mut workload = command(&rig, &objects("WorkloadIdentity", "", ""));
    workload.env("AZURE_FEDERATED_TOKEN_FILE", "/nonexistent").finish().ends(2, "AZURE_FEDERATED_TOKEN_FILE");
    rig.server_command(&["--azure-identity=/nonexistent"]).finish().ends(2, "needs --cluster-namespace");
    rig.server_command(&["--cluster-namespace=team"]).finish().ends(2, "no effect without --azure-identity");
}

#[test]
#[ignore = "needs tests/run"]
fn pkcs12_is_refused_with_a_command_that_converts_it() {
    let rig = need!(Rig::new());
    let (credential, bundle) = certificate("a");
    let (source, archive) = (rig.lab.write("source.pem", bundle), rig.lab.file("identity.pfx"));
    tool("openssl", &["pkcs12", "-export", "-passout", "pass:", "-in", &source, "-out", &archive]).finish().succeeds();
    let at = |path: &str| objects("ServicePrincipalCertificate", &format!("certPath: {path}"), "");
    let log = command(&rig, &at(&archive)).finish().ends(2, "PKCS#12").stderr;

    let words: Vec<_> = log.split('`').nth(1).unwrap().split(' ').collect();
    tool(words[0], &words[1..]).current_dir(rig.lab.file("")).finish().succeeds();
    let (_, fields) = join(&rig, &mut command(&rig, &at(&rig.lab.file("identity.pem"))));
    check_assertion(&rig, assertion_in(&fields, "the-client"), &credential, "the-client", TOKEN_PATH);
}

#[test]
#[ignore = "needs tests/run"]
fn a_rejected_sign_in_is_named_and_never_shows_the_secret() {
    let rig = need!(Rig::new());
    rig.cloud.intercept(|request| {
        let echo = format!("AADSTS7000215: Invalid secret {PASSWORD} in {}", String::from_utf8_lossy(&request.body));
        (request.path == TOKEN_PATH).then(|| MockReply::json(401, &json!({"error_description": echo})))
    });
    let server = Server::listening(&mut command(&rig, &with_password()));
    rig.lab.await_unreadiness(&server, "the azure source");
    let reason = rig.ask(&server).is_refused(503, "unavailable");
    assert_has(&reason, "AADSTS7000215");
    assert!(!reason.contains("w0rd") && !server.logs("AADSTS").contains("w0rd"), "{reason}");
}
