//! Firecracker's log and metrics.

use std::fs::{self, File};
use std::io::Read;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};

use crate::support::*;

fn flush(vmm: &Vmm) {
    vmm.put("/actions", json!({"action_type": "FlushMetrics"}));
}

fn read(vmm: &Vmm, name: &str) -> String {
    fs::read_to_string(vmm.folder().join(name)).unwrap()
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn total(lines: &[Value], group: &str, field: &str) -> u64 {
    lines.iter().map(|line| number(&line[group][field])).sum()
}

#[test]
fn the_log_has_a_line_for_each_request_whatever_its_path_holds() {
    let vmm = Vmm::probe().flag("--id", "vm-1").flag("--log-path", "log").start();
    vmm.put("/logger", json!({"show_level": true, "module": null}));
    assert_400(vmm.try_request("GET", "/a%0Aforged", Value::Null), "no route");
    let log = read(&vmm, "log");
    assert!(log.lines().all(|line| line.starts_with("20") && line.contains(" [vm-1:")), "{log}");
    assert!(log.lines().last().unwrap().contains(":INFO] GET /a forged"), "{log}");

    vmm.put("/logger", json!({"level": "Warning"}));
    vmm.get("/");
    assert_eq!(read(&vmm, "log"), log);
    assert_400(vmm.try_request("PUT", "/logger", json!({"level": "loud"})), "loud");
}

#[test]
fn a_line_of_metrics_counts_what_has_happened_since_the_last() {
    let vmm = Vmm::probe().flag("--start-time-us", 0).start();
    vmm.put("/metrics", json!({"metrics_path": "metrics"}));
    assert_400(vmm.try_request("PUT", "/metrics", json!({"metrics_path": "other"})), "already");
    boot_default(&vmm);
    vmm.get("/version");
    set_state(&vmm, "Paused");
    flush(&vmm);
    flush(&vmm);

    let lines = parse(&read(&vmm, "metrics"));
    let [.., before, last] = &lines[..] else { panic!("{lines:?}") };
    let versions =
        [before, last].map(|line| number(&line["get_api_requests"]["vmm_version_count"]));
    assert_eq!(versions, [1, 0]);
    let metrics = ["metrics_count", "metrics_fails"].map(|f| total(&lines, "put_api_requests", f));
    assert_eq!(metrics, [2, 1]);
    assert!(number(&last["latencies_us"]["pause_vm"]) > 0);
    assert!(number(&last["api_server"]["process_startup_time_us"]) > 0);
}

#[test]
fn a_drive_is_counted_by_itself_and_with_its_kind() {
    let vmm = with_drive().flag("--metrics-path", "metrics").start();
    vmm.put("/drives/data", json!({"drive_id": "data", "path_on_host": "drive.img"}));
    boot_default(&vmm).run("read 1; read 2; write 3 4");
    flush(&vmm);
    let lines = parse(&read(&vmm, "metrics"));
    for group in ["block", "block_data"] {
        assert_eq!(
            ["read_bytes", "write_count"].map(|field| total(&lines, group, field)),
            [1024, 1]
        );
    }
}

#[test]
fn full_fifos_hold_up_nothing_and_tear_no_line() {
    let builder = Vmm::probe();
    for name in ["log", "metrics"] {
        mkfifoat(CWD, builder.folder().join(name), Mode::RUSR | Mode::WUSR).unwrap();
    }
    let vmm = builder.flag("--log-path", "log").flag("--metrics-path", "metrics").start();
    boot_default(&vmm);
    (0..1500).for_each(|_| flush(&vmm));

    let fifo = rustix::fs::open(vmm.folder().join("metrics"), OFlags::NONBLOCK, Mode::empty());
    let mut fifo = File::from(fifo.unwrap());
    let mut text = String::new();
    fifo.read_to_string(&mut text).unwrap_err();
    flush(&vmm);
    fifo.read_to_string(&mut text).unwrap_err();
    let lines = parse(&text);
    assert_eq!(total(&lines, "put_api_requests", "actions_count"), 1501);
    assert_eq!(total(&lines, "logger", "missed_metrics_count") + lines.len() as u64, 1502);
    assert!(total(&lines, "logger", "missed_log_count") > 0);
}

#[test]
#[ignore = "waits for a minute"]
fn metrics_are_written_each_minute_unasked() {
    let vmm = Vmm::probe().flag("--metrics-path", "metrics").start();
    std::thread::sleep(std::time::Duration::from_secs(60));
    wait_until("a line of metrics", || read(&vmm, "metrics").ends_with("}\n"));
}

#[test]
fn the_serial_console_can_go_to_a_file() {
    let vmm = Vmm::probe().start();
    vmm.put("/serial", json!({"serial_out_path": "console"}));
    configure_default(&vmm);
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    wait_until("the probe to boot", || read(&vmm, "console").contains("probe ready"));
    assert_eq!(vmm.serial(), "");
}
