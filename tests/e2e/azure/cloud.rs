//! Azure on loopback, with any number of healthy machines: metadata, issuers, and Resource Manager.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, RwLock};
use std::time::{Duration, SystemTime};

use der::asn1::{Any, ObjectIdentifier};
use der::{Decode, Encode, Tag};
use node_authorizer::base::text::to_base64;
use node_authorizer::base::time::rfc3339;
use node_authorizer::identity::cloud::PROBE_NAME;
use node_authorizer::pki::{Certificate, Credential, PrivateKey, pem};
use rustls::SignatureScheme;
use tempfile::TempDir;

use crate::support::*;

pub const SUBSCRIPTION: &str = "8f0c2a6e-5b1d-4c3a-9e7f-0123456789ab";
pub const GROUP: &str = "Test-Group";
pub const MANAGED_TOKEN: &str = "token-of-the-managed-identity";
pub const AZURES_NAMES: &str = "subjectAltName=DNS:eastus.metadata.azure.com,DNS:metadata.azure.com";
pub const CA: &str = "basicConstraints=critical,CA:TRUE";
pub const PUBLIC_ADDRESS: &str = "203.0.113.9";

type Bucket = Box<dyn Fn() -> bool + Send + Sync>;
type Intercept = dyn Fn(&MockRequest) -> Option<MockReply> + Send + Sync;

pub struct Cloud {
    pub mock: Mock,
    pub root: Credential,
    folder: TempDir,
    state: Arc<State>,
}

struct State {
    prefix: String,
    /// The issuing CA and the signer, whose certificate needs the mock's address.
    chain: OnceLock<(Credential, Credential)>,
    intercept: RwLock<Box<Intercept>>,
    /// Resource Manager's limits on reads: one for the principal, and one for each machine.
    principals_reads: RwLock<Bucket>,
    machines_reads: Mutex<HashMap<usize, Bucket>>,
}

impl Cloud {
    pub fn start() -> Result<Self, String> {
        program("openssl")?;
        let intercept = RwLock::new(Box::new(|_: &MockRequest| None) as Box<Intercept>);
        let state = Arc::new(State {
            prefix: unique("vm"),
            chain: OnceLock::new(),
            intercept,
            principals_reads: RwLock::new(Mock::bucket(250.0, 25.0)),
            machines_reads: Mutex::default(),
        });
        let answering = state.clone();
        let mock = Mock::start(move |request| answering.answer(request));

        let root = issue("Test Root", None, PrivateKey::generate().unwrap(), &[CA]);
        let issuing = issue("Test CA 01", Some(&root), PrivateKey::generate().unwrap(), &[CA]);
        let link = issuer_link(&format!("{}/certs/Test%20CA%2001.crt", mock.url));
        let signer = issue("metadata.azure.com", Some(&issuing), rsa_key(), &[AZURES_NAMES, &link]);
        state.chain.get_or_init(|| (issuing, signer));
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("roots.pem"), certificate_pem(&root)).unwrap();
        Ok(Self { mock, root, folder, state })
    }

    pub fn server_flags(&self) -> Vec<String> {
        vec![format!("--azure-roots={}", self.folder.path().join("roots.pem").display())]
    }

    pub fn server_environment(&self) -> Vec<(&'static str, String)> {
        vec![
            ("METADATA_URL", format!("{}/vm/0", self.mock.url)),
            ("AZURE_AUTHORITY_HOST", format!("{}/entra/", self.mock.url)),
            ("AZURE_RESOURCE_MANAGER_ENDPOINT", self.mock.url.clone()),
            ("AZURE_ISSUER_URLS", format!("{}/certs/", self.mock.url)),
        ]
    }

    pub fn client_environment(&self, number: usize) -> Vec<(&'static str, String)> {
        vec![("METADATA_URL", format!("{}/vm/{number}", self.mock.url))]
    }

    pub fn node_name(&self, number: usize) -> String {
        self.state.computer_name(number).to_lowercase()
    }

    pub fn issuing_ca(&self) -> &Credential {
        &self.state.chain.get().unwrap().0
    }

    pub fn signer(&self) -> &Credential {
        self.state.signer()
    }

    /// What Resource Manager says of a machine.
    pub fn vm(&self, number: usize) -> Value {
        self.state.vm(number)
    }

    /// Replaces the principal's limit of 250 reads and then 25 a second.
    pub fn limit_reads(&self, burst: f64, per_second: f64) {
        *self.state.principals_reads.write().unwrap() = Mock::bucket(burst, per_second);
    }

    /// Answers in the cloud's place wherever `handler` has a reply. It replaces the one before.
    pub fn intercept(&self, handler: impl Fn(&MockRequest) -> Option<MockReply> + Send + Sync + 'static) {
        *self.state.intercept.write().unwrap() = Box::new(handler);
    }
}

impl State {
    fn answer(&self, request: &MockRequest) -> MockReply {
        if let Some(reply) = self.intercept.read().unwrap()(request) {
            return reply;
        }
        let parts: Vec<_> = request.path.split('/').skip(1).collect();
        let is_signed_in = request.header("authorization").starts_with("Bearer token-");
        let body = match parts[..] {
            ["certs", "Test%20CA%2001.crt"] => return MockReply::new(200, self.chain.get().unwrap().0.leaf.der()),
            ["vm", ..] if request.header("metadata") != "true" => return MockReply::new(400, "no Metadata header"),
            ["vm", number, "metadata", "instance", "compute"] => self.compute(number.parse().unwrap()),
            ["vm", number, "metadata", "attested", "document"] => {
                let content = content(number.parse().unwrap(), &request.fields()["nonce"], SystemTime::now());
                json!({"encoding": "pkcs7", "signature": sign(&content, self.signer())})
            }
            ["vm", _, "metadata", "identity", "oauth2", "token"] => {
                json!({"access_token": MANAGED_TOKEN, "expires_in": "86399", "token_type": "Bearer"})
            }
            ["subscriptions", ..] if !is_signed_in => return MockReply::new(401, ""),
            ["subscriptions", ..] if !self.principals_reads.read().unwrap()() => {
                return error(429, "SubscriptionRequestsThrottled").header("Retry-After", "1");
            }
            ["subscriptions", SUBSCRIPTION, "resourceGroups", group, ..] if group != GROUP => {
                return error(404, "ResourceGroupNotFound");
            }
            ["subscriptions", ..] if request.path.contains(PROBE_NAME) => return error(404, "ResourceNotFound"),
            ["subscriptions", SUBSCRIPTION, "resourceGroups", GROUP, "providers", _, "virtualMachines", name] => {
                let Ok(number) = name.trim_start_matches("vm-").parse() else { return error(404, "ResourceNotFound") };
                if !self.machines_reads.lock().unwrap().entry(number).or_insert_with(|| Mock::bucket(36.0, 0.2))() {
                    return error(429, "OperationNotAllowed").header("Retry-After", "60");
                }
                self.vm(number)
            }
            ["subscriptions", SUBSCRIPTION, "resourceGroups", GROUP, "providers", _, "publicIPAddresses", _] => {
                json!({"properties": {"ipAddress": PUBLIC_ADDRESS}})
            }
            ["subscriptions", SUBSCRIPTION, "resourceGroups", GROUP, "providers", _, "networkInterfaces", _] => {
                let mut interface = interface(&["127.0.0.1"]);
                interface["properties"]["ipConfigurations"][0]["properties"]["publicIPAddress"] =
                    json!({"id": in_group("Network/publicIPAddresses/public")});
                interface
            }
            _ => return error(404, "ResourceNotFound"),
        };
        MockReply::json(200, &body)
    }

    fn signer(&self) -> &Credential {
        &self.chain.get().unwrap().1
    }

    fn computer_name(&self, number: usize) -> String {
        format!("{}-{number:06}", self.prefix.to_uppercase())
    }

    fn compute(&self, number: usize) -> Value {
        json!({
            "azEnvironment": "AzurePublicCloud", "subscriptionId": SUBSCRIPTION, "resourceGroupName": GROUP,
            "vmId": vm_id(number), "resourceId": resource_id(number),
            "osProfile": {"computerName": self.computer_name(number)},
        })
    }

    fn vm(&self, number: usize) -> Value {
        json!({
            "id": resource_id(number), "name": format!("VM-{number}"),
            "tags": {"KubernetesCluster": Lab::CLUSTER_NAME, "k8s.io_role_node": "1"},
            "properties": {
                "vmId": vm_id(number),
                "osProfile": {"computerName": self.computer_name(number)},
                "networkProfile": {"networkInterfaces": [{"id": in_group(&format!("Network/networkInterfaces/nic-{number}"))}]},
                "instanceView": {"statuses": [{"code": "ProvisioningState/creating"}, {"code": "PowerState/running"}]},
            },
        })
    }
}

pub fn error(status: u16, code: &str) -> MockReply {
    MockReply::json(status, &json!({"error": {"code": code, "message": format!("The mock says {code}.")}}))
}

pub fn vm_id(number: usize) -> String {
    format!("b1310a36-d400-46f6-82cb-{number:012x}")
}

pub fn resource_id(number: usize) -> String {
    in_group(&format!("Compute/virtualMachines/vm-{number}"))
}

pub fn in_group(resource: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.{resource}")
}

pub fn interface(addresses: &[&str]) -> Value {
    let configurations = addresses.iter().map(|address| json!({"properties": {"privateIPAddress": address}}));
    json!({"properties": {"ipConfigurations": configurations.collect::<Value>()}})
}

/// What an attested document says.
pub fn content(number: usize, nonce: &str, created: SystemTime) -> Value {
    let stamp =
        json!({"createdOn": time_stamp(created), "expiresOn": time_stamp(created + Duration::from_secs(6 * 3600))});
    json!({"nonce": nonce, "subscriptionId": SUBSCRIPTION, "vmId": vm_id(number), "timeStamp": stamp})
}

pub fn time_stamp(time: SystemTime) -> String {
    let text = rfc3339(time);
    format!("{}/{}/{} {} -0000", &text[5..7], &text[8..10], &text[2..4], &text[11..19])
}

/// CMS in base64, laid out as Azure's: no signed attributes, and a signature algorithm for the digest.
pub fn sign(content: &Value, signer: &Credential) -> String {
    let tagged =
        |tag: u8, parts: &[&[u8]]| Any::new(Tag::from_der(&[tag]).unwrap(), parts.concat()).unwrap().to_der().unwrap();
    let oid = |arcs: &str| ObjectIdentifier::new_unwrap(&format!("1.2.840.113549.1.{arcs}")).to_der().unwrap();
    let algorithm = |arcs| tagged(0x30, &[&oid(arcs), &[5, 0]]);
    let (content, version, fields) = (content.to_string().into_bytes(), [2, 1, 1], signer.leaf.fields());
    let signature = signer.key.signer.choose_scheme(&[SignatureScheme::RSA_PKCS1_SHA256]).unwrap().sign(&content);
    let signer_id = tagged(0x30, &[&fields.issuer().to_der().unwrap(), &fields.serial_number().to_der().unwrap()]);
    let signature = tagged(0x04, &[&signature.unwrap()]);
    let signer_info = tagged(0x30, &[&version, &signer_id, &algorithm("1.11"), &algorithm("1.1"), &signature]);
    let encapsulated = tagged(0x30, &[&oid("7.1"), &tagged(0xa0, &[&tagged(0x04, &[&content])])]);
    let certificates: Vec<&[u8]> = signer.others.iter().chain([&signer.leaf]).map(|it| it.der().as_ref()).collect();
    let (digests, signers) = (tagged(0x31, &[&algorithm("1.11")]), tagged(0x31, &[&signer_info]));
    let signed = tagged(0x30, &[&version, &digests, &encapsulated, &tagged(0xa0, &certificates), &signers]);
    to_base64(tagged(0x30, &[&oid("7.2"), &tagged(0xa0, &[&signed])]))
}

/// One key for the whole run, because RSA keys are slow to make.
pub fn rsa_key() -> PrivateKey {
    static PEM: LazyLock<String> = LazyLock::new(|| tool("openssl", &["genrsa", "2048"]).finish().succeeds().stdout);
    PrivateKey::from_pem(PEM.as_bytes()).unwrap()
}

/// Self-signed without an `issuer`. `extensions` are in openssl's notation.
pub fn issue(name: &str, issuer: Option<&Credential>, key: PrivateKey, extensions: &[&str]) -> Credential {
    let folder = tempfile::tempdir().unwrap();
    let mut openssl = tool("openssl", &["req", "-x509", "-config", "/dev/null", "-days", "2", "-key", "key.pem"]);
    openssl.current_dir(&folder).args(["-subj", &format!("/CN={name}")]);
    openssl.args(extensions.iter().flat_map(|extension| ["-addext", extension]));
    std::fs::write(folder.path().join("key.pem"), key.to_pem().unwrap()).unwrap();
    if let Some(issuer) = issuer {
        std::fs::write(folder.path().join("ca.pem"), certificate_pem(issuer) + &issuer.key.to_pem().unwrap()).unwrap();
        openssl.args(["-CA", "ca.pem"]);
    }
    let certificates: Vec<Certificate> = pem::certificates(openssl.finish().succeeds().stdout.as_bytes()).unwrap();
    Credential::new(certificates, key).unwrap()
}

pub fn issuer_link(url: &str) -> String {
    format!("authorityInfoAccess=caIssuers;URI:{url}")
}

pub fn certificate_pem(credential: &Credential) -> String {
    pem::encode("CERTIFICATE", credential.leaf.der()).unwrap()
}
