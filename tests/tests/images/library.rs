//! Replacing and removing images under sandboxes and snapshots, with the probe as the kernel.

use std::fs;

use crate::support::*;

/// Its disk is as large as its file, since the probe grows none.
fn import(user: &User, name: &str, mark: &str) -> Ran {
    let layout = Layout::of(&[Layer::new().file("mark", mark)], Value::Null);
    let ran = user.try_import(layout.path(), &format!("--name {name} --disk 128M --memory 32M"));
    ran.ends(0, "");
    ran
}

fn disks(user: &User) -> usize {
    user.files().iter().filter(|path| path.starts_with("disks/")).count()
}

fn golden_files(user: &User) -> usize {
    let all = fs::read_dir(user.home.join("cache/golden")).unwrap().map(|it| it.unwrap().path());
    all.filter(|path| path.extension() != Some("digest".as_ref())).count()
}

#[test]
fn a_disk_outlives_its_image_for_as_long_as_anything_lies_over_it() {
    let user = User::with_probe("a user's home");
    import(&user, "app", "1");
    user.run("up --image app --name old");
    user.run("checkpoint old --name kept --persist");
    user.run("rm old");
    import(&user, "app", "2").ends(0, "the old disk stays");
    user.run("up --image app --name running");
    import(&user, "app", "3");
    assert_eq!(disks(&user), 3);

    let removed = user.json("image rm app");
    assert!(number(&removed["freed_bytes"]) > 0 && removed["kept"].as_array().unwrap().len() == 2);
    assert_eq!((user.files().len(), golden_files(&user)), (2, 0));
    user.try_run("up --image app").ends(1, "no image");

    // With no monitor running, it is the store that needs them.
    user.run("down");
    assert_eq!(user.json("image prune")["freed_bytes"], 0);
    user.run("up --from kept --name revived");
    user.run("verify revived");
    user.run("verify running");

    user.run("rm running");
    user.try_run("image prune").ends(0, "lie over");
    assert_eq!(disks(&user), 1);
    user.run("rm revived kept");
    user.run("image prune");
    assert_eq!(user.files(), [""; 0]);
    assert_eq!(user.json("tree")["snapshots"], json!([]));
}

#[test]
fn an_imported_snapshot_outlives_the_image_whose_disk_it_found() {
    let sender = User::with_probe("sender");
    let user = User::with_probe("receiver");
    import(&sender, "theirs", "1");
    sender.run("up --image theirs --name box");
    sender.run("checkpoint box --name moved");
    let file = user.home.join("moved.tar");
    sender.run(&format!("export moved {} --no-base", file.display()));
    drop(sender);

    import(&user, "ours", "1");
    user.run(&format!("import {}", file.display()));
    user.run("down");
    // The store has pinned the disk, so the snapshot does not need this file.
    let disk = user.home.join("images").join(text(&user.description("ours")["rootfs"]));
    fs::remove_file(disk).unwrap();
    user.run("image rm ours");
    user.run("down");
    user.run("up --from moved --name box");
    user.run("verify box");
}

#[test]
fn a_shared_disk_goes_with_the_last_image_and_no_other_file_ever_does() {
    let user = user();
    import(&user, "one", "1");
    import(&user, "two", "1");
    let own = user.home.join("own.ext4");
    fs::write(&own, "the user's").unwrap();
    fs::write(user.home.join("images/own.json"), json!({"rootfs": own}).to_string()).unwrap();
    fs::write(user.home.join("images/broken.json"), "{").unwrap();
    assert!(user.run("image ls").contains("unusable: cannot read"));

    user.try_run("image rm one nowhere").ends(1, r#"no image "nowhere""#);
    user.try_run("image prune").ends(1, "broken.json");
    user.run("image rm one own broken");
    assert_eq!(user.disk("two").tree(), "/mark=1");
    user.run("image rm two");
    assert_eq!((user.files().len(), own.exists()), (0, true));
}

#[test]
fn a_build_whose_warm_up_fails_leaves_the_old_image_or_none() {
    let user = User::with_probe("home");
    import(&user, "base", "1");
    let before = (user.files(), user.description("base"));
    for name in ["new", "base"] {
        let failed = user.try_run(&format!("image build {name} --from base --warm nonsense"));
        failed.ends(1, "nonsense");
        assert_eq!((user.files(), user.description("base")), before);
    }
    user.try_run("image build new --from nowhere").ends(1, r#"no image "nowhere""#);
    user.try_run("image build new --copy nowhere:/x").ends(2, "No such file");
    assert_eq!(user.json("ls")["sandboxes"], json!([]));

    let golden = golden_files(&user);
    assert_eq!(user.json("image build new --from base --memory 64M")["memory_mib"], 64);
    assert_eq!((disks(&user), golden_files(&user)), (1, golden + 3));
}
