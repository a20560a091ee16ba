//! Booting Linux through Firecracker's routes.

use std::fs;
use std::path::{Path, PathBuf};

use coppice_tests::{Sandbox, Value, Vmm, folders, json, rounds, text, wait_until};

use crate::support::{Guest, MEMORY_MIB, monitor, vsock_path};

const ARGUMENTS: &str = "console=ttyS0 reboot=k panic=-1";

/// A file of the default image.
pub fn image_file(field: &str) -> PathBuf {
    let images = folders::home().unwrap().join("images");
    let image: Value =
        serde_json::from_slice(&fs::read(images.join("default.json")).unwrap()).unwrap();
    images.join(text(&image[field]))
}

pub fn configure_kernel(vmm: &Vmm, kernel: &str, arguments: &str) {
    vmm.put("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": MEMORY_MIB}));
    let source = json!({
        "kernel_image_path": image_file("kernel").with_file_name(kernel),
        "initrd_path": image_file("initrd"),
        "boot_args": arguments,
    });
    vmm.put("/boot-source", source);
}

pub fn add_drive(vmm: &Vmm, id: &str, file: &Path, copy_on_write: bool) {
    let drive = json!({
        "drive_id": id,
        "path_on_host": file,
        "is_root_device": id == "root",
        "is_read_only": false,
        "copy_on_write": copy_on_write,
    });
    vmm.put(&format!("/drives/{id}"), drive);
}

pub fn add_vsock(vmm: &Vmm) {
    vmm.put("/vsock", json!({"guest_cid": 3, "uds_path": vsock_path(vmm)}));
}

/// A monitor with a whole machine, ready to start.
fn configured(kernel: &str) -> Vmm {
    let vmm = monitor();
    configure_kernel(&vmm, kernel, ARGUMENTS);
    add_drive(&vmm, "root", &image_file("rootfs"), true);
    add_vsock(&vmm);
    vmm.put("/entropy", json!({}));
    vmm
}

pub fn start(vmm: &Vmm) -> Sandbox<'_> {
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    vmm.sandbox("default")
}

#[track_caller]
fn assert_exits_on(sandbox: &Sandbox, sysrq: char) {
    let _call =
        sandbox.begin("exec", json!({"command": format!("echo {sysrq} >/proc/sysrq-trigger")}));
    assert!(sandbox.vmm.wait_for_exit().success());
}

#[test]
fn a_vmlinux_boots_with_its_console_on_stdio_and_the_monitor_exits_on_poweroff() {
    let vmm = configured("vmlinux");
    let sandbox = start(&vmm);
    assert!(sandbox.run("cat /proc/cmdline").contains(ARGUMENTS));
    assert!(vmm.serial().contains("Linux version"));
    let call = sandbox
        .begin("exec", json!({"command": "exec 3<>/dev/ttyS0; echo name? >&3; head -n 1 <&3"}));
    wait_until("the prompt", || vmm.serial().contains("name?"));
    vmm.serial_write("typed\n");
    assert_eq!(crate::support::finish(call).success(), "typed");
    sandbox.assert_quiet_kernel();
    assert_exits_on(&sandbox, 'o');
}

#[test]
fn a_kernel_without_acpi_finds_its_cpus_and_devices() {
    let vmm = configured("vmlinux");
    // The monitor does not know this spelling, so to it the kernel might as well be built without.
    configure_kernel(&vmm, "vmlinux", &format!("{ARGUMENTS} quiet acpi=\"off\""));
    vmm.request("PATCH", "/machine-config", json!({"vcpu_count": 2}));
    let sandbox = start(&vmm);
    assert_eq!(sandbox.run("nproc; findmnt -no SOURCE /"), "2\n/dev/vda");
    sandbox.checkpoint();
    sandbox.rollback();
    assert_eq!(sandbox.run("sleep 0.1; test ! -e /sys/firmware/acpi && echo none"), "none");
}

#[test]
fn a_bzimage_boots_and_the_monitor_exits_on_reboot() {
    let vmm = configured("bzImage");
    let sandbox = start(&vmm);
    assert_eq!(sandbox.run("findmnt -no SOURCE,FSTYPE /"), "/dev/vda ext4");
    assert_exits_on(&sandbox, 'b');
}

#[test]
fn an_initrd_alone_serves_calls_with_no_disk_console_or_rng() {
    let vmm = monitor();
    configure_kernel(&vmm, "vmlinux", "8250.nr_uarts=0 reboot=k panic=-1");
    add_vsock(&vmm);
    let listing = start(&vmm).exec(json!({"argv": ["/proc/1/exe", "files", "list"]})).success();
    assert!(listing.contains(" /init\0"), "{listing}");
}

#[test]
fn without_vsock_init_says_so_and_powers_off() {
    let vmm = monitor();
    configure_kernel(&vmm, "vmlinux", ARGUMENTS);
    start(&vmm);
    assert!(vmm.wait_for_exit().success());
    assert!(vmm.serial().contains("cannot reach the host over vsock"));
}

#[test]
fn a_plain_drive_writes_through_and_so_rules_out_checkpoints() {
    let vmm = configured("vmlinux");
    let file = vmm.folder().join("data.img");
    fs::write(&file, vec![b'.'; 1 << 20]).unwrap();
    add_drive(&vmm, "data", &file, false);
    let sandbox = start(&vmm);
    sandbox.run("printf through | dd of=/dev/vdb bs=512 seek=1 conv=fsync");
    assert_eq!(&fs::read(&file).unwrap()[511..520], b".through.");
    let refusal = sandbox.try_post("checkpoint", json!({})).unwrap_err();
    assert!(refusal.to_string().contains("copy_on_write"), "{refusal}");
    assert_eq!(sandbox.run("head -c 3 /dev/vdb"), "...");
}

#[test]
fn four_vcpus_and_ram_above_4_gib_work_and_roll_back() {
    let vmm = configured("vmlinux");
    vmm.put("/machine-config", json!({"vcpu_count": 4, "mem_size_mib": 4352}));
    let sandbox = start(&vmm);
    assert!(
        sandbox
            .run("cat /proc/iomem")
            .lines()
            .any(|line| line.starts_with("100000000-") && line.ends_with("System RAM"))
    );
    let kib: u64 = sandbox.run("read -r _ kib _ </proc/meminfo; echo $kib").parse().unwrap();
    assert!(kib > 4 << 20, "{kib} KiB");

    // Linux hands out the highest zone first.
    let sum = sandbox.run("head -c 4M /dev/urandom >/run/data; cksum /run/data");
    sandbox.checkpoint();
    sandbox.run("shred -n 1 /run/data");
    sandbox.rollback();
    for cpu in 0..4 {
        assert_eq!(sandbox.run(&format!("taskset -c {cpu} cksum /run/data")), sum);
    }
}

#[test]
fn a_guest_boots_on_from_checkpoints_taken_early_in_boot() {
    let vmm = configured("vmlinux");
    let sandbox = start(&vmm);
    // A restore follows each step that the console shows, so some meet drivers that are not ready.
    let mut nodes = Vec::new();
    loop {
        nodes.push(sandbox.checkpoint().id);
        sandbox.rollback();
        let seen = vmm.serial();
        if seen.contains("Run /init") {
            break;
        }
        wait_until("the boot to go on", || vmm.serial().len() > seen.len());
    }
    assert_eq!(sandbox.run("echo up"), "up");
    // Each of these boots the rest of the way again.
    let late = nodes.len() * 3 / 4;
    let last = nodes.len() - 1;
    for node in rounds(vec![0, late, last], vec![late]) {
        sandbox.rollback_to(&nodes[node]);
        sandbox.assert_quiet_kernel();
    }
    sandbox.verify();
}
