//! What a key opens, and what none does.

use coppice_api::routes::Operation;

use crate::support::*;

const SECRET: &str = "only-acme-may-see-this";
/// Of the victim's template, its volume and its secret.
const NAME: &str = "PRIZE";
/// What makes a sandbox one of E2B's, and a snapshot a template.
const LABELS: [(&str, &str); 4] = [
    ("coppice.template", NAME),
    ("coppice.build", "1"),
    ("coppice.tags", "default"),
    ("note", SECRET),
];
const E2B_ROUTES: &[&str] = &[
    "POST /sandboxes",
    "POST /v2/sandboxes",
    "GET /v2/sandboxes",
    "GET /snapshots",
    "DELETE /templates/{snapshot}",
    "GET /sandboxes/{address}",
    "DELETE /sandboxes/{address}",
    "POST /v2/sandboxes/{address}/connect",
    "POST /sandboxes/{address}/timeout",
    "POST /sandboxes/{address}/pause",
    "PUT /sandboxes/{address}/network",
    "POST /sandboxes/{address}/fork",
    "POST /sandboxes/{address}/snapshots",
    "POST /sandboxes/{address}/rollback",
    "GET /sandboxes/{address}/metrics",
    "GET /v1/sandboxes/{id}/ports/80",
    "POST /v3/templates",
    "GET /templates/any/files/{hash}",
    "PUT /uploads/{hash}",
    "POST /v2/templates/{name}/builds/{build}",
    "GET /templates/{name}/builds/{build}/status",
    "GET /templates/{name}/builds/1/status",
    "GET /templates/aliases/{name}",
    "DELETE /templates/{name}",
    "POST /volumes",
    "GET /volumes",
    "GET /volumes/{name}",
    "DELETE /volumes/{name}",
    "GET /volumecontent/{name}/file?path=a",
    "PUT /volumecontent/{name}/file?path=a",
    "GET /volumecontent/{name}/dir?path=a",
    "POST /volumecontent/{name}/dir?path=a",
    "GET /volumecontent/{name}/path?path=a",
    "PATCH /volumecontent/{name}/path?path=a",
    "DELETE /volumecontent/{name}/path?path=a",
    "GET /secrets",
];

/// A tenant with a sandbox, a snapshot that is a template, a build, a volume and a secret.
struct Victim {
    key: String,
    id: String,
    address: String,
    snapshot: String,
    build: String,
}

impl Victim {
    fn new(gateway: &Gateway) -> Self {
        let key = gateway.key("acme");
        let mut client = gateway.client(&key);
        let labels = Value::from_iter(LABELS);
        let id = create(&mut client, json!({"labels": labels, "ttl_ms": 3_600_000}));
        run(&mut client, &id, "dirty 1 1 7");
        let checkpoint = json!({"name": SECRET, "labels": labels});
        let taken = client.post(&format!("/v1/sandboxes/{id}/checkpoint"), &checkpoint).unwrap();
        let build = client.post("/v3/templates", &json!({"name": NAME})).unwrap();
        client.post("/v1/volumes", &json!({"name": NAME, "size_mib": 128})).unwrap();
        let secret = json!({"value": SECRET, "hosts": ["localhost"]});
        client.put(&format!("/v1/secrets/{NAME}"), &secret).unwrap();
        let address = format!("{id}-acme");
        Self { key, address, id, snapshot: text(&taken["id"]), build: text(&build["buildID"]) }
    }

    /// Every route, aimed at what it has, with a body that would be taken.
    fn routes(&self) -> Vec<(String, String)> {
        let ours = Operation::ALL.iter().map(|it| format!("{} {}", it.method(), it.template()));
        let all = ours.chain(E2B_ROUTES.iter().map(|&it| it.into())).chain(["POST /mcp".into()]);
        let aim = |route: String| {
            let body = match route.rsplit('/').next().unwrap() {
                "exec" | "processes" => json!({"command": "dirty 1 1 8"}),
                "sandboxes" if route.contains("/v1/") => json!({"snapshot": self.snapshot}),
                "sandboxes" => json!({"templateID": self.snapshot}),
                "network" => json!({"network": "none"}),
                "templates" => json!({"name": "own"}),
                "{build}" => json!({"fromImage": "default"}),
                _ => json!({}),
            };
            let route = route
                .replace("snapshots/{id}", "snapshots/{snapshot}")
                .replace("{id}", &self.id)
                .replace("{address}", &self.address)
                .replace("{snapshot}", &self.snapshot)
                .replace("{name}", NAME)
                .replace("{build}", &self.build)
                .replace("{hash}", &"a".repeat(64));
            let route = if route.contains("/v1/") {
                route.replace("/files", "/files?path=a")
            } else {
                route
            };
            let others = ["{process}", "{port}", "{drive}", "{layer}", "{offset}", "{digest}"];
            (others.iter().fold(route, |route, name| route.replace(name, "1")), body.to_string())
        };
        all.map(aim).collect()
    }

    fn tokens(&self, gateway: &Gateway, key: &str) -> String {
        let reply = gateway.request(&format!("GET /sandboxes/{}", self.address), &bearer(key), "");
        let reply: Value = serde_json::from_str(&reply.body).unwrap();
        let [access, traffic] =
            ["envdAccessToken", "trafficAccessToken"].map(|name| text(&reply[name]));
        format!("X-Access-Token: {access}\r\nE2B-Traffic-Access-Token: {traffic}\r\n")
    }

    /// The status of a request to each kind of port, by header and by host name.
    fn knock(&self, gateway: &Gateway, credentials: &str) -> Vec<u16> {
        let address = &self.address;
        let ways = |port| {
            [
                format!("E2b-Sandbox-Id: {address}\r\nE2b-Sandbox-Port: {port}\r\n"),
                format!("Host: {port}-{address}.localhost\r\n"),
            ]
        };
        let status =
            |way| gateway.request("POST /execute", &format!("{way}{credentials}"), "").status;
        [49983, 49999, 80].into_iter().flat_map(ways).map(status).collect()
    }

    fn assert_untouched(&self, gateway: &Gateway) {
        let mut client = gateway.client(&self.key);
        assert!(run(&mut client, &self.id, "state").starts_with("7 "));
        assert_eq!(client.get("/v1/sandboxes").unwrap()["sandboxes"].as_array().unwrap().len(), 1);
        assert_eq!(client.get("/v1/snapshots").unwrap()["snapshots"].as_array().unwrap().len(), 2);
        assert_eq!(client.get("/volumes").unwrap()[0]["name"], NAME);
        assert_eq!(client.get("/v1/secrets").unwrap()["secrets"][0]["name"], NAME);
        for (build, status) in [("1", "ready"), (&self.build, "waiting")] {
            let found = client.get(&format!("/templates/{NAME}/builds/{build}/status")).unwrap();
            assert_eq!(found["status"], status);
        }
    }
}

#[test]
fn no_key_a_revoked_key_and_another_tenants_key_get_nothing_on_any_route() {
    let gateway = Gateway::start();
    let victim = Victim::new(&gateway);
    let revoked = gateway.key("acme");
    let revoked_tokens = victim.tokens(&gateway, &revoked);
    let revoked_upload = gateway.upload_route(&revoked, &"a".repeat(64));
    let volume = gateway.client(&revoked).get(&format!("/volumes/{NAME}")).unwrap();
    gateway.user.run(&format!("key rm {revoked}"));
    let stranger = gateway.key("rival");

    for (route, body) in victim.routes() {
        for headers in [String::new(), bearer(&revoked), format!("X-API-KEY: {revoked}\r\n")] {
            assert_eq!(gateway.request(&route, &headers, &body).status, 401, "{route}");
        }
        let reply = gateway.request(&route, &bearer(&stranger), &body);
        let is_aimed = [&victim.id, &victim.snapshot, NAME].iter().any(|it| route.contains(*it));
        let is_refused = (400..500).contains(&reply.status);
        assert!(!reply.body.contains(SECRET) && (is_refused || !is_aimed), "{route}: {reply:?}");
        assert!(is_aimed || !reply.body.contains(NAME), "{route}: {reply:?}");
        assert_eq!(gateway.request(&route, &bearer(&text(&volume["token"])), &body).status, 401);
    }
    assert_eq!(gateway.request(&revoked_upload, "", "").status, 401);
    let with_secret = gateway.client(&stranger).post("/v1/sandboxes", &json!({"secrets": [NAME]}));
    assert_refused(with_secret, "not_found", NAME);
    for credentials in [String::new(), revoked_tokens, format!("X-API-KEY: {stranger}\r\n")] {
        assert_eq!(victim.knock(&gateway, &credentials), [401, 401, 401, 401, 403, 403]);
    }
    assert_eq!(gateway.request("GET /files?path=a&signature=v1_a", "", "").status, 401);
    // The probe serves no port, but these get as far as its guest.
    assert_eq!(victim.knock(&gateway, &victim.tokens(&gateway, &victim.key)), [502; 6]);
    assert_eq!(gateway.request("GET /healthz", "", "").status, 200);
    assert_eq!(gateway.client(&stranger).get("/v1/sandboxes").unwrap()["sandboxes"], json!([]));
    victim.assert_untouched(&gateway);
}

#[test]
fn a_traffic_token_or_a_public_label_opens_servers_and_runs_nothing() {
    let gateway = Gateway::start();
    let victim = Victim::new(&gateway);
    let mut client = gateway.client(&victim.key);
    let port = client.get(&format!("/v1/sandboxes/{}/ports/80", victim.id)).unwrap();
    assert!(text(&port["url"]).starts_with(&format!("http://80-{}.localhost:", victim.address)));
    let token = text(&port["token"]);
    let as_both = format!("X-Access-Token: {token}\r\nE2B-Traffic-Access-Token: {token}\r\n");
    assert_eq!(victim.knock(&gateway, &as_both), [401, 401, 401, 401, 502, 502]);

    let public = json!({"labels": {"coppice.public": "true"}});
    client.patch(&format!("/v1/sandboxes/{}", victim.id), &public).unwrap();
    assert_eq!(victim.knock(&gateway, ""), [401, 401, 401, 401, 502, 502]);
}

#[test]
fn no_request_reaches_the_host_or_a_network_beyond_the_allowance() {
    let gateway = Gateway::with_config("[defaults]\nnetwork = ['*.example.com:443']");
    let key = gateway.key("default");
    let mut client = gateway.client(&key);
    let id = create(&mut client, json!({"name": "box"}));
    let path = gateway.user.home.join("planted");
    for (route, body) in [
        ("POST /v1/sandboxes", json!({"vsock_path": path})),
        ("POST /v1/sandboxes", json!({"mounts": [{"folder": gateway.user.home, "path": "/mnt"}]})),
        ("POST /v1/sandboxes", json!({"taps": {"eth0": "tap0"}})),
        ("POST /v1/sandboxes", json!({"network": "open"})),
        ("POST /v1/sandboxes", json!({"network": ["a.example.com"]})),
        ("POST /v1/sandboxes/box/fork", json!({"vsock_paths": [path]})),
        ("POST /v1//sandboxes/box/%66ork", json!({"vsock_paths": [path]})),
        ("PUT /v1/sandboxes/box/network", json!({"network": ["localhost:443"], "add": true})),
        ("POST /v1/sandboxes/box/drives/root/export", json!({"path": path})),
        ("POST /v1/store/backup", json!({"path": path})),
        ("POST /v1/snapshots", json!({"layers": [], "bases": {"a": path}})),
        ("POST /v1/shutdown", json!({})),
        ("POST /sandboxes", json!({"network": {"allowOut": ["10.0.0.0/8"]}})),
    ] {
        let (method, path) = route.split_once(' ').unwrap();
        let refusal = client.request(method, path, Some(&body)).unwrap_err();
        assert!(matches!(refusal, Error::Api { status: 403, .. }), "{route} {body}: {refusal:?}");
    }
    assert_refused(
        client.post("/v1/sandboxes", &json!({"image": "../default"})),
        "bad_request",
        "name",
    );
    let firecrackers = client.put("/logger", &json!({"log_path": path}));
    assert!(matches!(firecrackers, Err(Error::Api { status: 404, .. })));
    assert!(!path.exists());
    let envd = format!("E2b-Sandbox-Id: {id}\r\nX-API-KEY: {key}\r\n");
    assert!(gateway.request("GET /contexts", &envd, "").body.contains("was not found"));
    assert_eq!(run(&mut client, &id, "echo alive"), "alive");
}

#[test]
fn revoking_a_key_ends_what_it_has_under_way() {
    let gateway = Gateway::start();
    let key = gateway.user.json("key create");
    let (id, key) = (text(&key["id"]), text(&key["key"]));
    let mut client = gateway.client(&key);
    let sandbox = create(&mut client, json!({}));
    let mut call = occupy(&gateway, &key, &sandbox);
    assert!(gateway.user.run("key ls").contains(&id));

    gateway.user.run(&format!("key rm {id}"));
    assert!(client.get("/v1/sandboxes").is_err());
    assert!(matches!(call.receive(), Err(Error::Transport { .. })));
    gateway.user.try_run(&format!("key rm {id}")).ends(1, "no such key");
    assert_eq!(gateway.user.run(&format!("exec {sandbox} --atomic -- echo free")), "free");
}

#[test]
fn the_log_and_the_metrics_count_requests_and_hold_no_secret() {
    let gateway = Gateway::start();
    let victim = Victim::new(&gateway);
    let tokens = victim.tokens(&gateway, &victim.key);
    let to_port = format!("Host: 80-{}.localhost\r\n{tokens}", victim.address);
    gateway.request(&format!("GET /{SECRET}?signature={SECRET}"), &to_port, "");
    gateway.request(&format!("GET /v1/sandboxes/{SECRET}"), &bearer(&victim.key), "");
    gateway.request("GET /v1/sandboxes", &bearer(SECRET), "");

    wait_until("the last line", || gateway.log().contains("status=401"));
    let metrics = gateway.scrape();
    assert!(
        metrics.contains(r#"total{tenant="acme",route="/v1/sandboxes/{id}/exec",status="200"} 1"#)
    );
    let shown = gateway.log() + &metrics;
    assert!(shown.contains(&victim.id));
    for secret in [SECRET, &victim.key[4..], &tokens[30..60]] {
        assert!(!shown.contains(secret), "{secret} is in {shown}");
    }
}

#[test]
fn plain_http_is_refused_beyond_loopback() {
    // An address that is kept for examples, and so is no interface's.
    let user = User::with_probe("home");
    user.try_run("gateway --listen 192.0.2.1:0").ends(1, "--behind-proxy");
    user.try_run("gateway --listen 192.0.2.1:0 --behind-proxy").ends(1, "cannot listen");
}
