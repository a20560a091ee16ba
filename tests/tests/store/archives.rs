//! `export` and `import`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::support::*;

/// An export whose monitor, and base image, are gone.
struct Exported {
    saved: Saved,
    file: PathBuf,
    vmm: Vmm,
    user: User,
}

impl Exported {
    fn new(flags: &str) -> Self {
        let source = with_store().start();
        let vmm = add_store(Vmm::probe()).start();
        let sandbox = source.create();
        let user = user_of(&vmm);
        change(&sandbox, LARGE, 1);
        sandbox.checkpoint();
        change(&sandbox, SMALL, 2);
        let tags = json!({"name": "saved", "labels": {"a": "b"}});
        let saved = Saved { contents: contents(&sandbox), id: sandbox.checkpoint_with(tags).id };
        let file = user.home.join("saved.tar");
        let printed = user_of(&source).run(&format!("export saved {} {flags}", file.display()));
        assert_eq!(printed, saved.id);
        Self { saved, file, vmm, user }
    }

    /// Imports these bytes with 256 MiB of memory, and expects nothing to come of it.
    #[track_caller]
    fn refuses(&self, bytes: &[u8], cause: &str) {
        let file = self.user.home.join("offered.tar");
        fs::write(&file, bytes).unwrap();
        let import = self.user.command("");
        let mut limited = Command::new("prlimit");
        limited
            .arg(format!("--data={}", 256 * MIB))
            .arg(import.get_program())
            .arg("import")
            .arg(file);
        limited.envs(import.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ran::from(limited.output().unwrap()).ends(1, "offered.tar").ends(1, cause);
        assert!(self.vmm.snapshots().is_empty());
        assert!(files(&self.user.home.join("bases")).is_empty());
    }
}

type Members = BTreeMap<String, Vec<u8>>;

fn members(file: &Path) -> Members {
    let mut archive = tar::Archive::new(fs::File::open(file).unwrap());
    let read = |mut entry: tar::Entry<_>| {
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    archive.entries().unwrap().map(|entry| read(entry.unwrap())).collect()
}

/// A header that may say anything.
fn header(name: &str, kind: EntryType, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn pack(members: &Members) -> Vec<u8> {
    let mut tar = Vec::new();
    for (name, bytes) in members {
        tar.extend(header(name, EntryType::Regular, bytes.len() as u64).iter().chain(bytes));
        tar.resize(tar.len().next_multiple_of(512), 0);
    }
    [tar, vec![0; 1024]].concat()
}

fn add_blob(members: &mut Members, descriptor: &mut Value, bytes: Vec<u8>) {
    let hex = format!("{:x}", Sha256::digest(&bytes));
    descriptor["digest"] = json!(format!("sha256:{hex}"));
    descriptor["size"] = json!(bytes.len());
    members.insert(format!("blobs/sha256/{hex}"), bytes);
}

/// An archive whose digests are all in order, after `edit` has had its way with the manifest.
fn forged(file: &Path, edit: impl FnOnce(&mut Members, &mut Value)) -> Vec<u8> {
    let mut members = members(file);
    let mut index: Value = serde_json::from_slice(&members["index.json"]).unwrap();
    let name = text(&index["manifests"][0]["digest"]).replace("sha256:", "blobs/sha256/");
    let mut manifest = serde_json::from_slice(&members[&name]).unwrap();
    edit(&mut members, &mut manifest);
    add_blob(&mut members, &mut index["manifests"][0], manifest.to_string().into());
    members.insert("index.json".into(), index.to_string().into());
    pack(&members)
}

#[test]
fn an_export_is_all_that_an_empty_host_needs() {
    let Exported { saved, file, vmm, user } = Exported::new("");
    let found = file.metadata().unwrap();
    assert!(found.len() < (LARGE + SMALL) * STORED_PAGE, "{found:?}");
    assert_eq!(found.mode() & 0o077, 0);
    let import = format!("import {}", file.display());
    assert_eq!(user.run(&import), saved.id);
    let snapshot = vmm.get("/v1/snapshots/saved");
    assert_eq!((&snapshot["labels"], &snapshot["durable"]), (&json!({"a": "b"}), &json!(true)));
    let base = files(&user.home.join("bases"))[0].metadata().unwrap();
    assert!(base.len() == 64 * MIB && base.blocks() < 100, "{base:?}");

    let vmm = vmm.stop().start();
    saved.check(&vmm);
    let again = user.json(&import);
    assert_eq!((&again["id"], &again["moved"]), (&json!(saved.id), &json!(0)));

    // It can go on from here, and the same snapshot makes the same file.
    let onward = user.home.join("onward.tar");
    user.run(&format!("export saved {}", onward.display()));
    assert!(fs::read(onward).unwrap() == fs::read(file).unwrap());
}

#[test]
fn an_export_with_no_base_needs_a_host_that_has_the_image() {
    let exported = Exported::new("--no-base");
    exported.refuses(&fs::read(&exported.file).unwrap(), "drive.img");
    let vmm = with_store().start();
    user_of(&vmm).run(&format!("import {} --name other", exported.file.display()));
    assert_eq!(vmm.get("/v1/snapshots/other")["id"], exported.saved.id);
    exported.saved.check(&vmm);
}

#[test]
fn an_import_needs_a_home_only_for_a_base_image_that_the_monitor_lacks() {
    let Exported { saved, file, vmm: bare, user: _user } = Exported::new("");
    let import = |vmm: &Vmm| {
        let mut import = User::of(vmm).command("import");
        import.env_clear().env("COPPICE_SOCKET", vmm.socket());
        Ran::from(import.arg(&file).output().unwrap())
    };
    import(&bare).ends(1, "set COPPICE_HOME or HOME");
    let stocked = with_store().start();
    import(&stocked).ends(0, "");
    saved.check(&stocked);
}

#[test]
fn an_archive_that_tar_has_packed_anew_still_imports_and_starts_a_monitor() {
    let exported = Exported::new("");
    let user = User::with_probe("home");
    let script = r#"mkdir out; tar -xf "$0" -C out; tar --format=pax -cf "it's -new" -C out ."#;
    let mut repack = Command::new("sh");
    repack.args(["-ec", script]).arg(&exported.file).current_dir(&user.home);
    Ran::from(repack.output().unwrap()).ends(0, "");
    let import = user.command("import").arg("it's -new").current_dir(&user.home).output();
    Ran::from(import.unwrap()).ends(0, "");
    assert_eq!(user.run("run --from saved -- read 0"), "2");
}

#[test]
fn a_failed_export_leaves_what_was_there() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), SMALL, 1);
    let user = user_of(&vmm);
    let file = user.home.join("old.tar");
    let pipe = user.home.join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    user.try_run(&format!("export {} {}", saved.id, pipe.display())).ends(1, "regular file");
    user.try_run("import /dev/zero").ends(1, "regular file");

    fs::write(&file, "old").unwrap();
    user.try_run(&format!("export nothing {}", file.display())).ends(1, "nothing");
    let layer = saved.layer(&vmm);
    let bytes = fs::read(&layer).unwrap();
    fs::write(&layer, flipped(&bytes, bytes.len() / 2)).unwrap();
    user.try_run(&format!("export {} {}", saved.id, file.display())).ends(1, name_of(&layer));
    assert_eq!(fs::read(&file).unwrap(), b"old");
    assert_eq!(files(&user.home), [file, pipe]);
}

#[test]
fn an_export_that_is_cut_or_has_a_flipped_bit_is_refused_by_name() {
    let exported = Exported::new("");
    let sound = fs::read(&exported.file).unwrap();
    let mut rng = Rng(1);
    for (name, bytes) in members(&exported.file) {
        let cause = name.rsplit('/').next().unwrap();
        let end = bytes.len() - 1;
        let anywhere = rng.below(bytes.len() as u64) as usize;
        for damaged in [bytes[..end].to_vec(), flipped(&bytes, 0), flipped(&bytes, anywhere)] {
            let mut members = members(&exported.file);
            members.insert(name.clone(), damaged);
            // The index can be wrong in ways that only its manifest shows.
            exported.refuses(&pack(&members), if cause == "index.json" { "" } else { cause });
        }
    }
    let end = sound.len();
    for length in [0, 100, 512, 1024, end / 2, end - 1024, end - 1] {
        exported.refuses(&sound[..length], "cut short");
    }
    // Headers, padding and the index lie near the two ends.
    for _ in 0..rounds(100, 8) {
        exported.refuses(&flipped(&sound, rng.below(1600) as usize), "");
        exported.refuses(&flipped(&sound, end - 1 - rng.below(2600) as usize), "");
    }
    exported.user.run(&format!("import {}", exported.file.display()));
    exported.saved.check(&exported.vmm);
}

#[test]
fn absurd_sizes_bombs_and_paths_outside_are_refused() {
    let exported = Exported::new("");
    let sound = fs::read(&exported.file).unwrap();
    let outside = exported.user.home.join("outside");
    for (name, kind, size, cause) in [
        ("index.json", EntryType::Regular, 1 << 62, "claims a size"),
        ("././@LongLink", EntryType::GNULongName, 1 << 40, "claims a size"),
        ("../outside", EntryType::Regular, 0, "../outside"),
        ("blobs/sha256/../../../outside", EntryType::Regular, 0, "outside"),
        (outside.to_str().unwrap(), EntryType::Regular, 0, "outside"),
        ("index.json", EntryType::Symlink, 0, "index.json"),
        ("index.json", EntryType::GNUSparse, 0, "index.json"),
    ] {
        exported.refuses(&[&header(name, kind, size)[..], &sound].concat(), cause);
    }
    exported.refuses(&header("blobs", EntryType::Directory, 0).repeat(60_000), "members");

    for (field, value, cause) in [
        ("/layers/1/size", json!(u64::MAX), "claimed size"),
        ("/layers/1/digest", json!("sha256:../../outside"), "digest"),
        ("/layers/0/annotations/coppice.id", json!("../outside"), "coppice.id"),
        ("/layers/1/annotations/coppice.id", json!("../outside"), "coppice.id"),
        ("/layers/0/annotations/coppice.id", json!("0".repeat(64)), "with the digest"),
        ("/config/mediaType", json!("application/vnd.oci.image.config.v1+json"), "not a snapshot"),
    ] {
        let edit = |_: &mut _, manifest: &mut Value| *manifest.pointer_mut(field).unwrap() = value;
        exported.refuses(&forged(&exported.file, edit), cause);
    }

    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    // An LZ4 block of one byte, and a match that repeats it for 200 MiB.
    let bomb = [&[0x1F, 1, 1, 0][..], &[0xFF; 800_000], &[0, 0]].concat();
    for (field, blob, cause) in [
        ("/layers/0", words(&[1 << 60, 1 << 60]), "over 1 TiB"),
        ("/layers/0", words(&[MIB, 0, 1 << 50]), "too long"),
        ("/layers/0", words(&[MIB, u64::MAX - 1, 1]), "out of place"),
        ("/layers/0", [words(&[1 << 30, 0, bomb.len() as u64]), bomb].concat(), "decompress"),
        ("/layers/0", words(&[1 << 40, 1 << 40]), ""),
        ("/config", vec![b' '; 5 << 20], "over 4 MiB"),
        ("/config", br#"{"id": "../../outside"}"#.to_vec(), "not an id"),
    ] {
        let edit = |members: &mut _, manifest: &mut Value| {
            add_blob(members, manifest.pointer_mut(field).unwrap(), blob);
        };
        exported.refuses(&forged(&exported.file, edit), cause);
    }
    assert!(!outside.exists() && !exported.vmm.folder().join("outside").exists());
    assert!(exported.vmm.usage().resident_bytes < 64 * MIB);
}

#[test]
fn an_import_relies_on_no_base_image_that_another_may_yet_take_back() {
    let Exported { file, user, vmm: _vmm, .. } = Exported::new("");
    let import = format!("import {}", file.display());
    user.run(&import);
    let other = fs::File::open(user.home.join("bases")).unwrap();
    other.lock().unwrap();
    let mut ours = user.command(&import).spawn().unwrap();
    std::thread::sleep(scaled(0.5));
    assert_eq!(ours.try_wait().unwrap(), None);
    other.unlock().unwrap();
    assert!(ours.wait().unwrap().success());
}

#[test]
fn imports_of_one_file_at_the_same_time_all_succeed() {
    let Exported { saved, file, vmm, user } = Exported::new("");
    for _ in 0..rounds(10, 2) {
        let start = || user.command("import").arg(&file).spawn().unwrap();
        for import in [(); 6].map(|()| start()) {
            let imported = Ran::from(import.wait_with_output().unwrap());
            assert_eq!(imported.ends(0, "").stdout.trim(), saved.id);
        }
        saved.check(&vmm);
        vmm.delete(&saved.route());
        wait_until("its layers to go", || files(&vmm.folder().join("store/layers")).is_empty());
    }
    assert!(files(&vmm.folder().join("store/tmp")).is_empty());
}

#[test]
fn an_export_may_arrive_compressed_or_through_a_pipe() {
    let exported = Exported::new("");
    exported.refuses(&[&b"\xfd7zXZ\0"[..], &[7; 2000]].concat(), "compressed with xz");
    let Exported { saved, file, vmm, user } = exported;
    let plain = fs::read(&file).unwrap();
    Ran::from(Command::new("gzip").arg(&file).output().unwrap()).ends(0, "");
    let zipped = file.with_extension("tar.gz");
    for (source, input) in [
        (zipped.to_str().unwrap(), Vec::new()),
        ("-", fs::read(&zipped).unwrap()),
        ("/dev/stdin", plain),
    ] {
        Ran::from(user.feed(&format!("import {source}"), &input)).ends(0, "");
        saved.check(&vmm);
        vmm.delete(&saved.route());
    }
}
