//! Volumes, and folders of the host.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use coppice_tests::{Ran, Sandbox, User, Value, Vmm, assert_refused, json, number, wait_until};
use rustix::process::Signal;

use crate::support::*;

fn monitor() -> Vmm {
    let vmm = Vmm::linux().flag("--store", "store").start();
    vmm.post("/v1/volumes", json!({"name": "data", "size_mib": 200}));
    vmm
}

fn with_data(read_only: bool) -> Value {
    let volume = json!({"name": "data", "path": "/my data", "read_only": read_only});
    json!({"memory_mib": MEMORY_MIB, "volumes": [volume], "cwd": "/my data"})
}

fn with_mount(folder: &Path) -> Value {
    json!({"memory_mib": MEMORY_MIB, "mounts": [{"folder": folder, "path": "/mnt/in"}]})
}

fn files_in(vmm: &Vmm, shelf: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(vmm.folder().join("store").join(shelf)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn random_file(path: &Path, mib: u64) {
    let mut command = Command::new("head");
    command
        .args(["-c", &format!("{mib}M"), "/dev/urandom"])
        .stdout(fs::File::create(path).unwrap());
    assert!(command.status().unwrap().success());
}

#[test]
fn a_volume_is_in_its_writers_transactions_and_outlives_it_and_a_killed_monitor() {
    let vmm = monitor();
    let writer = vmm.create_with(with_data(false));
    assert_eq!(writer.run("ls -A; echo lost >a"), "");
    writer.rollback();
    assert_eq!(writer.run("ls -A; echo one >a; sync"), "");
    assert!(writer.atomic("echo undone >a; sync; false").rolled_back);
    let fork = &writer.fork(1)[0];
    assert_eq!(fork.run("cat a; echo private >a; sync"), "one");
    fork.delete();
    for read_only in [true, false] {
        assert_refused(vmm.try_create(with_data(read_only)), "conflict", &writer.id);
    }
    assert_refused(
        vmm.try_request("DELETE", "/v1/volumes/data", Value::Null),
        "conflict",
        "in use",
    );
    writer.run("echo two >b");
    writer.suspend();
    let layers = files_in(&vmm, "layers").into_iter().map(|file| file.metadata().unwrap().len());
    assert_eq!(layers.filter(|&bytes| bytes > 8 << 20).count(), 1, "only the golden one is large");

    let id = writer.id.clone();
    vmm.signal(Signal::KILL);
    let vmm = vmm.stop().start();
    assert_eq!(vmm.get("/v1/volumes/data")["writer"], id);
    assert_eq!(vmm.sandbox(&id).run("cat a b; echo unsynced >c"), "one\ntwo");
    vmm.sandbox(&id).delete();
    vmm.signal(Signal::KILL);
    let vmm = vmm.stop().start();

    let readers = [(); 2].map(|()| vmm.create_with(with_data(true)));
    assert_refused(vmm.try_create(with_data(false)), "conflict", "reads");
    assert!(readers[0].attempt("echo >d").stderr.contains("Read-only"));
    assert_eq!(readers[1].run("cat *"), "one\ntwo\nunsynced");
    readers[1].assert_quiet_kernel();
    let [disk] = &files_in(&vmm, "disks")[..] else { panic!("an earlier disk has stayed") };
    let report = Ran::from(Command::new("/sbin/e2fsck").arg("-fn").arg(disk).output().unwrap());
    assert!(!report.ends(0, "").stdout.contains("? no"), "{}", report.stdout);

    readers.iter().for_each(Sandbox::delete);
    vmm.delete("/v1/volumes/data");
    wait_until("its disk to go", || files_in(&vmm, "disks").is_empty());
}

#[test]
fn a_volume_is_saved_however_its_writer_ends_and_travels_in_backups_and_exports() {
    let vmm = monitor();
    let user = User::of(&vmm);
    user.script("run --memory 256M --volume data:/v", "echo run >/v/a; exit 3").ends(3, "");

    let expiring = vmm.create_with(with_data(false));
    expiring.run("echo expired >b; umount -l \"$PWD\"; sleep 9999 >/dev/null 2>&1 &");
    vmm.request("PATCH", &expiring.path(), json!({"ttl_ms": 0}));
    wait_until("its end", || vmm.sandboxes().is_empty());

    let crashing = vmm.create_with(with_data(false));
    crashing.run("echo crashed >c");
    crashing.checkpoint_with(json!({"name": "saved"}));
    assert!(crashing.attempt("echo c >/proc/sysrq-trigger").guest_failure.is_some());
    // Only one thread saves it, and no other may answer as if nothing were lost.
    let mut clients = [vmm.connect(), vmm.connect()];
    for client in &mut clients {
        client.send("DELETE", &crashing.path(), None).unwrap();
    }
    let mut replies: Vec<_> = clients.iter_mut().map(|client| client.receive()).collect();
    // The second may come too late to find it.
    replies.retain(|reply| !reply.as_ref().is_err_and(|error| error.code() == Some("not_found")));
    assert!(!replies.is_empty());
    for reply in replies {
        assert_refused(reply, "state_lost", "may lack its latest writes");
    }
    assert_eq!(vmm.post("/v1/store/check", json!({}))["damage"], json!([]));

    let later = vmm.create_with(with_data(false));
    later.run("echo later >d");
    later.delete();
    let straying = vmm.create_with(with_data(false));
    straying.rollback_to("saved");
    assert_eq!(straying.info()["volumes"], json!([]));
    straying.run("echo of an earlier writer >d");
    straying.delete();

    let backup = vmm.folder().join("backup");
    vmm.post("/v1/store/backup", json!({"path": backup}));
    let restored = Vmm::linux().path_flag("--store", backup).start();
    assert_eq!(restored.create_with(with_data(true)).run("cat *"), "run\nexpired\ncrashed\nlater");
}

#[test]
#[ignore = "takes minutes in the lab"]
fn an_export_has_its_sandboxs_copy_of_a_volume() {
    let vmm = monitor();
    let writer = vmm.create_with(with_data(false));
    writer.run("echo synced >a; sync; echo cached >b");
    writer.checkpoint_with(json!({"name": "saved"}));
    let file = vmm.folder().join("saved.tar").display().to_string();
    User::of(&vmm).run(&format!("export saved {file}"));
    let other = Vmm::linux().flag("--store", "store").start();
    let user = User::of(&other);
    user.run(&format!("import {file}"));
    let read = "sync; echo 3 >/proc/sys/vm/drop_caches; cat '/my data'/*";
    assert_eq!(other.create_with(json!({"snapshot": "saved"})).run(read), "synced\ncached");
}

#[test]
fn a_mount_is_its_folder_as_it_was_and_no_sandbox_keeps_a_copy() {
    let vmm = Vmm::linux().flag("--store", "store").start();
    let folder = vmm.folder().join("in");
    fs::create_dir_all(folder.join("sub/empty")).unwrap();
    fs::write(folder.join("sub/.wh.run"), "#!/bin/sh\necho first\n").unwrap();
    fs::set_permissions(folder.join("sub/.wh.run"), fs::Permissions::from_mode(0o750)).unwrap();
    fs::hard_link(folder.join("sub/.wh.run"), folder.join("twin")).unwrap();
    symlink("/etc/hostname", folder.join("link")).unwrap();
    random_file(&folder.join("large"), 16);

    let [first, second] = [(); 2].map(|()| vmm.create_with(with_mount(&folder)));
    assert_eq!(files_in(&vmm, "disks").len(), 1);
    fs::write(folder.join("twin"), "#!/bin/sh\necho later\n").unwrap();
    let describe = "cd /mnt/in; ls -A . sub | xargs; stat -c '%a %h' twin; sub/.wh.run; cat link";
    let expected = format!(".: large link sub twin sub: .wh.run empty\n750 2\nfirst\n{}", first.id);
    assert_eq!(first.run(describe), expected);
    assert!(first.attempt("touch /mnt/in/new").stderr.contains("Read-only"));
    assert_eq!(vmm.create_with(with_mount(&folder)).run("/mnt/in/twin"), "later");

    let sum = Ran::from(Command::new("cksum").arg("large").current_dir(&folder).output().unwrap());
    assert_eq!(second.run("cd /mnt/in; cksum large"), sum.stdout.trim());
    let pages = second.checkpoint().pages;
    assert!(pages < 1024, "it keeps {pages} pages of the 4,096 that it has read");

    for (folder, cause) in [
        (vmm.folder(), "the store"),
        (&folder.join("twin"), "not a folder"),
        (Path::new("in"), "absolute"),
    ] {
        assert_refused(vmm.try_create(with_mount(folder)), "bad_request", cause);
    }
    for path in ["/", "mnt", "/run", "/proc/1", "/a/../dev", "/etc/passwd"] {
        let mut request = with_mount(&folder);
        request["mounts"][0]["path"] = path.into();
        assert_refused(vmm.try_create(request), "bad_request", path);
    }
    assert_eq!(vmm.sandboxes().len(), 3);
}

#[test]
#[ignore = "takes minutes in the lab"]
fn twenty_sandboxes_that_read_a_mount_of_1_gib_use_one_copy_of_it() {
    let vmm = Vmm::linux().flag("--store", "store").flag("--idle-suspend-ms", 0).start();
    // The lab's /tmp has room for only one copy.
    let folder = tempfile::tempdir_in(coppice_tests::folders::home().unwrap()).unwrap();
    let folder = folder.path();
    random_file(&folder.join("large"), 1024);
    let mut kept_pages = 0;
    for _ in 0..20 {
        let sandbox = vmm.create_with(with_mount(folder));
        assert!(sandbox.run("dd if=/mnt/in/large of=/dev/null bs=4M 2>&1").contains("1073741824"));
        kept_pages += sandbox.checkpoint().pages;
    }
    let usage = vmm.get("/v1/store");
    println!("20 sandboxes keep {kept_pages} pages in all: {usage}");
    assert_eq!(files_in(&vmm, "disks").len(), 1);
    assert!(number(&usage["data_bytes"]) < 1030 << 20 && kept_pages < 20 * 2048);
    wait_until("their memory to return", || {
        number(&vmm.get("/v1/store")["memory_bytes"]) < 512 << 20
    });
    println!("at rest: {}", vmm.get("/v1/store"));
}
