//! What several topics need.

use std::fmt::Debug;
use std::fs;
use std::time::Duration;

pub use coppice_tests::*;

pub const MIB: u64 = 1 << 20;
pub const PAGES_PER_MIB: u64 = 256;
/// Sectors in the drive of [`with_drive`].
pub const SECTORS: u64 = 256;
/// Halts for about a day, but answers pings and can be killed.
pub const WAIT: &str = "sleep 0xffffffffffff";
/// The most pages that an operation may move beyond those that the test dirtied.
pub const SLACK: u64 = 64;

/// A monitor whose default image is the probe with a drive, which [`original_sector`] describes.
pub fn with_drive() -> Builder {
    let builder = Vmm::probe();
    let rootfs = builder.folder().join("drive.img");
    fs::write(&rootfs, drive_contents()).unwrap();
    let kernel = binary("coppice-probe");
    builder.image("default", json!({"kernel": kernel, "rootfs": rootfs, "memory_mib": 32}))
}

pub fn drive_contents() -> Vec<u8> {
    (0..SECTORS).flat_map(|sector| original_sector(sector).to_le_bytes().repeat(64)).collect()
}

pub fn original_sector(sector: u64) -> u64 {
    1_000_000 + sector
}

/// The numbers in the last line that a command answers.
#[track_caller]
pub fn numbers(sandbox: &Sandbox, command: &str) -> Vec<u64> {
    let answer = sandbox.run(command);
    answer.lines().last().unwrap().split(' ').map(|word| word.parse().unwrap()).collect()
}

/// The first of [`numbers`]. For `state`, that is the value of the last change.
#[track_caller]
pub fn ask(sandbox: &Sandbox, command: &str) -> u64 {
    numbers(sandbox, command)[0]
}

/// Starts a call, and returns once the guest has done `first` and moved on to `then`.
pub fn start_call(sandbox: &Sandbox, first: &str, then: &str, atomic: bool) -> Client {
    let before = sandbox.console();
    let command = format!("{first}; flood 5; {then}");
    let call = sandbox.begin("exec", json!({"command": command, "atomic": atomic}));
    wait_until("the call to start", || {
        let console = sandbox.console();
        console != before && console.ends_with("abcde\n")
    });
    call
}

/// Starts a call that keeps the sandbox busy until its connection is dropped.
pub fn occupy(sandbox: &Sandbox) -> Client {
    start_call(sandbox, "echo", WAIT, false)
}

/// Gives something that must not happen the time to happen.
pub fn linger() {
    std::thread::sleep(scaled(0.3));
}

/// Varies where in the guest's work the next request lands.
pub fn jitter(rng: &mut Rng) {
    std::thread::sleep(Duration::from_micros(rng.below(400)));
}

pub fn count_in_state(vmm: &Vmm, state: &str) -> usize {
    vmm.sandboxes().iter().filter(|sandbox| sandbox["state"] == state).count()
}

pub fn snapshot_bytes(vmm: &Vmm) -> u64 {
    let bytes = vmm.metric(r#"coppice_memory_bytes{kind="snapshots"}"#);
    format!("{bytes:.0}").parse().unwrap()
}

/// Waits until `holds` is true of what the monitor's process holds.
#[track_caller]
pub fn wait_for_usage(vmm: &Vmm, before: Usage, holds: impl Fn(Usage) -> bool) {
    eventually(|| {
        let now = vmm.usage();
        holds(now).then_some(()).ok_or_else(|| format!("{before:?} has become {now:?}"))
    });
}

/// Asserts a 400 whose message has `cause` in any case, whatever its code.
#[track_caller]
pub fn assert_400<T: Debug>(result: Result<T, Error>, cause: &str) {
    let error = result.expect_err("the request should have been refused");
    assert!(matches!(error, Error::Api { status: 400, .. }), "{error:?}");
    let named = error.to_string().to_lowercase().contains(&cause.to_lowercase());
    assert!(named, "the error does not name {cause:?}: {error}");
}

/// Configures `default` through Firecracker's routes, with a call channel, and leaves it unstarted.
pub fn configure_default(vmm: &Vmm) {
    vmm.put("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 32}));
    vmm.put("/boot-source", json!({"kernel_image_path": binary("coppice-probe")}));
    vmm.put("/vsock", json!({"guest_cid": 3, "uds_path": "vsock.sock"}));
    vmm.put("/entropy", json!({}));
}

pub fn start_default(vmm: &Vmm) -> Sandbox<'_> {
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    wait_until("the probe to boot", || vmm.serial().contains("probe ready"));
    vmm.sandbox("default")
}

pub fn boot_default(vmm: &Vmm) -> Sandbox<'_> {
    configure_default(vmm);
    start_default(vmm)
}

/// Sets `default` to `Paused` or `Resumed`.
pub fn set_state(vmm: &Vmm, state: &str) {
    vmm.request("PATCH", "/vm", json!({"state": state}));
}

/// Types a command on the serial console of `default`, and returns the line that it answers.
pub fn ask_serial(vmm: &Vmm, command: &str) -> String {
    let seen = vmm.serial().len();
    vmm.serial_write(&format!("{command}\n"));
    eventually(|| {
        let answer = vmm.serial()[seen..].strip_suffix('\n').map(str::to_owned);
        answer.ok_or_else(|| format!("no answer to {command}"))
    })
}
