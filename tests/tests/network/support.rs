//! What the network's tests share.

pub use coppice_tests::internet::*;
pub use coppice_tests::*;

#[track_caller]
pub fn set_network(sandbox: &Sandbox, network: Value) {
    let reply =
        sandbox.vmm.put(&format!("{}/network", sandbox.path()), json!({"network": network}));
    assert_eq!(reply["network"], network);
}

#[track_caller]
pub fn audit(vmm: &Vmm, query: &str) -> Vec<Value> {
    serde_json::from_value(vmm.get(&format!("/v1/audit?{query}"))["entries"].take()).unwrap()
}

/// Each of its denials as `DENIED TARGET`, without repeats.
#[track_caller]
pub fn denials(sandbox: &Sandbox) -> Vec<String> {
    let line = |entry: &Value| format!("{} {}", text(&entry["denied"]), text(&entry["target"]));
    let mut lines: Vec<_> =
        audit(sandbox.vmm, &format!("sandbox={}", sandbox.id)).iter().map(line).collect();
    lines.dedup();
    lines
}

/// The `coppice-net` that a monitor has started.
#[track_caller]
pub fn helper_of(vmm: &Vmm) -> u32 {
    let [helper] = children_of(vmm.pid())[..] else { panic!("the monitor has no one child") };
    helper
}

pub fn kill(pid: u32) {
    let pid = rustix::process::Pid::from_raw(pid.cast_signed()).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
}
