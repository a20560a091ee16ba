//! Drives of every kind: odd files, overlays, replacement and vhost-user.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};

use crate::support::*;
use crate::virtio::{BLOCK, INTERRUPTS};

fn boot_with(vmm: &Vmm, mut drive: Value) -> Sandbox<'_> {
    configure_default(vmm);
    drive["drive_id"] = "d".into();
    vmm.put("/drives/d", drive);
    start_default(vmm)
}

fn sectors(sandbox: &Sandbox) -> u64 {
    ask(sandbox, &format!("register {BLOCK} 0x100"))
}

fn refuses(sandbox: &Sandbox, command: &str) -> bool {
    sandbox.exec(json!({"command": command})).exit_code == 2
}

fn sector(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(64)
}

/// Runs its command when dropped.
struct Undo(Command);

impl Drop for Undo {
    fn drop(&mut self) {
        let _ = self.0.status();
    }
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn a_drive_has_the_whole_sectors_of_its_file_however_few_and_may_be_read_only() {
    for (bytes, read_only, copy_on_write) in [
        (0, false, false),
        (0, false, true),
        (511, true, false),
        (1300, false, false),
        (1300, false, true),
        (1300, true, false),
    ] {
        let vmm = Vmm::probe().start();
        let file = vmm.folder().join("odd.img");
        fs::write(&file, vec![1; bytes]).unwrap();
        let drive = json!({"path_on_host": file, "is_read_only": read_only, "copy_on_write": copy_on_write});
        let sandbox = boot_with(&vmm, drive);
        let whole = bytes as u64 / 512;
        assert_eq!(sectors(&sandbox), whole);
        assert!(
            refuses(&sandbox, &format!("read {whole}"))
                && refuses(&sandbox, &format!("write {whole} 7"))
        );
        let writable = whole > 0 && !read_only;
        assert_eq!(!refuses(&sandbox, "write 1 7"), writable);
        let mut expected = vec![1; bytes];
        if writable && !copy_on_write {
            expected[512..1024].copy_from_slice(&sector(7));
        }
        assert_eq!(fs::read(&file).unwrap(), expected);
    }
}

#[test]
#[ignore = "needs root, for a loop device"]
fn a_drive_can_be_a_block_device() {
    let vmm = with_drive().start();
    let file = vmm.folder().join("drive.img");
    let attached = Command::new("losetup").args(["--find", "--show"]).arg(file).output().unwrap();
    assert!(attached.status.success(), "{attached:?}");
    let device = String::from_utf8(attached.stdout).unwrap().trim().to_owned();
    let mut detach = Undo(Command::new("losetup"));
    detach.0.args(["--detach", &device]);
    let sandbox = boot_with(&vmm, json!({"path_on_host": device}));
    assert_eq!(
        (sectors(&sandbox), ask(&sandbox, "write 0 7; read 9")),
        (SECTORS, original_sector(9))
    );
    assert_eq!(fs::read(&device).unwrap()[..512], sector(7));
}

#[test]
fn cow_drives_lets_an_ordinary_drive_be_checkpointed_and_exported_with_its_writes() {
    let vmm = with_drive().switch("--cow-drives").start();
    let sandbox = boot_with(&vmm, json!({"path_on_host": "drive.img", "is_read_only": false}));
    sandbox.run("write 3 7");
    sandbox.checkpoint();
    sandbox.run("write 4 8");
    sandbox.rollback();
    sandbox.run("write 255 9");
    let export =
        |drive, path| sandbox.try_post(&format!("drives/{drive}/export"), json!({"path": path}));
    export("d", "copy.img").unwrap();
    assert_400(export("d", "drive.img"), "exists");
    assert_refused(export("e", "other.img"), "not_found", "no drive");

    let mut expected = drive_contents();
    assert_eq!(fs::read(vmm.folder().join("drive.img")).unwrap(), expected);
    expected[3 * 512..][..512].copy_from_slice(&sector(7));
    expected[255 * 512..].copy_from_slice(&sector(9));
    assert_eq!(fs::read(vmm.folder().join("copy.img")).unwrap(), expected);
}

#[test]
fn a_replaced_drive_is_announced_and_a_rollback_brings_back_the_old_one() {
    let vmm = with_drive().switch("--cow-drives").start();
    let sandbox = boot_with(&vmm, json!({"path_on_host": "drive.img"}));
    sandbox.run("write 0 7");
    let old = sandbox.checkpoint().id;
    fs::write(vmm.folder().join("new.img"), sector(5).repeat(1000)).unwrap();
    let patch = |path| {
        vmm.try_request("PATCH", "/drives/d", json!({"drive_id": "d", "path_on_host": path}))
    };
    assert_400(patch("missing.img"), "missing.img");
    patch("new.img").unwrap();
    assert_eq!(ask(&sandbox, &format!("register {BLOCK} {INTERRUPTS}")) & 2, 2);
    sandbox.run("write 999 6");
    sandbox.verify();
    let new = sandbox.checkpoint().id;
    for (snapshot, path, size, first) in [(old, "drive.img", SECTORS, 7), (new, "new.img", 1000, 5)]
    {
        sandbox.rollback_to(&snapshot);
        assert_eq!((sectors(&sandbox), ask(&sandbox, "read 0")), (size, first));
        assert_eq!(vmm.get("/vm/config")["drives"][0]["path_on_host"], path);
    }
    assert_eq!(ask(&sandbox, "read 999"), 6);
}

#[test]
fn a_snapshot_with_a_replaced_drive_comes_back_from_the_store() {
    let vmm = with_drive().switch("--cow-drives").flag("--store", "store").start();
    let sandbox = boot_with(&vmm, json!({"path_on_host": "drive.img"}));
    sandbox.run("write 0 7");
    sandbox.checkpoint();
    fs::write(vmm.folder().join("new.img"), sector(5).repeat(1000)).unwrap();
    vmm.request("PATCH", "/drives/d", json!({"drive_id": "d", "path_on_host": "new.img"}));
    sandbox.run("write 999 6");
    let id = sandbox.checkpoint().id;
    vmm.post(&format!("/v1/snapshots/{id}/persist"), json!({}));
    let vmm = vmm.stop().start();
    assert_eq!(vmm.create_with(json!({"snapshot": id})).run("read 0; read 999"), "5\n6");
}

#[test]
fn a_vhost_user_drive_works_across_a_reset_refuses_snapshots_and_ends_with_its_backend() {
    let vmm = with_drive().start();
    let export =
        "type=vhost-user-blk,id=e,node-name=n,writable=on,addr.type=unix,addr.path=blk.sock";
    let daemon = Command::new("qemu-storage-daemon")
        .args(["--blockdev", "driver=file,node-name=n,filename=drive.img", "--export", export])
        .args(["--pidfile", "daemon.pid"])
        .current_dir(vmm.folder())
        .spawn();
    let daemon = Daemon(daemon.expect("qemu-storage-daemon, which tools/test installs"));
    wait_until("the daemon", || vmm.folder().join("daemon.pid").exists());
    let sandbox = boot_with(&vmm, json!({"socket": "blk.sock"}));
    assert_eq!((sectors(&sandbox), ask(&sandbox, "read 9")), (SECTORS, original_sector(9)));
    wait_until("an interrupt", || ask(&sandbox, &format!("register {BLOCK} {INTERRUPTS}")) == 1);
    assert_eq!(ask(&sandbox, "write 0 7; unplug; read 0"), 7);
    assert_eq!(fs::read(vmm.folder().join("drive.img")).unwrap()[..512], sector(7));

    for action in ["checkpoint", "fork", "suspend"] {
        assert_refused(sandbox.try_post(action, json!({})), "wrong_state", "vhost-user");
    }
    set_state(&vmm, "Paused");
    let files = json!({"snapshot_path": "state", "mem_file_path": "memory"});
    assert_400(vmm.try_request("PUT", "/snapshot/create", files), "vhost-user");
    set_state(&vmm, "Resumed");
    assert_eq!(ask(&sandbox, "read 0"), 7);

    let other = vmm.create();
    drop(daemon);
    wait_until("the sandbox to stop", || sandbox.state() == "stopped");
    assert!(text(&sandbox.info()["stop_reason"]).contains("backend failed: it has hung up"));
    assert_eq!(other.run("echo alive"), "alive");
}

#[test]
fn a_vhost_user_backend_that_is_missing_or_silent_fails_the_start_and_nothing_else() {
    let vmm = Vmm::probe().start();
    configure_default(&vmm);
    vmm.put("/drives/d", json!({"drive_id": "d", "socket": "blk.sock"}));
    let start = || vmm.try_request("PUT", "/actions", json!({"action_type": "InstanceStart"}));
    assert_400(start(), "blk.sock");
    let _silent = UnixListener::bind(vmm.folder().join("blk.sock")).unwrap();
    assert_400(start(), "no answer");
    assert_eq!(vmm.create().run("echo alive"), "alive");
}

#[test]
fn a_device_reads_a_shared_image_in_place_and_never_writes_it() {
    const IMAGE: u64 = 1 << 32;
    const HEADER: u64 = 4 << 20;
    const STATUS: u64 = HEADER + 16;
    const READ: u64 = 0;
    const WRITE: u64 = 1;
    let builder = with_drive().switch("--no-workers");
    let mut contents = drive_contents();
    contents[1080..1082].copy_from_slice(&0xef53_u16.to_le_bytes());
    let path = builder.folder().join("drive.img");
    fs::write(&path, &contents).unwrap();
    let vmm = builder.start();
    let sandbox = vmm.create();
    // The drive's sector 0, to or from a place in the image.
    let transfer = |kind: u64, offset: u64| {
        let flags = if kind == READ { 3 } else { 1 };
        format!(
            "attach {BLOCK} 1 0; poke {HEADER} {kind}; describe 0 0 {HEADER} 16 1 1; \
             describe 0 1 {} 512 {flags} 2; describe 0 2 {STATUS} 1 2 0; offer 0 0 1; unplug",
            IMAGE + offset
        )
    };

    sandbox.run(&transfer(WRITE, 7 * 512));
    assert_eq!(ask(&sandbox, "read 0"), original_sector(7));
    sandbox.run(&transfer(WRITE, 1 << 30));
    assert_eq!(ask(&sandbox, "read 0"), 0);
    let failure = sandbox.atomic(&transfer(READ, 0)).guest_failure.unwrap();
    assert!(failure.contains("outside guest RAM"), "{failure}");
    assert!(fs::read(&path).unwrap() == contents);
}
