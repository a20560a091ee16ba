//! What a guest would gain by taking over its worker. These stand in for it, from outside, as root.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::debugger::{make_call, status, threads};
use crate::support::*;

fn links(pid: u32, folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The sockets that the monitor has given it.
fn sockets_to_monitor(vmm: &Vmm, pid: u32) -> Vec<UnixStream> {
    let process = pidfd_open(Pid::from_raw(pid.cast_signed()).unwrap(), PidfdFlags::empty());
    let process = process.unwrap();
    let take = |link: PathBuf| {
        let number = link.file_name().unwrap().to_str().unwrap().parse().unwrap();
        let file = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).unwrap();
        let maker = socket_peercred(&file).ok()?.pid.as_raw_pid().cast_unsigned();
        assert!([pid, vmm.pid()].contains(&maker), "{link:?} leads to the process {maker}");
        (maker != pid).then(|| file.into())
    };
    links(pid, "fd").into_iter().filter_map(take).collect()
}

/// Its memory, and all of every file that it has open or mapped, which is more than it could get at.
fn all_within_reach(pid: u32) -> Vec<Vec<u8>> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mapped = maps.lines().filter_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).ok().map(|()| bytes)
    });
    let files = [links(pid, "fd"), links(pid, "map_files")].concat().into_iter();
    let files = files.filter(|link| link.metadata().is_ok_and(|file| file.is_file()));
    mapped.chain(files.filter_map(|link| fs::read(link).ok())).collect()
}

/// Whether it is there as a word, or as the digits of the command that wrote it.
fn contains(reach: &[Vec<u8>], marker: u64) -> bool {
    let holds = |bytes: &[u8], wanted: &[u8]| {
        // SAFETY: both are slices, with their own lengths.
        let found = unsafe {
            libc::memmem(bytes.as_ptr().cast(), bytes.len(), wanted.as_ptr().cast(), wanted.len())
        };
        !found.is_null()
    };
    let digits = marker.to_string();
    reach.iter().any(|bytes| holds(bytes, &marker.to_le_bytes()) || holds(bytes, digits.as_bytes()))
}

/// Writes a new marker among the pages that forks share, beside them, and on the disk.
fn mark(sandbox: &Sandbox, rng: &mut Rng) -> u64 {
    let marker = rng.below(u64::MAX) | 1 << 63;
    sandbox.run(&format!("poke 0x400100 {marker}; poke 0x1f00100 {marker}; write 5 {marker}"));
    marker
}

#[test]
fn a_worker_finds_its_own_guests_marker_and_none_of_a_siblings() {
    let vmm = with_drive().start();
    let mut rng = Rng(17);
    let parent = vmm.create();
    // Enough for forks to share a slab.
    parent.run("stride 4000 1 1");
    let common = parent.checkpoint();

    // Before the fork: in an abandoned timeline, and in a sibling from which a slab is made.
    let mut secrets = vec![mark(&parent, &mut rng)];
    parent.checkpoint();
    parent.rollback_to(&common.id);
    let sibling = vmm.create_with(json!({"snapshot": common.id}));
    secrets.push(mark(&sibling, &mut rng));
    let nephew = sibling.fork(4).remove(0);

    let victim = parent.fork(2).remove(0);
    let own = mark(&victim, &mut rng);
    for other in [&parent, &sibling, &nephew] {
        secrets.push(mark(other, &mut rng));
        other.checkpoint();
        assert!(other.atomic("dirty 500 1 9; exit 1").rolled_back);
    }
    victim.checkpoint();
    assert!(victim.atomic("dirty 500 1 9; exit 1").rolled_back);

    for sandbox in [&victim, &nephew] {
        let maps = fs::read_to_string(format!("/proc/{}/maps", sandbox.pid())).unwrap();
        assert!(maps.contains("coppice-slab"), "with no slab, this proves too little");
    }
    assert!(contains(&all_within_reach(nephew.pid()), secrets[1]));
    let reach = all_within_reach(victim.pid());
    assert!(contains(&reach, own));
    for (index, secret) in secrets.into_iter().enumerate() {
        assert!(!contains(&reach, secret), "it has secret {index}");
    }
}

#[test]
fn a_spare_that_was_readied_for_a_fork_which_failed_serves_nobody_else() {
    let vmm = with_drive().flag("--spares", 1).start();
    let parent = vmm.create_with(json!({"name": "taken"}));
    let secret = mark(&parent, &mut Rng(3));
    parent.checkpoint();
    wait_until("a spare", || vmm.metric("coppice_spare_vms") == 1.0);
    let spare = vmm.workers().into_iter().find(|&pid| pid != parent.pid()).unwrap();

    assert!(parent.try_post("fork", json!({"name": "taken"})).is_err());
    let stranger = vmm.create();
    assert_ne!(stranger.pid(), spare);
    assert!(!contains(&all_within_reach(stranger.pid()), secret));
    wait_until("that spare to end", || !is_alive(spare));
}

#[test]
fn a_worker_has_no_descriptor_of_the_store_a_drive_or_kvm_itself_and_can_write_to_no_file() {
    let setup = with_drive();
    let store = setup.folder().join("store");
    let vmm = setup.path_flag("--store", store).start();
    let sandbox = vmm.create();
    sandbox.run("write 0 1");
    sandbox.checkpoint_with(json!({"name": "stored"}));
    let pid = sandbox.pid();
    for link in links(pid, "fd") {
        let target = fs::read_link(&link).unwrap().to_string_lossy().into_owned();
        let is_writable = !link.symlink_metadata().unwrap().permissions().readonly();
        let is_its_own =
            ["socket:", "pipe:", "anon_inode:kvm-"].iter().any(|it| target.starts_with(it));
        assert!(is_its_own || target.ends_with(".memory") && !is_writable, "{target}");
    }
    assert_eq!(sockets_to_monitor(&vmm, pid).len(), 2);
    assert_eq!(fs::read(format!("/proc/{pid}/environ")).unwrap(), b"");
    let inherited = status(std::process::id().cast_signed(), "Seccomp_filters").unwrap();
    for (thread, name) in threads(pid) {
        assert_eq!(status(thread, "Seccomp_filters"), Some(inherited + 1), "{name}");
    }
}

#[test]
fn a_forbidden_system_call_ends_that_worker_alone_and_is_named() {
    const KVM_CREATE_VM: i32 = 0xae01;
    let forbidden = [
        ("open", libc::SYS_open, [0, 0, 0]),
        ("socket", libc::SYS_socket, [libc::AF_UNIX, -1, 0]),
        ("connect", libc::SYS_connect, [-1, 0, 0]),
        ("execve", libc::SYS_execve, [0, 0, 0]),
        ("clone", libc::SYS_clone, [libc::CLONE_SIGHAND, 0, 0]),
        ("kill", libc::SYS_kill, [0, 0, 0]),
        ("ptrace", libc::SYS_ptrace, [-1, 0, 0]),
        ("process_vm_readv", libc::SYS_process_vm_readv, [-1, 0, 0]),
        ("dup2", libc::SYS_dup2, [-1, 2, 0]),
        ("fcntl", libc::SYS_fcntl, [-1, libc::F_SETFL, 0]),
        ("madvise", libc::SYS_madvise, [0, 0, libc::MADV_COLLAPSE]),
        ("mprotect", libc::SYS_mprotect, [0, 0, libc::PROT_EXEC]),
        ("ioctl", libc::SYS_ioctl, [-1, KVM_CREATE_VM, 0]),
    ];
    let vmm = Vmm::probe().start();
    let bystander = vmm.create();
    bystander.run("dirty 1 1 7");
    let sandbox = vmm.create();
    for (name, call, arguments) in forbidden {
        sandbox.run("echo");
        make_call(sandbox.pid(), "copier", call, arguments);
        wait_until("its worker to end", || sandbox.state() == "suspended");
        let cause = format!("made the forbidden system call {call}, {name}(");
        assert_refused(sandbox.try_post("exec", json!({"command": "echo"})), "state_lost", &cause);
    }
    assert_eq!(ask(&bystander, "state"), 7);
}

#[test]
fn whatever_a_worker_sends_costs_only_its_own_sandbox() {
    let vmm = with_drive().start();
    let bystander = vmm.create();
    bystander.run("dirty 1 1 7; write 0 7");
    let sandbox = vmm.create();
    sandbox.run("dirty 1 1 3");
    sandbox.checkpoint();
    let mut rng = Rng(5);
    for _ in 0..rounds(40, 4) {
        sandbox.rollback();
        let pid = sandbox.pid();
        let mut socket = sockets_to_monitor(&vmm, pid).swap_remove(rng.below(2) as usize);
        // Small bytes make the tags of real messages. The last length is too long for any.
        for _ in 0..rng.below(4) {
            let body: Vec<_> = (0..rng.below(40)).map(|_| rng.below(6) as u8).collect();
            let _ = socket.write_all(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat());
        }
        let _ = socket.write_all(&[0xff; 4]);
        drop(socket);
        wait_until("it to be killed", || {
            let _ = sandbox.try_post("verify", json!({}));
            !is_alive(pid)
        });
        let _ = sandbox.try_post("rollback", json!({}));
    }
    assert_eq!(ask(&sandbox, "state"), 3);
    assert_eq!((ask(&bystander, "state"), ask(&bystander, "read 0")), (7, 7));
}
