//! `image pull`, from a real registry on loopback.

use crate::formats::{TREE, multi_platform};
use crate::front::{Front, reply};
use crate::registry::Registry;
use crate::support::*;

#[test]
fn h4_the_platforms_image_is_pulled_by_tag_or_digest_and_its_layers_only_once() {
    let registry = Registry::start();
    let layout = Layout::empty();
    let user = user();
    let index = multi_platform(&layout);
    layout.push(&index, &registry.host, "team/app", "v1");
    let host = registry.host.clone();
    let front = Front::start(move |request| request.forward(&host));
    let blobs = || front.take().iter().filter(|request| request.is("GET", "/blobs/")).count();

    let pulled = user.json(&format!("image pull {}/team/app:v1", front.host));
    assert_eq!((&pulled["name"], &pulled["disk_mib"]), (&json!("app-v1"), &json!(8192)));
    assert_eq!((user.disk("app-v1").tree(), blobs()), (TREE.into(), 4));

    let pinned =
        user.run(&format!("image pull {}/team/app@{}", front.host, text(&index["digest"])));
    assert_eq!((user.disk(&pinned).0, blobs()), (user.disk("app-v1").0, 1));
    user.run(&format!("image pull {}/team/app:v1 --memory 2G --disk 9G", front.host));
    let again = user.json(&format!("image pull {}/team/app:v1", front.host));
    assert_eq!([&again["memory_mib"], &again["disk_mib"]], [2048, 9216]);
    user.try_run(&format!("image pull {}/team/app:v1", registry.host)).ends(1, "another source");
    user.try_run(&format!("image pull {}/team/app:v2", registry.host)).ends(1, "404");
}

#[test]
fn a_pull_gets_a_token_and_starts_a_cut_layer_again() {
    let registry = Registry::start();
    let layout = Layout::empty();
    let user = user();
    let contents = noise(1, 3 << 20);
    let layers = [Layer::new().file("a", &contents), Layer::new().file("b", &contents)];
    let blobs = [("gzip", &layers[0]), ("zstd", &layers[1])].map(|(program, layer)| {
        layout.blob(&format!("{TAR}+{program}"), compress(program, &layer.0))
    });
    let config = layout.blob(CONFIG, config(&layers, Value::Null).to_string());
    let image = layout.document(MANIFEST, json!({"config": config, "layers": blobs}));
    layout.push(&image, &registry.host, "app", "latest");

    let host = registry.host.clone();
    let mut cut = false;
    let front = Front::start(move |request| {
        if request.is("GET", "/token?scope=repository%3Aapp%3Apull") {
            return reply(200, "", r#"{"token": "t"}"#);
        } else if request.header("authorization") != "Bearer t" {
            return reply(401, r#"WWW-Authenticate: Bearer realm="/token""#, "");
        }
        let mut whole = request.forward(&host);
        cut = !cut && whole.len() > 2 << 20;
        whole.truncate(if cut { 2 << 20 } else { usize::MAX });
        whole
    });
    let pulled = user.with("DOCKER_CONFIG", layout.path());
    let ran = pulled.try_run(&format!("image pull {}/app", front.host));
    assert_eq!(ran.ends(0, "").stderr.matches("trying again").count(), 2);

    let unbroken = self::user();
    unbroken.run(&format!("image pull {}/app", registry.host));
    let disks = [&pulled, &unbroken].map(|user| user.disk("app"));
    assert!(disks[0].read("/a") == contents && disks[0].read("/b") == contents);
    filter(std::process::Command::new("cmp").args(disks.map(|disk| disk.0)), b"");
}
