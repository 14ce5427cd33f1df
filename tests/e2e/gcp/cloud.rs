//! Google Cloud on loopback: the metadata servers of any number of instances, the signing keys and
//! `instances.get`. Every instance is a running worker of the lab's cluster, at 127.0.0.1.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Instant, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair, RsaPublicKeyComponents};

use crate::support::{Lab, Mock, MockReply, MockRequest, Value, json, program, tool, unique};

pub const PROJECT: &str = "example-project";
pub const ZONE: &str = "europe-west1-b";
pub const SERVICE_ACCOUNT: &str = "nodes@example-project.iam.gserviceaccount.com";
pub const ACCESS_TOKEN: &str = "ya29.the-masters-access-token";
pub const KEY_ID: &str = "first";
pub const PUBLIC_ADDRESS: &str = "203.0.113.9";
/// The default quota. It is refilled whole at the start of each minute.
pub const READS_PER_MINUTE: u32 = 1500;
const FIRST_ID: u64 = 9_300_000_000_000_000_000;

static KEY: LazyLock<RsaKeyPair> = LazyLock::new(|| {
    let pem = tool("openssl", &["genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048"]).output().unwrap();
    let body: String = str::from_utf8(&pem.stdout).unwrap().lines().filter(|line| !line.starts_with('-')).collect();
    RsaKeyPair::from_pkcs8(&base64::engine::general_purpose::STANDARD.decode(body).unwrap()).unwrap()
});

pub struct Cloud {
    pub mock: Mock,
    pub fleet: Arc<Fleet>,
}

/// The instances, whose names no other fleet has.
pub struct Fleet {
    prefix: String,
    started: Instant,
    /// The number of the current minute, and the reads in it so far.
    reads: Mutex<(u64, u32)>,
}

impl Cloud {
    pub fn start() -> Result<Self, String> {
        Self::start_with(|_, _| None)
    }

    /// `intercept` may answer a request in the cloud's place.
    pub fn start_with(
        intercept: impl Fn(&Fleet, &MockRequest) -> Option<MockReply> + Send + Sync + 'static,
    ) -> Result<Self, String> {
        program("openssl")?;
        LazyLock::force(&KEY);
        let fleet = Arc::new(Fleet { prefix: unique("vm"), started: Instant::now(), reads: Mutex::default() });
        let served = fleet.clone();
        let mock = Mock::start(move |request| intercept(&served, request).unwrap_or_else(|| served.answer(request)));
        Ok(Self { mock, fleet })
    }

    /// With `--authorizer=gcp`, the server needs no other flag.
    pub fn server_environment(&self) -> [(&'static str, String); 3] {
        self.environment_through(&self.mock)
    }

    /// The same, with Google's APIs behind another front, such as [`Mock::remote`].
    pub fn environment_through(&self, front: &Mock) -> [(&'static str, String); 3] {
        let url = &front.url;
        [
            ("METADATA_URL", self.mock.url.clone()),
            ("GCP_KEYS_URL", format!("{url}/oauth2/v3/certs")),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", format!("{url}/compute/v1/")),
        ]
    }

    pub fn client_environment(&self, node: u64) -> [(&'static str, String); 1] {
        [("METADATA_URL", format!("{}/{node}", self.mock.url))]
    }
}

impl Fleet {
    pub fn name(&self, node: u64) -> String {
        format!("{}-{node}", self.prefix)
    }

    pub fn id(&self, node: u64) -> String {
        (FIRST_ID + node).to_string()
    }

    pub fn claims(&self, node: u64, audience: &str) -> Value {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        json!({
            "iss": "https://accounts.google.com", "aud": audience, "iat": now, "exp": now + 3600,
            "sub": "100000000000000000001", "azp": "100000000000000000001",
            "email": SERVICE_ACCOUNT, "email_verified": true,
            "google": {"compute_engine": {
                "project_id": PROJECT, "project_number": 123_456_789_012_u64, "zone": ZONE,
                "instance_id": self.id(node), "instance_name": self.name(node), "instance_creation_timestamp": now - 60,
            }},
        })
    }

    pub fn instance(&self, node: u64) -> Value {
        json!({
            "id": self.id(node), "status": "RUNNING",
            "labels": {"k8s-io-cluster-name": Lab::CLUSTER_NAME.replace('.', "-"), "k8s-io-role-node": "node"},
            "metadata": {"items": [{"key": "user-data"}]},
            "networkInterfaces": [{"networkIP": "127.0.0.1", "accessConfigs": [{"natIP": PUBLIC_ADDRESS}]}],
        })
    }

    fn answer(&self, request: &MockRequest) -> MockReply {
        if let Some((node, entry)) = request.path.split_once("/computeMetadata/v1/") {
            return self.metadata(node.trim_start_matches('/').parse().unwrap_or(0), entry, request);
        }
        if request.path == "/oauth2/v3/certs" {
            return MockReply::json(200, &key_set(&[KEY_ID]));
        }
        if request.header("authorization") != format!("Bearer {ACCESS_TOKEN}") {
            return error(401, "Request had invalid authentication credentials.");
        }
        if !self.take_read() {
            return error_for(403, "rateLimitExceeded", "Quota exceeded for quota metric 'Read requests'");
        }
        let instances = format!("/compute/v1/projects/{PROJECT}/zones/{ZONE}/instances/{}-", self.prefix);
        match request.path.strip_prefix(&instances).and_then(|node| node.parse().ok()) {
            Some(node) => MockReply::json(200, &self.instance(node)),
            None => error(404, "The resource was not found"),
        }
    }

    fn take_read(&self) -> bool {
        let (minute, (counted, reads)) = (self.started.elapsed().as_secs() / 60, &mut *self.reads.lock().unwrap());
        *reads = if std::mem::replace(counted, minute) == minute { *reads + 1 } else { 1 };
        *reads <= READS_PER_MINUTE
    }

    fn metadata(&self, node: u64, entry: &str, request: &MockRequest) -> MockReply {
        match entry {
            _ if request.header("metadata-flavor") != "Google" => MockReply::new(403, "Missing Metadata-Flavor"),
            "project/project-id" => MockReply::new(200, PROJECT),
            "instance/id" => {
                MockReply::new(200, self.claims(node, "")["google"]["compute_engine"]["instance_id"].as_str().unwrap())
            }
            "instance/zone" => MockReply::new(200, format!("projects/123456789012/zones/{ZONE}")),
            "instance/service-accounts/default/token" => {
                MockReply::json(200, &json!({"access_token": ACCESS_TOKEN, "expires_in": 3599, "token_type": "Bearer"}))
            }
            "instance/service-accounts/default/identity" => {
                let fields = request.fields();
                let mut claims = self.claims(node, &fields["audience"]);
                if fields.get("format").is_none_or(|format| format != "full") {
                    claims.as_object_mut().unwrap().remove("google");
                }
                MockReply::new(200, sign(&header(KEY_ID), &claims))
            }
            _ => MockReply::new(404, "Not Found"),
        }
    }
}

pub fn header(key_id: &str) -> Value {
    json!({"alg": "RS256", "kid": key_id, "typ": "JWT"})
}

pub fn sign(header: &Value, claims: &Value) -> String {
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let mut signature = vec![0; KEY.public().modulus_len()];
    KEY.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature).unwrap();
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
}

/// The one key, under each of these ids.
pub fn key_set(ids: &[&str]) -> Value {
    let RsaPublicKeyComponents::<Vec<u8>> { n, e } = KEY.public().into();
    let [n, e] = [n, e].map(|number| URL_SAFE_NO_PAD.encode(number));
    let keys = ids.iter().map(|id| json!({"kid": id, "kty": "RSA", "alg": "RS256", "use": "sig", "n": n, "e": e}));
    json!({"keys": keys.collect::<Value>()})
}

pub fn error(status: u16, message: &str) -> MockReply {
    MockReply::json(status, &json!({"error": {"code": status, "message": message}}))
}

pub fn error_for(status: u16, reason: &str, message: &str) -> MockReply {
    let errors = json!([{"domain": "global", "reason": reason, "message": message}]);
    MockReply::json(status, &json!({"error": {"code": status, "message": message, "errors": errors}}))
}
