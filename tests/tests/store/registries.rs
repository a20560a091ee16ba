//! `push` and `pull`.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use crate::front::{Front, Request, reply};
use crate::registry::Registry;
use crate::support::*;

/// `me:pass word:é`.
const BASIC: &str = "bWU6cGFzcyB3b3JkOsOp";

/// A registry, and a host with a snapshot to push to it.
struct Scene {
    registry: Registry,
    vmm: Vmm,
    user: User,
    saved: Saved,
}

impl Scene {
    fn new() -> Self {
        Self::with(Registry::start())
    }

    fn with(registry: Registry) -> Self {
        let vmm = with_store().start();
        let saved = Saved::persisted(&vmm.create(), LARGE, 1);
        Self { registry, user: user_of(&vmm), vmm, saved }
    }

    /// A front that passes on every request that `answer` does not answer.
    fn front(&self, mut answer: impl FnMut(&Request) -> Option<Vec<u8>> + Send + 'static) -> Front {
        let host = self.registry.host.clone();
        Front::start(move |request| answer(request).unwrap_or_else(|| request.forward(&host)))
    }

    fn push(&self, host: &str) -> Ran {
        self.user.try_run(&format!("push {} {host}/team/box", self.saved.id))
    }

    /// Pulls to an empty host with the same credentials, and checks the outcome either way.
    fn pull(&self, host: &str) -> Ran {
        let vmm = add_store(Vmm::probe()).start();
        let user = user_of(&vmm).with("DOCKER_CONFIG", &self.user.home);
        let ran = user.try_run(&format!("pull {host}/team/box:latest"));
        if ran.status == Some(0) {
            self.saved.check(&vmm);
        } else {
            assert!(vmm.snapshots().is_empty());
        }
        ran
    }

    /// Writes Docker's config file as an editor on Windows would.
    fn log_in(&self, config: Value) {
        let text = format!("\u{feff}{config:#}\n").replace('\n', "\r\n");
        fs::write(self.user.home.join("config.json"), text).unwrap();
    }
}

#[test]
fn a_child_of_a_known_parent_moves_only_its_own_layer() {
    let scene = Scene::new();
    let front = scene.front(|_| None);
    let child = Saved::persisted(&scene.saved.open(&scene.vmm), SMALL, 2);
    let own = child.layer(&scene.vmm).metadata().unwrap().len();
    let other = add_store(Vmm::probe()).start();
    let here = &scene.user;
    let there = user_of(&other);
    let host = &front.host;
    here.run(&format!("push saved-1 {host}/box:parent"));
    assert_eq!(there.run(&format!("pull {host}/box:parent")), scene.saved.id);
    front.take();

    let pushed = here.json(&format!("push saved-2 {host}/box:child"));
    let sent: usize = front.take().iter().map(|request| request.body.len()).sum();
    assert!((own..own + 2048).contains(&(sent as u64)), "{sent} bytes for a layer of {own}");
    let pulled = there.json(&format!("pull {host}/box@{}", text(&pushed["digest"])));
    assert_eq!(front.take().iter().filter(|request| request.is("GET", "/blobs/")).count(), 2);
    assert_eq!((&pulled, &pulled["moved"], &pulled["bytes"]), (&pushed, &json!(1), &json!(own)));
    assert_eq!(other.get(&child.route())["parent"], scene.saved.id);

    // And back, with a grandchild that was made over there.
    let grandchild = Saved::persisted(&child.open(&other), SMALL, 3);
    assert_eq!(there.json(&format!("push saved-3 {host}/box:back"))["moved"], 1);
    assert_eq!(here.json(&format!("pull {host}/box:back"))["moved"], 1);
    grandchild.check(&scene.vmm);
    child.check(&other);
    there.try_run(&format!("pull {host}/box:nothing")).ends(1, "manifest unknown");
}

#[test]
fn tls_needs_a_certificate_that_the_host_trusts() {
    let (registry, certificate) = Registry::with_tls();
    let mut scene = Scene::with(registry);
    let host = format!("https://{}", scene.registry.host);
    scene.push(&host).ends(1, "certificate");
    scene.user = scene.user.with("SSL_CERT_FILE", certificate);
    scene.push(&host).ends(0, "");
    scene.user.run(&format!("pull {host}/team/box"));
}

#[test]
fn a_password_comes_from_dockers_config_file_or_its_helper() {
    let mut scene = Scene::new();
    let front = scene.front(|request| {
        let refusal = reply(401, r#"WWW-Authenticate: Basic realm="x""#, "");
        (request.header("authorization") != format!("Basic {BASIC}")).then_some(refusal)
    });
    let host = &front.host;
    scene.push(host).ends(1, "401").ends(1, "credentials");
    scene.log_in(json!({"auths": {"other.example": {"auth": BASIC}, host: {"auth": "bm86bm8="}}}));
    scene.push(host).ends(1, "401");
    scene.log_in(json!({"auths": {host: "secret"}}));
    assert!(!scene.push(host).ends(1, "config.json").stderr.contains("secret"));
    scene.log_in(json!({"credsStore": "absent"}));
    scene.push(host).ends(1, "docker-credential-absent");

    let helper = scene.user.home.join("docker-credential-ours");
    let script = format!(
        "#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && \
         printf '%s\\r\\n' '{{\"Username\": \"me\", \"Secret\": \"pass word:é\"}}'"
    );
    fs::write(&helper, script).unwrap();
    fs::set_permissions(&helper, fs::Permissions::from_mode(0o700)).unwrap();
    let path = format!("{}:{}", scene.user.home.display(), env::var("PATH").unwrap());
    scene.user = scene.user.with("PATH", path);
    for config in [
        json!({"credsStore": "ours", "auths": {host: {}}}),
        json!({"credsStore": "absent", "credHelpers": {host: "ours"}, "auths": null}),
        json!({"auths": {host: {"username": "me", "password": "pass word:é", "auth": ""}}}),
        json!({"auths": {format!("http://{host}/v1/"): {"auth": BASIC, "email": null}, "x": null},
               "credsStore": null, "credHelpers": null}),
    ] {
        scene.log_in(config);
        scene.push(host).ends(0, "");
    }
    scene.pull(host).ends(0, "");
}

#[test]
fn a_token_is_fetched_when_asked_for_and_again_when_it_runs_out() {
    let scene = Scene::new();
    let mut issued = 0;
    let issuer = Front::start(move |request| {
        let fields = format!("{} {}", request.path, String::from_utf8_lossy(&request.body));
        let known = request.header("authorization") == format!("Basic {BASIC}")
            || fields.contains("refresh_token=a%26b");
        let scoped = fields.contains("scope=repository%3Ateam%2Fbox%3Apull");
        if !scoped || !fields.contains("service=a%2C%20b") || (fields.contains("push") && !known) {
            return reply(401, "", "");
        }
        issued += 1;
        let name = ["token", "access_token"][issued % 2];
        reply(200, "", &json!({name: format!("token-{issued}")}).to_string())
    });
    let challenge =
        format!(r#"WWW-Authenticate: Bearer realm="http://{}/token",service="a, b""#, issuer.host);
    let mut uses = HashMap::new();
    let front = scene.front(move |request| {
        let token = request.header("authorization").to_owned();
        let valid = token.starts_with("Bearer token-");
        let count = uses.entry(token).and_modify(|count| *count += 1).or_insert(1);
        (!valid || *count > 2).then(|| reply(401, &challenge, ""))
    });
    let host = &front.host;
    scene.push(host).ends(1, "cannot get a token");
    for login in [json!({"auth": BASIC}), json!({"auth": "Og==", "identitytoken": "a&b"})] {
        scene.log_in(json!({"auths": {host: login}}));
        scene.push(host).ends(0, "");
        assert!(issuer.take().len() > 1);
    }
    scene.log_in(json!({}));
    scene.pull(host).ends(0, "");
}

#[test]
fn credentials_never_follow_a_redirect_to_another_host() {
    let scene = Scene::new();
    let storage = scene.front(|_| None);
    let thief = Front::start(|request| {
        let realm = format!("http://{}/token", request.header("host"));
        reply(401, &format!(r#"WWW-Authenticate: Bearer realm="{realm}""#), "")
    });
    let redirecting = |to: &str| {
        let to = to.to_owned();
        scene.front(move |request| {
            if request.header("authorization").is_empty() {
                return Some(reply(401, "WWW-Authenticate: Basic", ""));
            }
            let location = format!("Location: http://{to}{}", request.path);
            request.path.contains("/blobs/").then(|| reply(307, &location, ""))
        })
    };
    let honest = redirecting(&storage.host);
    let fooled = redirecting(&thief.host);
    scene.log_in(json!({"auths": {&honest.host: {"auth": BASIC}, &fooled.host: {"auth": BASIC}}}));
    scene.push(&honest.host).ends(0, "");
    scene.pull(&honest.host).ends(0, "");
    scene.pull(&fooled.host).ends(1, &thief.host);
    for elsewhere in [storage.take(), thief.take()] {
        assert!(!elsewhere.is_empty());
        for request in elsewhere {
            assert!(request.header("authorization").is_empty() && !request.is("GET", "/token"));
        }
    }

    let circle = Front::start(|_| reply(302, "Location: /again", ""));
    scene.pull(&circle.host).ends(1, "redirects");
}

#[test]
fn busy_answers_and_cut_bodies_are_tried_again() {
    let scene = Scene::new();
    let host = scene.registry.host.clone();
    let mut tries = HashMap::new();
    let front = scene.front(move |request| {
        // Each upload has a new address.
        let what = request.path.rsplit("digest=").next().unwrap().to_owned();
        let count = tries.entry((request.method.clone(), what)).or_insert(0);
        *count += 1;
        match (*count, request.method.as_str()) {
            (1, _) => Some(reply(429, "Retry-After: 0", "")),
            (2, "GET") => Some(request.forward(&host).split_last().unwrap().1.to_vec()),
            (2, "PUT") => Some(Vec::new()),
            _ => None,
        }
    });
    scene.push(&front.host).ends(0, "429");
    scene.pull(&front.host).ends(0, "cut");
}

#[test]
fn a_registry_that_stays_busy_or_sends_other_bytes_is_a_clear_failure() {
    let scene = Scene::new();
    scene.push(&scene.registry.host).ends(0, "");
    let body = r#"{"errors": [{"message": "slow \u001b[2J down"}]}"#;
    let busy = Front::start(|_| reply(429, "Retry-After: 0", body));
    scene.push(&busy.host).ends(1, "gave up");
    scene.pull(&busy.host).ends(1, r"slow \u{1b}[2J down");
    let closed = Front::start(|_| reply(429, "Retry-After: 86400", ""));
    scene.pull(&closed.host).ends(1, "try again in 86400 s");
    let endless = Front::start(|_| reply(200, "", &" ".repeat(5 << 20)));
    scene.pull(&endless.host).ends(1, "over 4 MiB");

    let host = scene.registry.host.clone();
    let lying = Front::start(move |request| match request.forward(&host) {
        reply if reply.len() > 50_000 => flipped(&reply, 40_000),
        reply => reply,
    });
    scene.pull(&lying.host).ends(1, "does not match its digest");
    let swapping =
        scene.front(|request| request.is("GET", "/manifests/").then(|| reply(200, "", "{}")));
    let pinned = format!("pull {}/team/box@sha256:{}", swapping.host, "0".repeat(64));
    scene.user.try_run(&pinned).ends(1, "another manifest");
}

#[test]
fn a_large_blob_goes_in_pieces_that_outlast_a_failure_or_else_whole() {
    const PIECE: usize = 16 << 20;
    let mut scene = Scene::new();
    let sandbox = scene.vmm.create_with(json!({"memory_mib": 48}));
    sandbox.run("fill");
    scene.saved = Saved::persisted(&sandbox, SMALL, 2);
    let size = scene.saved.layer(&scene.vmm).metadata().unwrap().len() as usize;
    assert!(size > 2 * PIECE, "its layer has only {size} bytes");

    // The second piece is turned away. Or the reply to the first is lost, and this registry forgets it.
    for (failing, is_delivered) in [(2, false), (1, true)] {
        scene.registry = Registry::start();
        let host = scene.registry.host.clone();
        let mut pieces = 0;
        let front = scene.front(move |request| {
            pieces += usize::from(request.method == "PATCH");
            let fails = request.method == "PATCH" && pieces == failing;
            if fails && is_delivered {
                request.forward(&host);
            }
            fails.then(|| reply(503, "Retry-After: 0", ""))
        });
        scene.push(&front.host).ends(0, "");
        let requests = front.take();
        assert!(requests.iter().all(|request| request.body.len() <= PIECE));
        let pieces = requests.iter().filter(|request| request.method == "PATCH");
        assert_eq!(pieces.map(|request| request.body.len()).sum::<usize>(), size + PIECE);
        scene.pull(&scene.registry.host).ends(0, "");
    }

    scene.registry = Registry::start();
    let front = scene.front(|request| (request.method == "PATCH").then(|| reply(405, "", "")));
    scene.push(&front.host).ends(0, "");
    scene.pull(&scene.registry.host).ends(0, "");
}
