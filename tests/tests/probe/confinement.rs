//! What the monitor's threads can no longer do, and that what they still need is left to them.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use crate::debugger::{make_call, status, threads};
use crate::support::*;

const BAD_SYSCALL: i32 = 148;

#[test]
fn every_thread_is_filtered_and_those_that_face_a_guest_twice() {
    let vmm = Vmm::probe().start();
    boot_default(&vmm).run("echo");
    let inherited = status(std::process::id().cast_signed(), "Seccomp_filters").unwrap();
    let threads = threads(vmm.pid());
    assert!(threads.iter().any(|(_, name)| name == "vcpu0"), "{threads:?}");
    for (thread, name) in threads {
        let Some(filters) = status(thread, "Seccomp_filters") else { continue };
        let least = if name.starts_with("vcpu") || name == "vsock" { 2 } else { 1 };
        assert!(filters >= inherited + least, "{name} has {filters} filters");
        assert_ne!(status(thread, "NoNewPrivs"), Some(0), "{name}");
    }
}

#[test]
fn no_seccomp_leaves_out_the_filters_and_nothing_else() {
    let vmm = Vmm::probe().switch("--no-seccomp").start();
    vmm.create().run("echo");
    let inherited = status(std::process::id().cast_signed(), "Seccomp_filters").unwrap();
    for (thread, name) in threads(vmm.pid()) {
        assert!(status(thread, "Seccomp_filters").is_none_or(|count| count == inherited), "{name}");
        assert_ne!(status(thread, "NoNewPrivs"), Some(0), "{name}");
    }
}

/// Each call has arguments with which it would fail or do nothing, were it let through.
#[test]
fn a_forbidden_system_call_ends_the_process_and_is_named() {
    const KVM_CREATE_VM: i32 = 0xae01;
    let forbidden = [
        ("accept", "execve", libc::SYS_execve, [0, 0, 0]),
        ("accept", "socket", libc::SYS_socket, [libc::AF_INET, -1, 0]),
        ("accept", "clone", libc::SYS_clone, [libc::CLONE_SIGHAND, 0, 0]),
        ("accept", "mprotect", libc::SYS_mprotect, [0, 0, libc::PROT_EXEC]),
        ("accept", "mmap", libc::SYS_mmap, [0, 0, libc::PROT_READ | libc::PROT_EXEC]),
        ("accept", "ioctl", libc::SYS_ioctl, [-1, libc::TIOCSTI as i32, 0]),
        ("accept", "tgkill", libc::SYS_tgkill, [-1, -1, 0]),
        ("vcpu0", "openat", libc::SYS_openat, [-1, 0, libc::O_RDWR]),
        ("vcpu0", "unlink", libc::SYS_unlink, [0, 0, 0]),
        ("vcpu0", "ioctl", libc::SYS_ioctl, [-1, KVM_CREATE_VM, 0]),
    ];
    for (thread, name, call, arguments) in forbidden {
        let vmm = Vmm::probe().start();
        boot_default(&vmm);
        set_state(&vmm, "Paused");
        make_call(vmm.pid(), thread, call, arguments);
        assert_eq!(vmm.wait_for_exit().code(), Some(BAD_SYSCALL), "{name} in {thread}");
        let line = format!("{thread:?} made the forbidden system call {call}, {name}(");
        assert!(vmm.log().contains(&line), "{}", vmm.log());
    }
}

/// Rust aborts from its handler of a fault by way of calls that nothing else makes.
#[test]
fn a_crash_is_reported_as_itself_and_not_as_a_forbidden_call() {
    for name in ["vcpu0", "accept"] {
        let vmm = Vmm::probe().start();
        boot_default(&vmm);
        let (thread, _) = threads(vmm.pid()).into_iter().find(|(_, found)| found == name).unwrap();
        // Rust's handler of a stack overflow steps aside at the first, and the second is fatal.
        let status = eventually(|| {
            // SAFETY: it takes no pointer, and the thread is our child's, which is not yet reaped.
            unsafe { libc::syscall(libc::SYS_tgkill, vmm.pid(), thread, libc::SIGSEGV) };
            vmm.exit_status().ok_or_else(|| "the monitor still runs".into())
        });
        assert!(status.signal() == Some(libc::SIGSEGV) || status.code() == Some(150), "{status}");
    }
}

#[test]
fn the_allocator_can_grow_and_trim_its_heaps_and_threads_can_end() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let before = vmm.usage();
    // Output is gathered on the vCPU's thread, and there are more of those than heaps.
    for child in sandbox.fork(rounds(24, 6)) {
        assert!(child.run("write 1 1; print 300000").len() > 300_000);
        child.delete();
    }
    wait_for_usage(&vmm, before, |now| now.threads < before.threads + 8);
    // The monitor trims in the first quiet second.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(sandbox.run("echo alive"), "alive");
}

#[test]
fn with_allowed_paths_no_other_is_opened() {
    let builder = Vmm::probe();
    let elsewhere = tempfile::tempdir().unwrap();
    let [shared, private] = ["shared", "private"].map(|name| elsewhere.path().join(name));
    for folder in [&shared, &private] {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("drive"), [0; 512]).unwrap();
    }
    let own = builder.folder().to_owned();
    let vmm = builder
        .path_flag("--allow-write", own)
        .path_flag("--allow-read", binary("coppice-probe"))
        .path_flag("--allow-read", &shared)
        .start();
    let attach = |folder: &std::path::Path, read_only: bool| {
        let drive = json!({"drive_id": "d", "path_on_host": folder.join("drive"),
            "is_root_device": false, "is_read_only": read_only});
        vmm.try_request("PUT", "/drives/d", drive)
    };
    assert_400(attach(&private, true), "permission denied");
    assert_400(attach(&shared, false), "permission denied");
    attach(&shared, true).unwrap();
    assert_eq!(vmm.create().fork(1)[0].run("echo alive"), "alive");
}
