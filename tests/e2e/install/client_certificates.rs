//! The steps of docs/install.md that turn `verify-client-cert` on, and those of docs/tpm.md that seal the key.

use super::*;
use crate::tpm::Swtpm;

#[test]
#[ignore = "needs tests/run"]
fn client_certificates_are_turned_on_with_no_failed_join_and_the_key_is_sealed() {
    let (tpm, site) = (need!(Swtpm::start()), need!(Site::bare()));
    let lab = &site.lab;
    let off = ["--authorizer=tpm", "--set=FEATURES=verify-client-cert=false"];
    site.command("a", &FIRST_RUN).args(off).finish().succeeds();
    site.add_line("a", &tpm.enrolment("edge"));
    site.install("a", &[]).succeeds();
    let join = |image: &str, server: &Server| {
        let settings = lab.read(&format!("{image}/client.env")).replace("/etc/node-authorizer", &lab.file(image));
        let mut client = lab.client(&site.cluster, &server.url, "tpm", &["--tpm", &tpm.socket]);
        client.env_remove("TLS_CERT").env_remove("TLS_PRIVATE_KEY");
        client.envs(settings.lines().filter_map(|line| line.split_once('='))).env_remove("KUBEADM");
        client
    };
    let joins = |image: &str, server: &Server| join(image, server).finish().ends(0, "authorized as edge");
    let without = start_pod(&site.cluster, lab);
    site.copy("a/node", "old-image");
    joins("old-image", &without);

    site.copy("a/node", "image");
    for file in ["client.pem", "client-key.pem"] {
        lab.write(&format!("image/{file}"), lab.read(&format!("a/pki/{file}")));
    }
    let lines = "TLS_CERT=/etc/node-authorizer/client.pem\nTLS_PRIVATE_KEY=/etc/node-authorizer/client-key.pem\n";
    lab.write("image/client.env", lab.read("image/client.env") + lines);
    joins("image", &without);

    site.install("a", &["--set=FEATURES=verify-client-cert"]).succeeds();
    let with = start_pod(&site.cluster, lab);
    joins("image", &with);
    joins("a/node", &with);
    assert!(![&without, &with].iter().any(|server| server.log().contains("outcome=refused")));
    join("old-image", &with).start().logs("certificate");

    need!(program("systemd-creds").and(program("tpm2")));
    let (key, sealed) = (lab.file("image/client-key.pem"), lab.file("image/client-key.cred"));
    let creds = |arguments: &[&str]| {
        let device = format!("--tpm2-device=swtpm:path={}", tpm.socket);
        tool("systemd-creds", &["--name=client-key", &device]).args(arguments).finish()
    };
    creds(&["encrypt", "--with-key=tpm2", "--tpm2-pcrs=4+7", &key, &sealed]).succeeds();
    std::fs::remove_file(&key).unwrap();
    let unsealed = lab.file("in-memory.pem");
    std::os::unix::fs::symlink(&unsealed, &key).unwrap();
    for _ in 0..2 {
        creds(&["decrypt", &sealed, &unsealed]).succeeds();
    }
    joins("image", &with);

    // Another system has booted.
    std::fs::remove_file(&unsealed).unwrap();
    tpm.tool(&format!("pcrextend 4:sha256={:064x}", 1)).finish().succeeds();
    assert_ne!(creds(&["decrypt", &sealed, &unsealed]).code, Some(0));
    assert!(!lab.has("image/client-key.pem"));
}
