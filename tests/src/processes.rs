//! The processes that a monitor has started.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// The name of a worker's process.
pub const WORKER: &str = "coppice-worker";

/// The parent of a process that has not ended.
fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    fields.next()?.parse().ok()
}

/// Whether it has not ended.
pub fn is_alive(pid: u32) -> bool {
    parent_of(pid).is_some()
}

/// Its name, or none if it has gone.
pub fn name_of_process(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().into()
}

/// Every living process, with its parent.
fn all() -> Vec<(u32, u32)> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    pids.filter_map(|pid| Some((pid, parent_of(pid)?))).collect()
}

/// The living children of a process.
pub fn children_of(parent: u32) -> Vec<u32> {
    all().into_iter().filter(|&(_, its)| its == parent).map(|(pid, _)| pid).collect()
}

/// Its living descendants that have this name, the nearest first.
pub fn descendants_named(ancestor: u32, name: &str) -> Vec<u32> {
    let all = all();
    let mut family = vec![ancestor];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        family.extend(all.iter().filter(|&&(_, its)| its == parent).map(|(pid, _)| pid));
        next += 1;
    }
    family.into_iter().skip(1).filter(|&pid| name_of_process(pid) == name).collect()
}

/// Signals a process that a test has started. Returns whether it was still there.
pub fn signal(pid: u32, signal: Signal) -> bool {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).is_ok()
}

/// Kills one that must still be there, and waits for its end.
#[track_caller]
pub fn kill(pid: u32) {
    assert!(signal(pid, Signal::KILL), "{pid} has gone");
    crate::wait_until("a killed process to end", || !is_alive(pid));
}
