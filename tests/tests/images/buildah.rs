//! The Dockerfiles in `buildah/` give the same image as Buildah makes of them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::dockerfiles::{base, build, context, user_with};
use crate::linux::TURN;
use crate::support::*;

/// What init, or a container's runtime, makes in every root that it starts in.
const RUNTIMES: [&str; 10] = [
    "/dev",
    "/proc",
    "/sys",
    "/run",
    "/lost+found",
    "/etc/.coppice",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/machine-id",
];

fn buildah(storage: &Path, words: &[&str]) -> String {
    let mut buildah = Command::new("buildah");
    buildah
        .current_dir(storage)
        .arg("--root")
        .arg(storage.join("root"))
        .arg("--runroot")
        .arg(storage.join("run"));
    let output = filter(buildah.arg("--storage-driver=vfs").args(words), b"");
    String::from_utf8(output).unwrap().trim().into()
}

/// A line for each setting, and for each file with its mode, owner and contents.
fn facts(user: &User, image: &str) -> BTreeSet<String> {
    let description = user.description(image);
    let settings = ["env", "cwd", "user", "entrypoint", "cmd", "shell"];
    let is_set = |name: &&str| ![Value::Null, json!([])].contains(&description[name]);
    let setting = |name| format!("{name} {}", description[name]);
    let mut facts: BTreeSet<_> = settings.into_iter().filter(is_set).map(setting).collect();
    let disk = user.disk(image);
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        for entry in disk.list(&folder) {
            let path = format!("{folder}/{}", entry.name);
            if [".", ".."].contains(&&*entry.name) || RUNTIMES.contains(&&*path) {
                continue;
            }
            let contents = match entry.mode >> 12 {
                0o04 => {
                    folders.push(path.clone());
                    String::new()
                }
                0o12 => disk.ask(&format!("stat \"{path}\"")).lines().last().unwrap().into(),
                _ => digest(&disk.read(&path)),
            };
            facts.insert(format!("{path} {:o} {:?} {contents}", entry.mode, entry.owner));
        }
    }
    facts
}

#[test]
#[ignore = "takes minutes in the lab"]
fn dockerfiles_give_the_same_files_owners_modes_and_settings_as_with_buildah() {
    let _turn = TURN.lock();
    let base = base();
    let user = user_with(&base);
    let storage = tempfile::tempdir().unwrap();
    let storage = storage.path();
    // A folder's path would become the image's name, which can have no capitals.
    let saved = storage.join("saved.tar");
    fs::write(&saved, Layer::of_folder(base.path(), "").0).unwrap();
    let id = buildah(storage, &["pull", "--quiet", "oci-archive:saved.tar"]);
    buildah(storage, &["tag", &id, "base"]);

    let context = context();
    let files = fs::read_dir(checkout().join("tests/tests/images/buildah")).unwrap();
    let files: BTreeSet<_> = files.map(|file| file.unwrap().path()).collect();
    assert!(files.len() >= 10);
    let mut differences = Vec::new();
    for file in files {
        let name = file.file_stem().unwrap().display();
        let argument = "--build-arg=GIVEN=given";
        build(&user, context.path(), &fs::read_to_string(&file).unwrap(), argument).ends(0, "");
        let flags = "build --isolation=chroot --pull-never --format=docker --tag=theirs";
        let words = flags.split(' ').chain([argument, context.path().to_str().unwrap()]);
        buildah(storage, &words.collect::<Vec<_>>());
        fs::remove_file(&saved).unwrap();
        buildah(
            storage,
            &["push", "--quiet", "theirs", &format!("docker-archive:{}", saved.display())],
        );
        user.try_import(&saved, "--name theirs").ends(0, "");

        let ours = facts(&user, "built");
        let theirs = facts(&user, "theirs");
        differences
            .extend(ours.difference(&theirs).map(|it| format!("{name}: only ours has {it}")));
        differences.extend(theirs.difference(&ours).map(|it| format!("{name}: ours lacks {it}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
