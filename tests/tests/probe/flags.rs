//! Firecracker's flags, config file and exit codes.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// Runs a monitor in `folder` until it ends by itself.
pub fn run(folder: &Path, flags: &[&str], console: &str) -> Output {
    let mut command = Command::new(binary("coppice-vmm"));
    command.current_dir(folder).args(["--api-sock", "api.sock"]).args(flags);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(console.as_bytes()).unwrap();
    wait_until("the monitor to end", || child.try_wait().unwrap().is_some());
    child.wait_with_output().unwrap()
}

#[track_caller]
pub fn assert_fails(output: &Output, code: i32, cause: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && stderr.contains(cause), "{output:?}");
}

fn config() -> Value {
    json!({
        "boot-source": {"kernel_image_path": binary("coppice-probe"), "initrd_path": null},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 32, "smt": false},
        "drives": [], "pmem": [], "balloon": null, "memory-hotplug": null, "cpu-config": null,
    })
}

#[test]
fn the_version_starts_as_firecrackers_does_and_says_coppice() {
    let vmm = Vmm::probe().start();
    let reported = vmm.get("/version");
    let output = run(vmm.folder(), &["--version"], "");
    let printed = String::from_utf8(output.stdout).unwrap();
    let first = format!("Firecracker v{}\n", text(&reported["firecracker_version"]));
    assert!(output.status.success() && printed.starts_with(&first), "{printed}");
    assert!(printed.contains(&format!("Coppice {}", text(&reported["coppice_version"]))));
}

#[test]
fn wrong_flags_exit_with_firecrackers_codes_and_are_named() {
    let builder = Vmm::probe();
    for (flags, code, cause) in [
        (&["--colour"][..], 153, "--colour"),
        (&["--no-api"], 153, "--config-file"),
        (&["--id", "a b"], 153, "--id"),
        (&["--enable-pci"], 153, "--enable-pci is not supported"),
        (&["--seccomp-filter", "f"], 153, "--seccomp-filter is not supported"),
        (&["--level", "loud"], 152, "loud"),
        (&["--log-path", "no/log"], 1, "no/log"),
        (&["--metrics-path", "no/metrics"], 1, "no/metrics"),
        (&["--config-file", "absent.json"], 1, "absent.json"),
    ] {
        assert_fails(&run(builder.folder(), flags, ""), code, cause);
        assert!(!builder.folder().join("api.sock").exists());
    }
}

#[test]
fn a_hangup_exits_with_firecrackers_code() {
    let vmm = Vmm::probe().start();
    kill_process(Pid::from_raw(vmm.pid().try_into().unwrap()).unwrap(), Signal::HUP).unwrap();
    assert_eq!(vmm.wait_for_exit().code(), Some(156));
}

#[test]
fn a_config_file_boots_as_people_save_it_and_its_paths_are_relative() {
    let builder = with_drive();
    let mut config = config();
    config["drives"] = json!([{
        "drive_id": "data", "path_on_host": "drive.img", "is_root_device": false,
        "rate_limiter": null, "field_of_a_later_release": null,
    }]);
    config["vsock"] = json!({"vsock_id": "1", "guest_cid": 3, "uds_path": "v.sock"});
    let saved = format!("\u{feff}{config:#}\n").replace('\n', "\r\n");
    fs::write(builder.folder().join("vm.json"), saved).unwrap();
    let vmm = builder.flag("--config-file", "vm.json").start();
    assert_eq!(vmm.get("/")["state"], "Running");
    wait_until("the probe to boot", || vmm.serial().contains("probe ready"));
    assert_eq!(ask(&vmm.sandbox("default"), "read 3"), original_sector(3));
    assert!(vmm.folder().join("v.sock").exists());
}

#[test]
fn with_no_api_there_is_no_socket_and_the_process_ends_with_its_guest() {
    let builder = Vmm::probe();
    fs::write(builder.folder().join("vm.json"), config().to_string()).unwrap();
    // A monitor that tried to listen would fail on this.
    fs::write(builder.folder().join("api.sock"), "").unwrap();
    let flags = ["--no-api", "--config-file", "vm.json"];
    let output = run(builder.folder(), &flags, "\necho hello; reset\n");
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("hello\n"), "{output:?}");
}

#[test]
fn a_wrong_config_file_is_named_by_its_part() {
    let builder = Vmm::probe();
    for (key, part, cause) in [
        ("boot-source", Value::Null, "no kernel"),
        ("drives", json!({}), "drives: expected a list"),
        ("drives", json!([{"drive_id": "a", "path_on_host": "absent.img"}]), "absent.img"),
        ("pmem", json!([{"id": "a", "path_on_host": "a"}]), "pmem is not supported"),
        ("memory-hotplug", json!({"total_size_mib": 128}), "hotplug is not supported"),
    ] {
        let mut config = config();
        config[key] = part;
        fs::write(builder.folder().join("vm.json"), config.to_string()).unwrap();
        assert_fails(&run(builder.folder(), &["--config-file", "vm.json"], ""), 1, cause);
    }
}

#[test]
fn the_payload_limit_binds_firecrackers_routes_and_not_ours() {
    let vmm = Vmm::probe().flag("--http-api-max-payload-size", 100).start();
    let long = "x".repeat(100);
    assert_400(vmm.try_request("PUT", "/logger", json!({"module": long})), "limit of 100");
    assert_eq!(vmm.create().run(&format!("echo {long}")), long);
}

#[test]
fn what_coppice_lacks_is_refused_by_name() {
    let vmm = Vmm::probe().start();
    let state = [&[0, 0, 0x64, 0x86, 0x84, 0x19, 0x10, 0x07][..], &[0; 100]].concat();
    fs::write(vmm.folder().join("theirs"), state).unwrap();
    for (path, body, cause) in [
        ("/pmem/a", json!({"id": "a", "path_on_host": "a"}), "pmem"),
        ("/hotplug/memory", json!({"total_size_mib": 128}), "hotplug"),
        (
            "/machine-config",
            json!({"vcpu_count": 1, "mem_size_mib": 2, "huge_pages": "2M"}),
            "huge",
        ),
        ("/snapshot/load", json!({"snapshot_path": "theirs", "mem_file_path": "m"}), "Firecracker"),
    ] {
        assert_400(vmm.try_request("PUT", path, body), cause);
    }
}

#[test]
fn the_cap_on_running_sandboxes_follows_the_limit_on_descriptors() {
    let vmm = Vmm::probe().descriptors(256).start();
    for sandbox in (0..80).map(|_| vmm.create()).collect::<Vec<_>>() {
        assert_eq!(sandbox.run("echo here"), "here");
    }
}
