//! Volumes and secrets as the store keeps them. The Linux suites put them to use.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn the_command_keeps_volumes_and_secrets_through_a_crash_and_shows_no_value() {
    let vmm = with_store().start();
    let user = User::of(&vmm);
    assert_eq!(user.run("volume create data --size 1G"), "data");
    user.try_run("volume create data").ends(1, "already a volume");
    user.try_run("volume create ../data").ends(1, "cannot be a name");
    user.try_run("volume create huge --size 2048G").ends(1, "1048576 MiB");
    user.try_run("up --volume data:/data").ends(1, "room for 0 more");
    user.try_run("up --volume ./data:/data").ends(2, "use --mount");
    let set =
        |value: &str| Ran::from(user.feed("secret set KEY --host a.example", value.as_bytes()));
    set("\u{feff}sk-first\r\n").ends(0, "");
    assert!(!set("sk-one\nsk-two").ends(1, "one line").stderr.contains("sk-"));
    user.try_run("up --secret OTHER").ends(1, "no secret");

    vmm.signal(Signal::KILL);
    let vmm = vmm.stop().start();
    assert_eq!(user.json("volume ls")["volumes"][0]["size_mib"], 1024);
    let listed = json!({"name": "KEY", "hosts": ["a.example"], "placeholder": "coppice-secret-KEY-placeholder"});
    assert_eq!(user.json("secret ls"), json!({"secrets": [listed]}));
    let backup = vmm.folder().join("backup");
    vmm.post("/v1/store/backup", json!({"path": backup}));
    let kept: Vec<_> = files(&backup.join("secrets"));
    assert_eq!(kept.iter().map(|file| name_of(file)).collect::<Vec<_>>(), ["authority.key"]);

    user.run("secret rm KEY");
    user.run("volume rm data");
    user.try_run("volume rm data").ends(1, "no volume");
    assert_eq!(user.json("secret ls"), json!({"secrets": []}));
    assert_eq!(user.json("df")["data_bytes"], 0);
}

#[test]
fn a_damaged_volume_is_named_and_is_neither_replaced_nor_collected() {
    let vmm = with_store().start();
    vmm.post("/v1/volumes", json!({"name": "data"}));
    let store = vmm.folder().join("store");
    let record = store.join("volumes/data.record");
    let whole = fs::read(&record).unwrap();
    let stopped = vmm.stop();
    replace(&record, &flipped(&whole, whole.len() / 2));

    let vmm = stopped.start();
    assert!(vmm.post("/v1/store/check", json!({}))["damage"].to_string().contains("data"));
    assert_refused(
        vmm.try_request("POST", "/v1/volumes", json!({"name": "data"})),
        "conflict",
        "data",
    );
    vmm.post("/v1/volumes", json!({"name": "other", "size_mib": 1}));
    vmm.delete("/v1/volumes/other");
    assert_eq!(files(&store.join("disks")).len(), 1);
    let stopped = vmm.stop();
    replace(&record, &whole);
    let vmm = stopped.start();
    assert_eq!(vmm.get("/v1/volumes/data")["size_mib"], 8192);
    assert_eq!(vmm.post("/v1/store/check", json!({}))["damage"], json!([]));
}
