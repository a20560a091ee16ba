//! A disk that does not answer.

use std::fs;
use std::path::Path;

use crate::mounts::Mount;
use crate::support::*;

fn count_waiting_for_disk(vmm: &Vmm) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", vmm.pid())).unwrap().flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    stats.filter(|stat| stat.contains("(vcpu0) D ")).count()
}

/// Boots the sandbox `default` with a new drive that writes through to this file.
fn boot_on<'a>(vmm: &'a Vmm, drive: &Path) -> Sandbox<'a> {
    write_drive(drive, 1);
    vmm.put("/drives/d", json!({"drive_id": "d", "path_on_host": drive, "is_root_device": false}));
    boot_default(vmm)
}

#[test]
fn one_sandboxs_stalled_disk_holds_up_no_other_sandbox_listing_or_metric() {
    Mount::ext4(|mount| {
        let drive = mount.path().join("drive.img");
        let vmm = with_store().start();
        let stalled = boot_on(&vmm, &drive);
        let other = vmm.create();
        let mut pause = vmm.connect();
        mount.stalled(|| {
            let _write = stalled.begin("exec", json!({"command": "write 0 7"}));
            wait_until("the write to stall", || count_waiting_for_disk(&vmm) == 1);
            pause.send("PATCH", "/vm", Some(&json!({"state": "Paused"}))).unwrap();

            Saved::persisted(&other, SMALL, 1).check(&vmm);
            other.suspend();
            let states: Vec<_> = vmm.sandboxes().iter().map(|it| text(&it["state"])).collect();
            assert_eq!(states, ["running", "suspended"]);
            assert_eq!(vmm.metric(r#"coppice_sandboxes{state="running"}"#), 1.0);
            assert!(User::of(&vmm).run("ls").contains("suspended"));
        });
        pause.receive().unwrap();
        assert_eq!(stalled.state(), "paused");
        assert_eq!(fs::read(drive).unwrap()[..8], 7_u64.to_le_bytes());
    });
}

#[test]
fn a_pause_gives_up_on_a_stalled_disk_and_the_guest_goes_on_when_that_answers() {
    Mount::ext4(|mount| {
        let drive = mount.path().join("drive.img");
        let vmm = Vmm::probe().under(&["env", "COPPICE_TIME_SCALE=1"]).start();
        let sandbox = boot_on(&vmm, &drive);
        let mut write = None;
        mount.stalled(|| {
            write = Some(sandbox.begin("exec", json!({"command": "write 0 7"})));
            wait_until("the write to stall", || count_waiting_for_disk(&vmm) == 1);
            let refused = vmm.try_request("PATCH", "/vm", json!({"state": "Paused"})).unwrap_err();
            assert!(refused.to_string().contains("most likely for a disk"), "{refused}");
        });
        assert_eq!(write.unwrap().receive().unwrap()["exit_code"], 0);
        assert_eq!(sandbox.state(), "running");
        sandbox.run("write 0 8");
        assert_eq!(fs::read(drive).unwrap()[..8], 8_u64.to_le_bytes());
    });
}

#[test]
fn a_sandbox_that_is_deleted_while_its_disk_stalls_does_not_end_the_monitor_later() {
    Mount::ext4(|mount| {
        let drive = mount.path().join("drive.img");
        let vmm = Vmm::probe().start();
        let sandbox = boot_on(&vmm, &drive);
        let mut write = None;
        mount.stalled(|| {
            write = Some(sandbox.begin("exec", json!({"command": "write 0 7"})));
            wait_until("the write to stall", || count_waiting_for_disk(&vmm) == 1);
            sandbox.delete();
        });
        assert_refused(write.unwrap().receive(), "not_found", "deleted");
        assert_eq!(vmm.create().run("echo alive"), "alive");
    });
}
