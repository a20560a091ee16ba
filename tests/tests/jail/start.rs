//! The ways in which a jail is started, refused and cleaned up.

use std::fs::{self, File};
use std::os::fd::FromRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;

use crate::support::*;

#[test]
fn the_jailer_and_the_monitor_claim_the_same_release() {
    let first_line = |program| {
        let printed = Command::new(program).arg("--version").output().unwrap().stdout;
        String::from_utf8(printed).unwrap().lines().next().unwrap().to_owned()
    };
    let monitor = first_line(binary("coppice-vmm"));
    assert_eq!(first_line(jailer()), monitor.replace("Firecracker v", "Jailer v"));
}

#[test]
fn installed_under_firecrackers_names_it_has_firecrackers_layout() {
    let mut jail = Jail::of(FIRST);
    jail.exec_file = jail.folder().join("firecracker");
    jail.program = vec![jail.folder().join("jailer")];
    symlink(binary("coppice-vmm"), &jail.exec_file).unwrap();
    symlink(binary("coppice-jail"), jail.folder().join("coppice-jail")).unwrap();
    // Were it written here, a child that another test starts meanwhile could hold it open.
    assert!(Command::new("cp").arg(jailer()).arg(&jail.program[0]).status().unwrap().success());
    let jail = jail.start();

    let root = jail.base.join("firecracker/t-61001/root");
    let pid = fs::read_to_string(root.join("firecracker.pid")).unwrap();
    assert_eq!(pid, jail.child.as_ref().unwrap().id().to_string());
    assert_eq!(fs::read(root.join("firecracker")).unwrap(), fs::read(&jail.exec_file).unwrap());
}

#[test]
fn a_bad_flag_is_refused_by_name_and_nothing_is_made() {
    let long = "x".repeat(65);
    let bad = [
        ("--id", "..", "--id"),
        ("--id", "../x", "--id"),
        ("--id", "a b", "--id"),
        ("--id", &long, "--id"),
        ("--id", "", "needs a value"),
        ("--uid", "nobody", "--uid"),
        ("--gid", "4294967295", "--gid"),
        ("--exec-file", "/", "--exec-file"),
        ("--exec-file", "missing", "is not a file"),
        ("--cgroup", "../pids.max=1", "--cgroup takes"),
        ("--cgroup", "pids.max", "--cgroup takes"),
        ("--cgroup", "unheard.of=1", "has the controller 'unheard'"),
        ("--cgroup-version", "3", "--cgroup-version"),
        ("--parent-cgroup", "a/../b", "--parent-cgroup"),
        ("--parent-cgroup", "/a", "--parent-cgroup"),
        ("--resource-limit", "nproc=1", "--resource-limit"),
        ("--chroot-base-dir", "a\nb", "line break"),
        ("--node", "0", "no flag '--node'"),
    ];
    Jail::of(FIRST).flag("--parent-cgroup=", "--daemonize").assert_refused("--parent-cgroup");
    for (flag, value, cause) in bad {
        let jail = Jail::of(FIRST).flag(flag, value);
        jail.assert_refused(cause);
        assert!(!jail.base.exists(), "{flag} {value}");
    }
}

#[test]
fn a_base_folder_is_text_whatever_is_in_it_and_a_link_below_it_is_refused() {
    let mut jail = Jail::of(FIRST);
    let real = jail.folder().join("-a b$(x)'\\*");
    fs::create_dir(&real).unwrap();
    symlink(&real, jail.folder().join("link")).unwrap();
    jail.base = jail.folder().join("link/../link");
    let jail = jail.start();
    assert!(real.join("coppice-vmm/t-61001/root/coppice-vmm.pid").is_file());
    assert!(jail.clean_up().status.success());

    for linked in ["coppice-vmm/t-61001/root", "coppice-vmm/t-61001", "coppice-vmm"] {
        let jail = Jail::of(FIRST);
        let link = jail.base.join(linked);
        let target = jail.folder().join("target");
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        fs::create_dir(&target).unwrap();
        symlink(&target, link).unwrap();
        jail.assert_refused("is a symbolic link");
        assert!(!jail.clean_up().status.success());
        assert_eq!(fs::read_dir(target).unwrap().count(), 0);
    }
}

#[test]
fn a_jail_works_on_a_nodev_mount_and_under_a_strict_umask_and_noexec_is_named() {
    let host = host();
    let mounted = |options| {
        let script = r#"mkdir "$BASE" && mount --bind "$BASE" "$BASE" && mount -o remount,bind"#;
        Jail::of(FIRST).after(&format!("{script},{options} \"$BASE\"")).sharing(&host)
    };
    mounted("nodev,nosuid").start().exercise();
    mounted("noexec").assert_refused("noexec");
    Jail::of(FIRST).after("umask 077").sharing(&host).start().exercise();
}

fn terminal() -> (File, File) {
    let mut master = 0;
    let mut slave = 0;
    // SAFETY: it writes the two descriptors, which nothing else owns.
    unsafe {
        assert_eq!(
            libc::openpty(&raw mut master, &raw mut slave, null_mut(), null_mut(), null_mut()),
            0
        );
        (File::from_raw_fd(master), File::from_raw_fd(slave))
    }
}

#[test]
fn it_starts_as_a_group_leader_or_a_terminals_session_leader_in_every_mode() {
    let modes: [&[&str]; 4] =
        [&[], &["--daemonize"], &["--new-pid-ns"], &["--daemonize", "--new-pid-ns"]];
    for (mode, on_terminal) in modes.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let jail = mode.iter().fold(Jail::of(FIRST), Jail::switch);
        let mut command = jail.command();
        let (_master, slave) = terminal();
        if on_terminal {
            let lead = || {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(std::io::stdin())?)
            };
            // SAFETY: it only makes system calls.
            unsafe { command.stdin(slave).pre_exec(lead) };
        } else {
            command.process_group(0);
        }
        let jail = jail.start_with(command);

        // Booting `default` is what attaches the console.
        fs::copy(binary("coppice-probe"), jail.root().join("kernel")).unwrap();
        jail.request("PUT", "/boot-source", json!({"kernel_image_path": "kernel"}));
        jail.request("PUT", "/actions", json!({"action_type": "InstanceStart"}));
        if mode.contains(&"--daemonize") {
            assert!(jail.proc_line("status", "NSsid:").starts_with(&jail.pid().to_string()));
            for descriptor in ["fd/0", "fd/1", "fd/2"] {
                assert_eq!(fs::read_link(jail.proc(descriptor)).unwrap(), Path::new("/dev/null"));
            }
        } else {
            wait_until("the probe to boot", || jail.log().contains("probe ready"));
        }
        assert_eq!(jail.request("GET", "/", Value::Null)["state"], "Running", "{mode:?}");
    }
}

#[test]
fn a_running_jail_is_not_started_twice_and_cleanup_stops_and_removes_it() {
    let host = host();
    let jail = Jail::of(FIRST).sharing(&host).switch("--daemonize").switch("--new-pid-ns").start();
    jail.assert_refused("is running");
    jail.exercise();

    // The pid file is the tenant's to change, so nothing may rest on it.
    let root = jail.proc("root");
    let bystander = Jail::of(SECOND).start();
    fs::write(jail.pid_file(), bystander.pid().to_string()).unwrap();
    for _ in 0..2 {
        assert!(jail.clean_up().status.success());
        assert!(!root.exists() && !jail.root().parent().unwrap().exists());
    }
    bystander.request("GET", "/", Value::Null);
    assert_eq!(host.stop().start().create().run("read 3"), "0");
}

#[test]
fn cleanup_never_empties_a_folder_that_is_mounted_in_the_jail() {
    let jail = Jail::of(FIRST).switch("--cleanup");
    let kept = jail.folder().join("base.kept/file");
    fs::create_dir_all(jail.root().join("a store")).unwrap();
    fs::create_dir(kept.parent().unwrap()).unwrap();
    fs::write(&kept, "").unwrap();
    let jail = jail.after(r#"mount --bind "$BASE.kept" "$BASE"/*/*/root/"a store""#);
    jail.assert_refused("a store' is a mount point");
    assert!(kept.exists());
}
