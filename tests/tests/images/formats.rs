//! The files that `image import` takes.

use std::fs;

use crate::support::*;

const DOCKER: &str = "application/vnd.docker";

fn marked(mark: &str) -> [Layer; 1] {
    [Layer::new().file("mark", mark)]
}

/// An index of Docker's kind, in which only one manifest is for us. That has a layer of each
/// compression, and makes [`TREE`].
pub fn multi_platform(layout: &Layout) -> Value {
    let layers = ["gzip", "plain", "zstd"].map(|name| Layer::new().file(name, name));
    let halves = |program, layer: &Layer| {
        [&layer.0[..600], &layer.0[600..]].map(|half| compress(program, half))
    };
    let skipped = b"\x50\x2a\x4d\x18\x03\0\0\0abc";
    let blobs = [
        (format!("{DOCKER}.image.rootfs.diff.tar.gzip"), halves("gzip", &layers[0]).concat()),
        (TAR.into(), layers[1].0.clone()),
        (
            format!("{TAR}+zstd"),
            [halves("zstd", &layers[2]).join(&skipped[..]), skipped.into()].concat(),
        ),
    ];
    let settings = config(&layers, Value::Null).to_string();
    let ours = json!({
        "config": layout.blob(&format!("{DOCKER}.container.image.v1+json"), settings),
        "layers": blobs.map(|(kind, bytes)| layout.blob(&kind, bytes)),
    });
    let ours = layout.document(&format!("{DOCKER}.distribution.manifest.v2+json"), ours);
    let other = |mark| layout.image(&marked(mark), &config(&marked(mark), Value::Null));
    let manifests = [
        (other("arm"), json!({"os": "linux", "architecture": "arm64"})),
        (other("windows"), json!({"os": "windows", "architecture": "amd64"})),
        (other("attestation"), json!({"os": "unknown", "architecture": "unknown"})),
        (other("newer"), json!({"os": "linux", "architecture": "amd64", "variant": "v4"})),
        (ours, json!({"os": "linux", "architecture": "amd64"})),
    ];
    let manifests = manifests.map(|(mut descriptor, platform)| {
        descriptor["platform"] = platform;
        descriptor
    });
    layout.document(
        &format!("{DOCKER}.distribution.manifest.list.v2+json"),
        json!({"manifests": manifests}),
    )
}

pub const TREE: &str = "/gzip=gzip /plain=plain /zstd=zstd";

#[test]
fn h4_the_platforms_image_is_read_from_a_folder_an_archive_or_a_pipe_in_any_compression() {
    let layout = Layout::empty();
    layout.list(&[multi_platform(&layout)]);
    let tar = Layer::of_folder(layout.path(), "").0;
    let files = [
        ("a.tar.gz", compress("gzip", &tar)),
        ("a.tar.zst", compress("zstd", &tar)),
        ("a.tar", tar),
    ];
    for (name, bytes) in files {
        let piping = user();
        let user = user();
        fs::write(user.home.join(name), &bytes).unwrap();
        assert_eq!(user.try_import(&user.home.join(name), "").ends(0, "").stdout, "a\n");
        assert_eq!(user.disk("a").tree(), TREE);
        Ran::from(piping.feed("image import - --name b", &bytes)).ends(0, "");
        assert_eq!(piping.disk("b").tree(), TREE);
    }
    let user = user();
    user.try_import(layout.path(), "--name c").ends(0, "");
    assert_eq!(user.disk("c").tree(), TREE);
}

#[test]
fn docker_save_is_read_in_its_old_form_and_its_new() {
    let layers =
        [Layer::new().file("a", "1"), Layer::new().file("a", "2"), Layer::new().file("a", "1")];
    let first = config(&layers, Value::Null).to_string();
    let second = config(&layers[..2], Value::Null).to_string();
    let named = |config: &str| format!("{}.json", &digest(config.as_bytes())[7..]);
    let listed = json!([
        {"Config": named(&first), "RepoTags": ["app:v1", "app:latest"], "Layers": ["1/layer.tar", "2/layer.tar", "3/layer.tar"]},
        {"Config": named(&second), "RepoTags": ["x.example/team/app:v2"], "Layers": ["1/layer.tar", "2/layer.tar"]},
    ]);
    let old = Layer::new()
        .symlink("3/layer.tar", "../1/layer.tar")
        .file("1/layer.tar", &layers[0].0)
        .file("2/layer.tar", compress("gzip", &layers[1].0))
        .file(named(&first), &first)
        .file(named(&second), &second)
        .file("manifest.json", format!("\u{feff}{listed}\r\n"));
    let user = user();
    let path = user.home.join("saved.tar");
    fs::write(&path, old.0).unwrap();
    user.try_import(&path, "").ends(1, r#"--ref: {"app:v1", "x.example/team/app:v2"}"#);
    user.try_import(&path, "--ref other").ends(1, r#"no image "other""#);
    assert_eq!(user.try_import(&path, "--ref app").ends(0, "").stdout, "app\n");
    assert_eq!(user.try_import(&path, "--ref app:v2").ends(0, "").stdout, "app-v2\n");
    assert_eq!(["app", "app-v2"].map(|name| user.disk(name).tree()), ["/a=1", "/a=2"]);

    let layout = Layout::empty();
    let layers = marked("new");
    let settings = config(&layers, Value::Null);
    layout.list(&[layout.image(&layers, &settings)]);
    let blob = |bytes: &[u8]| format!("blobs/{}", digest(bytes).replace(':', "/"));
    let listed = json!([{"Config": blob(settings.to_string().as_bytes()), "RepoTags": ["new:3"], "Layers": [blob(&layers[0].0)]}]);
    fs::write(layout.path().join("manifest.json"), listed.to_string()).unwrap();
    fs::write(&path, compress("gzip", &Layer::of_folder(layout.path(), "").0)).unwrap();
    assert_eq!(user.try_import(&path, "").ends(0, "").stdout, "new-3\n");
    assert_eq!(user.disk("new-3").tree(), "/mark=new");
}

#[test]
fn an_images_settings_are_kept_and_flags_go_over_them() {
    let settings = json!({"Env": ["A=1=2", "B=", "junk"], "WorkingDir": "/srv/app", "User": "app:staff", "Cmd": null});
    let user = user();
    let layout = Layout::of(&marked("x"), settings);
    user.try_import(layout.path(), "--name plain").ends(0, "");
    let plain = user.description("plain");
    assert_eq!(plain["env"], json!({"A": "1=2", "B": ""}));
    assert_eq!((&plain["cwd"], &plain["user"]), (&json!("/srv/app"), &json!("app:staff")));
    assert_eq!(user.disk("plain").tree(), "/mark=x /srv/ /srv/app/");

    let flags = "--name set --cpus 2 --memory 1G --disk 20G -e B=3 --workdir sub --user root";
    user.try_import(layout.path(), flags).ends(0, "");
    let set = user.description("set");
    assert_eq!(set["env"], json!({"A": "1=2", "B": "3"}));
    assert_eq!((&set["cwd"], &set["user"]), (&json!("/srv/app/sub"), &json!("root")));
    let shape =
        |image: &Value| ["vcpus", "memory_mib", "disk_mib"].map(|field| number(&image[field]));
    let listed = user.json("image ls");
    assert_eq!(
        [0, 1].map(|index| shape(&listed["images"][index])),
        [[1, 512, 8192], [2, 1024, 20480]]
    );
    assert!(user.run("image ls").lines().nth(2).unwrap().contains("20 GiB"));
    user.try_import(layout.path(), "--name small --disk 100M").ends(1, "at least 128 MiB");
}

#[test]
fn a_damaged_or_foreign_image_is_refused_with_the_cause_and_leaves_nothing() {
    let user = user();
    let layers = marked("x");
    let sound = config(&layers, Value::Null);
    let refused = |cause: &str, make: &dyn Fn(&Layout) -> Value| {
        let layout = Layout::empty();
        layout.list(&[make(&layout)]);
        user.try_import(layout.path(), "--name x").ends(1, cause);
    };
    refused("does not match its diff_id", &|layout| layout.image(&marked("y"), &sound));
    refused("does not match its digest", &|layout| {
        let image = layout.image(&layers, &sound);
        let other = sound.to_string().replace("null", "{  }");
        fs::write(layout.blob_path(&digest(sound.to_string().as_bytes())), other).unwrap();
        image
    });
    refused("No such file", &|layout| {
        let image = layout.image(&layers, &sound);
        fs::remove_file(layout.blob_path(&digest(&layers[0].0))).unwrap();
        image
    });
    refused("has 0 layers, and its config 1", &|layout| layout.image(&[], &sound));
    refused("it is for linux/arm64", &|layout| {
        layout.image(&[], &json!({"architecture": "arm64", "rootfs": {}}))
    });
    refused(r#"only for {"linux/s390x"}"#, &|layout| {
        let mut image = layout.image(&layers, &sound);
        image["platform"] = json!({"os": "linux", "architecture": "s390x"});
        layout.document(INDEX, json!({"manifests": [image]}))
    });
    refused("use `coppice pull`", &|layout| {
        let config = layout.blob("application/vnd.coppice.snapshot.v1+json", "{}");
        layout.document(MANIFEST, json!({"config": config}))
    });
    Ran::from(user.feed("image import - --name x", &layers[0].0)).ends(1, "no index.json");
    Ran::from(user.feed("image import - --name x", &layers[0].0[..512])).ends(1, "cut short");
    for name in ["default", "../x", "sb-1"] {
        user.try_import(&user.home, &format!("--name {name}")).ends(2, name);
    }
    assert_eq!(user.files(), [""; 0]);
}
