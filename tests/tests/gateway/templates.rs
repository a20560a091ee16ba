//! What a build of one of E2B's templates may ask for. `tests/sdks` has builds that succeed.

use std::io::ErrorKind;
use std::net::TcpListener;

use crate::support::*;

/// Returns the cause of its failure.
fn fail_to_build(client: &mut Client, recipe: Value) -> String {
    let build = client.post("/v3/templates", &json!({"name": "app"})).unwrap();
    let path = format!("/templates/app/builds/{}", text(&build["buildID"]));
    client.post(&format!("/v2{path}"), &recipe).unwrap();
    eventually(|| {
        let status = client.get(&format!("{path}/status")).unwrap();
        status["reason"]["message"].as_str().map(String::from).ok_or(status.to_string())
    })
}

#[test]
fn a_build_pulls_nothing_and_takes_no_shared_name() {
    let gateway = Gateway::start();
    let key = gateway.key("acme");
    let mut client = gateway.client(&key);
    let registry = TcpListener::bind("127.0.0.1:0").unwrap();
    registry.set_nonblocking(true).unwrap();
    let image = format!("{}/app:1", registry.local_addr().unwrap());
    for image in [&image, "../default", "/etc/passwd"] {
        let cause = fail_to_build(&mut client, json!({"fromImage": image}));
        assert!(cause.contains("pulling one through a gateway is not supported"), "{cause}");
    }
    assert_eq!(registry.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    // The builder gets as far as this jailed tenant's guest, and leaves nothing there.
    let cause = fail_to_build(&mut client, json!({"fromImage": "default"}));
    assert!(cause.contains("its base"), "{cause}");
    assert_eq!(client.get("/v1/sandboxes").unwrap()["sandboxes"], json!([]));

    for (body, cause) in [
        (json!({"name": "default"}), "all tenants share"),
        (json!({"name": "base"}), "all tenants share"),
        (json!({"name": "../app"}), "cannot be a template's name"),
        (json!({"name": "app:a b"}), "cannot be a template's tag"),
        (json!({"name": "app", "maxCpuCount": 4}), "maxCpuCount is not supported"),
    ] {
        let reply = gateway.request("POST /v3/templates", &bearer(&key), &body.to_string());
        assert!(reply.status >= 400 && reply.body.contains(cause), "{body}: {reply:?}");
    }
}

#[test]
fn an_upload_needs_its_own_url_and_fits_its_tenants_allowance() {
    let gateway = Gateway::with_config("[defaults]\nmax_upload_mib = 1");
    let key = gateway.key("acme");
    let [hash, other] = ["a", "b"].map(|digit| digit.repeat(64));
    let is_present = |key: &str| {
        gateway.client(key).get(&format!("/templates/app/files/{hash}")).unwrap()["present"] == true
    };
    let put = gateway.upload_route(&key, &hash);
    for forged in [put.replace(&hash, &other), put.replace("expires=", "expires=1")] {
        assert_eq!(gateway.request(&forged, "", "files").status, 401, "{forged}");
    }
    let mut too_large = gateway.begin(&put, "Content-Length: 1048577\r\n\r\n");
    let reply = coppice_client::ResponseReader::default().read(&mut too_large).unwrap();
    assert!(String::from_utf8_lossy(&reply.body).contains("may come to 1 MiB"));
    assert!(!is_present(&key));

    assert_eq!(gateway.request(&put, "", "files").status, 204);
    assert!(is_present(&key) && !is_present(&gateway.key("rival")));
    let outside = gateway.request("GET /templates/app/files/..%2f..%2fkeys", &bearer(&key), "");
    assert_eq!(outside.status, 400);
}
