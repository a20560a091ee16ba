//! What a jailed monitor is, and what it cannot reach.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::support::*;

fn attach(jail: &Jail, path: &Path) -> Result<Value, Error> {
    let drive = json!({"drive_id": "d", "path_on_host": path, "is_root_device": false,
        "is_read_only": true});
    jail.try_request("PUT", "/drives/d", drive)
}

#[test]
fn a_jailed_monitor_cannot_open_a_second_tenants_files() {
    // The same user, and a file that anyone may read: only the jail is in the way.
    let first = Jail::of(FIRST).start();
    let second = Jail::of(FIRST).start();
    let secret = second.root().join("secret");
    fs::write(&secret, [1; 512]).unwrap();
    attach(&second, Path::new("/secret")).unwrap();

    symlink(&secret, first.root().join("link")).unwrap();
    let climbing = PathBuf::from(format!("{}{}", "../".repeat(20), secret.display()));
    for path in [secret, climbing, "/link".into(), "/secret".into(), second.proc("root/secret")] {
        assert_refused(attach(&first, &path), "bad_request", "no such file");
    }
}

#[test]
fn a_snapshot_that_a_tenant_saves_is_its_alone_and_loads_in_its_next_jail() {
    let jail = Jail::of(FIRST).start();
    fs::copy(binary("coppice-probe"), jail.root().join("kernel")).unwrap();
    jail.request("PUT", "/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 32}));
    jail.request("PUT", "/boot-source", json!({"kernel_image_path": "kernel"}));
    jail.request("PUT", "/vsock", json!({"guest_cid": 3, "uds_path": "vsock.sock"}));
    jail.request("PUT", "/actions", json!({"action_type": "InstanceStart"}));
    wait_until("the probe to boot", || jail.log().contains("probe ready"));
    jail.run("default", "dirty 10 1 5");
    jail.request("PATCH", "/vm", json!({"state": "Paused"}));
    jail.request("PUT", "/snapshot/create", json!({"snapshot_path": "s", "mem_file_path": "m"}));
    for name in ["", "s", "m"] {
        let file = jail.root().join(name).metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o077), (FIRST, 0), "{name}");
    }

    let jail = stop(jail).start();
    let load = json!({"snapshot_path": "s", "mem_file_path": "m", "resume_vm": true});
    jail.request("PUT", "/snapshot/load", load);
    assert!(jail.run("default", "state").starts_with("5 "));
}

#[test]
fn the_monitor_has_the_tenants_ids_limits_and_namespaces_and_nothing_of_the_callers() {
    let mut network =
        Command::new("unshare").args(["--net", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    let netns = PathBuf::from(format!("/proc/{}/ns/net", network.id()));
    let ours = |kind: &str| fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
    wait_until("the namespace", || fs::read_link(&netns).unwrap() != ours("net"));

    let jail = Jail::of(FIRST)
        .after("export SECRET=1 && exec 7>\"$BASE.leak\"")
        .flag("--netns", &netns)
        .flag("--resource-limit", "fsize=123456789")
        .switch("--new-pid-ns")
        .switch("--daemonize")
        .start();
    let status = |label| jail.proc_line("status", label);
    assert_eq!(status("Uid:"), "61001 61001 61001 61001");
    assert_eq!(status("Gid:"), "61101 61101 61101 61101");
    assert_eq!([status("Groups:"), status("NoNewPrivs:"), status("Seccomp:")], ["", "1", "2"]);
    assert_eq!([status("CapPrm:"), status("CapEff:")], ["0000000000000000"; 2]);
    assert_eq!(status("NSpid:"), format!("{} 1", jail.pid()));
    assert_eq!(jail.proc_line("limits", "Max open files"), "2048 2048 files");
    assert_eq!(jail.proc_line("limits", "Max file size"), "123456789 123456789 bytes");
    assert_eq!(fs::read_to_string(jail.proc("environ")).unwrap(), "");
    assert_eq!(jail.request("GET", "/", Value::Null)["id"], jail.id);

    assert_eq!(fs::read_link(jail.proc("ns/net")).unwrap(), fs::read_link(netns).unwrap());
    assert_ne!(fs::read_link(jail.proc("ns/mnt")).unwrap(), ours("mnt"));
    assert_eq!(
        fs::read_to_string(jail.proc("mounts"))
            .unwrap()
            .lines()
            .filter(|line| !line.contains(" /dev "))
            .count(),
        1
    );
    for descriptor in fs::read_dir(jail.proc("fd")).unwrap().flatten() {
        let Ok(target) = fs::read_link(descriptor.path()) else { continue };
        assert!(!target.starts_with(jail.folder()) && !target.ends_with("jailer"), "{target:?}");
    }
    for node in ["kvm", "net/tun", "userfaultfd"] {
        let Ok(hosts) = Path::new("/dev").join(node).metadata() else { continue };
        let made = jail.proc("root/dev").join(node).metadata().unwrap();
        assert!(made.file_type().is_char_device());
        assert_eq!((made.rdev(), made.uid(), made.mode() & 0o777), (hosts.rdev(), FIRST, 0o600));
    }
    drop(network.stdin.take());
    network.wait().unwrap();
}

#[test]
fn a_guest_that_fits_the_limit_on_file_size_works_and_a_larger_one_is_refused() {
    let host = host();
    let jail = Jail::of(FIRST).sharing(&host).flag("--resource-limit", "fsize=100000000").start();
    let larger = jail.try_request("POST", "/v1/sandboxes", json!({"memory_mib": 128}));
    assert!(larger.unwrap_err().to_string().contains("too large"));
    jail.exercise();
}

#[test]
fn a_persisted_snapshot_outlives_its_jail_and_comes_back_by_userfaultfd() {
    let host = host();
    let mut jail = Jail::of(FIRST).sharing(&host);
    jail.monitor_flags.push("--store=/store".into());
    let jail = jail.start();
    let sandbox = jail.create(json!({}));
    jail.run(&sandbox, "fill; write 3 9");
    let sum = jail.run(&sandbox, "sum");
    let snapshot = text(&jail.act(&sandbox, "checkpoint", json!({}))["id"]);
    jail.request("POST", &format!("/v1/snapshots/{snapshot}/persist"), json!({}));

    let jail = stop(jail).start();
    let sandbox = jail.create(json!({"snapshot": snapshot}));
    let open = fs::read_dir(jail.proc("fd")).unwrap().flatten();
    let mut open = open.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    assert!(open.any(|target| target.ends_with("anon_inode:[userfaultfd]")), "{}", jail.log());
    assert_eq!([jail.run(&sandbox, "sum"), jail.run(&sandbox, "read 3")], [sum, "9".into()]);
}

#[test]
fn links_left_in_the_root_never_lead_the_jailer_to_a_file_outside() {
    let jail = Jail::of(FIRST);
    let outside = jail.folder().join("outside");
    fs::create_dir_all(jail.root().join("dev")).unwrap();
    fs::write(&outside, "untouched").unwrap();
    symlink(&outside, jail.pid_file()).unwrap();
    symlink(&outside, jail.root().join("dev/kvm")).unwrap();
    fs::hard_link(&outside, jail.root().join("coppice-vmm")).unwrap();
    symlink(jail.folder(), jail.root().join("run")).unwrap();
    jail.assert_refused("\"/run\" in the jail is not a folder");

    fs::remove_file(jail.root().join("run")).unwrap();
    symlink(jail.folder(), jail.root().join("elsewhere")).unwrap();
    let jail = jail.start();
    assert!(jail.clean_up().status.success());
    assert_eq!(fs::read_to_string(&outside).unwrap(), "untouched");
    assert_eq!(outside.metadata().unwrap().uid(), 0);
}

#[test]
fn a_jailed_monitor_starts_its_network_helper() {
    let jail = Jail::of(FIRST).start();
    assert_eq!(descendants_named(jail.pid(), "coppice-net").len(), 1, "{}", jail.log());
}
