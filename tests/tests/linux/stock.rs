//! Debian's own kernel, initrd and init, with none of our code in the guest.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddrV4, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, thread};

use coppice_tests::*;
use rustix::net::{AddressFamily, SocketType};

/// Runs a command in the guest's shell, sent along with `CONNECT` and followed by a half-close.
fn try_shell(socket: &Path, command: &str) -> Result<String, String> {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(scaled(30.0))).unwrap();
    stream.write_all(format!("CONNECT 1024\n{command}\n").as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).map_err(|error| error.to_string())?;
    Ok(reply.split_once('\n').ok_or("refused")?.1.trim().into())
}

#[track_caller]
fn shell(socket: &Path, command: &str) -> String {
    try_shell(socket, command).unwrap()
}

/// Sends a mebibyte through the guest's echo server, by way of this TAP.
fn echo(tap: &str, seed: u64) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    let fd = socket.as_raw_fd();
    let name = tap.as_ptr().cast();
    let len = tap.len() as u32;
    // SAFETY: the call reads `len` bytes of the name.
    let bound = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, len) };
    assert_eq!(bound, 0);
    rustix::net::connect(&socket, &SocketAddrV4::new([192, 0, 2, 2].into(), 7)).unwrap();
    let stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(scaled(30.0))).unwrap();
    let sent: Vec<_> = (0..1 << 17).flat_map(|word: u64| (word * seed).to_le_bytes()).collect();
    let mut back = vec![0; sent.len()];
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).unwrap());
        (&stream).read_exact(&mut back).unwrap();
    });
    assert!(back == sent, "the echo through {tap} differs");
}

/// Has the guest open a vsock connection to the host, and say what it keeps in `/note`.
fn note_by_callback(socket: &Path) -> String {
    let path = format!("{}_52", socket.display());
    let listener = UnixListener::bind(&path).unwrap();
    assert_eq!(shell(socket, "socat -u /note VSOCK-CONNECT:2:52"), "");
    fs::remove_file(path).unwrap();
    std::io::read_to_string(listener.accept().unwrap().0).unwrap().trim().into()
}

fn boot(vmm: &Vmm) -> PathBuf {
    let guest = folders::home().unwrap().join("stock");
    assert!(guest.is_dir(), "{} is missing: run tools/test --long", guest.display());
    vmm.put("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 256}));
    let source = json!({
        "kernel_image_path": guest.join("vmlinuz"),
        "initrd_path": guest.join("initrd"),
        "boot_args": "console=ttyS0 quiet reboot=k panic=1 pci=off fsck.mode=skip cryptomgr.notests",
    });
    vmm.put("/boot-source", source);
    let root = json!({
        "drive_id": "root", "path_on_host": guest.join("root.ext4"), "is_root_device": true,
        "is_read_only": false,
    });
    vmm.put("/drives/root", root);
    let interface =
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:02"});
    vmm.put("/network-interfaces/eth0", interface);
    let balloon = json!({
        "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1,
        "free_page_reporting": true,
    });
    vmm.put("/balloon", balloon);
    let socket = vmm.folder().join("0.sock");
    vmm.put("/vsock", json!({"guest_cid": 3, "uds_path": socket}));
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    eventually(|| try_shell(&socket, "true"));
    socket
}

#[test]
#[ignore = "takes minutes in the lab"]
fn stock_debian_carries_traffic_through_checkpoint_rollback_and_fork() {
    with_taps(&["tap0", "tap1", "tap2"], || {
        let vmm = Vmm::probe().switch("--cow-drives").start();
        let socket = boot(&vmm);
        let parent = vmm.sandbox("default");
        assert!(shell(&socket, "cat /proc/version").contains("Debian"));
        shell(&socket, "echo kept >/note");
        echo("tap0", 3);
        parent.checkpoint();

        shell(&socket, "echo lost >/note; sync");
        assert_eq!(note_by_callback(&socket), "lost");
        echo("tap0", 5);
        vmm.request("PATCH", "/balloon", json!({"amount_mib": 32}));
        wait_until("the balloon", || {
            let statistics = vmm.get("/balloon/statistics");
            statistics["actual_mib"] == 32 && statistics["total_memory"].is_u64()
        });
        parent.verify();
        parent.rollback();
        assert_eq!(vmm.get("/balloon/statistics")["actual_mib"], 0);
        assert_eq!(shell(&socket, "sync; echo 3 >/proc/sys/vm/drop_caches; cat /note"), "kept");

        let sockets = [0, 1, 2, 3].map(|n| vmm.folder().join(format!("{n}.sock")));
        let taps = json!([{"eth0": "tap1"}, {"eth0": "tap2"}, null]);
        let children = parent.fork_with(json!({"taps": taps, "vsock_paths": sockets[1..]}));
        wait_until("the link to go down", || {
            shell(&sockets[3], "cat /sys/class/net/eth0/carrier") == "0"
        });
        children[2].delete();
        thread::scope(|scope| {
            for (n, socket) in (0..3).zip(&sockets) {
                scope.spawn(move || {
                    shell(socket, &format!("echo {n} >>/note"));
                    echo(&format!("tap{n}"), 7 + n);
                    assert_eq!(note_by_callback(socket), format!("kept\n{n}"));
                });
            }
        });
        children[0].verify();
        crate::support::assert_no_complaint(&shell(&sockets[1], "dmesg"));

        vmm.put("/actions", json!({"action_type": "SendCtrlAltDel"}));
        wait_until("the reboot", || parent.info()["stop_reason"] == "the guest rebooted");
    });
}
