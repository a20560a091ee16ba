//! The metadata service and CPU templates, as a guest meets them.
//!
//! Each monitor has a network namespace of its own, in which its TAPs lead nowhere.

use coppice_tests::{Sandbox, Value, Vmm, binary, json, text};

use crate::boot::{add_drive, add_vsock, configure_kernel, image_file, start};
use crate::support::Guest;

const ADDRESS: &str = "169.254.77.1";
const ARGUMENTS: &str =
    "console=ttyS0 quiet reboot=k panic=-1 ip=169.254.77.2:::255.255.255.0::eth0:off";

fn isolated_monitor() -> Vmm {
    let unshare = Vmm::linux().program("unshare".into()).flag("--map-root-user", "--net");
    unshare.path_flag("--", binary("coppice-vmm")).start()
}

fn configured(version: &str) -> Vmm {
    let vmm = isolated_monitor();
    configure_kernel(&vmm, "vmlinux", ARGUMENTS);
    add_drive(&vmm, "root", &image_file("rootfs"), true);
    add_vsock(&vmm);
    vmm.put("/entropy", json!({}));
    let interface =
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:02"});
    vmm.put("/network-interfaces/eth0", interface);
    let config =
        json!({"version": version, "network_interfaces": ["eth0"], "ipv4_address": ADDRESS});
    vmm.put("/mmds/config", config);
    vmm.put("/mmds", json!({"a": {"name": "first", "list": [1], "b": {}}}));
    vmm
}

/// Sends one request, and returns the status and the body.
fn request(guest: &Sandbox, line: &str, header: &str) -> (u16, String) {
    let command = format!(r#"exec 3<>/dev/tcp/{ADDRESS}/80 && printf %s "$R" >&3 && cat <&3"#);
    let request = format!("{line} HTTP/1.1\r\nConnection: close\r\n{header}\r\n\r\n");
    let reply = guest.exec(json!({"command": command, "env": {"R": request}})).success();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap_or_default().1.into())
}

fn token(guest: &Sandbox, seconds: u64) -> String {
    let lifetime = format!("X-metadata-token-ttl-seconds: {seconds}");
    let (status, token) = request(guest, "PUT /latest/api/token", &lifetime);
    assert_eq!(status, 200, "{token}");
    format!("X-metadata-token: {token}")
}

#[test]
fn a_guest_reads_metadata_as_text_or_json_whatever_else_it_has_sent() {
    let vmm = configured("V1");
    let guest = start(&vmm);
    assert_eq!(request(&guest, "GET /a//", "A: b"), (200, "b/\nlist\nname".into()));
    assert_eq!(request(&guest, "GET /a/list", "Accept: application/json"), (200, "[1]".into()));
    for (line, status) in [("GET /a/list", 501), ("GET /z", 404), ("POST /", 405), ("\u{7}", 400)] {
        assert_eq!(request(&guest, line, "A: b").0, status, "{line}");
    }

    let frames =
        json!({"argv": ["python3", "-S", "-", ADDRESS], "stdin": include_str!("guest/frames.py")});
    guest.exec(frames).success();
    let long = "0123456789".repeat(5000);
    vmm.request("PATCH", "/mmds", json!({"long": long}));
    let both = guest.run(&format!("curl -sS --noproxy '*' {ADDRESS}/long {ADDRESS}/a/name"));
    assert!(both == long + "first", "{} bytes", both.len());
}

#[test]
fn a_token_is_needed_expires_and_passes_no_restore() {
    let vmm = configured("V2");
    let parent = start(&vmm);
    let read = |guest: &Sandbox, token: &str| request(guest, "GET /a/name", token);
    let brief = token(&parent, 1);
    let lasting = token(&parent, 600);
    assert_eq!(read(&parent, &lasting), (200, "first".into()));
    assert_eq!(read(&parent, "A: b").0, 401);
    let prolonged = lasting.replacen(": 0", ": 1", 1);
    assert_eq!(read(&parent, &prolonged).0, 401);
    let proxied = "X-metadata-token-ttl-seconds: 9\r\nX-Forwarded-For: a";
    assert_eq!(request(&parent, "PUT /latest/api/token", proxied).0, 400);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(read(&parent, &brief).0, 401);

    parent.checkpoint();
    let child = parent.fork_with(json!({"taps": [{"eth0": "tap1"}]})).remove(0);
    let own = token(&child, 600);
    let statuses = [(&child, &own), (&child, &lasting), (&parent, &own), (&parent, &lasting)];
    assert_eq!(statuses.map(|(guest, token)| read(guest, token).0), [200, 401, 401, 200]);
    parent.rollback();
    assert_eq!(read(&parent, &lasting).0, 401);
}

#[test]
fn a_cpu_template_and_the_metadata_service_outlast_a_load_with_overrides() {
    let vmm = configured("V1");
    vmm.request("PATCH", "/machine-config", json!({"vcpu_count": 2, "smt": true}));
    let no_aes = json!([{"register": "ecx", "bitmap": format!("0b0{}", "x".repeat(25))}]);
    let leaf = json!({"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": no_aes});
    vmm.put("/cpu-config", json!({"cpuid_modifiers": [leaf]}));
    let guest = start(&vmm);
    assert_eq!(guest.run("grep -cw aes /proc/cpuinfo; grep -cw sse2 /proc/cpuinfo"), "0\n2");
    assert_eq!(guest.run("cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list"), "0-1");

    let [state, memory] = ["state", "memory"].map(|name| vmm.folder().join(name));
    vmm.request("PATCH", "/vm", json!({"state": "Paused"}));
    vmm.put("/snapshot/create", json!({"snapshot_path": state, "mem_file_path": memory}));
    let other = isolated_monitor();
    other.put("/mmds", json!({"name": "second"}));
    let load = json!({
        "snapshot_path": state, "mem_file_path": memory, "resume_vm": true,
        "network_overrides": [{"iface_id": "eth0", "host_dev_name": "tap9"}],
        "vsock_override": {"uds_path": "other.sock"},
    });
    other.put("/snapshot/load", load);
    let guest = other.sandbox("default");
    let config: Value = other.get("/vm/config");
    assert_eq!(text(&config["network-interfaces"][0]["host_dev_name"]), "tap9");
    assert!(other.folder().join("other.sock").exists());
    assert_eq!(request(&guest, "GET /name", "A: b"), (200, "second".into()));
    // The loader asks the CPU itself, where the kernel remembers.
    let cpu = guest.run("ld.so --list-diagnostics | grep -F 'features[0x0].cpuid[0x2]='");
    let ecx = u32::from_str_radix(cpu.rsplit("0x").next().unwrap(), 16).unwrap();
    assert_eq!((ecx >> 25 & 1, ecx >> 31), (0, 1), "{cpu}");
    guest.assert_quiet_kernel();
}
