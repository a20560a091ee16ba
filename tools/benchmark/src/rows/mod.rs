//! The rows, and the loop that they share.

mod counts;
mod durable;
mod footprint;
mod fork;
mod gateway;
mod io;
mod lazy;
mod linux;
mod remote;
mod replay;
mod rollback;
mod wasm;
mod workers;

use anyhow::{Context, Result};

use crate::bench::Bench;
use crate::report::{Baseline, Guest, Measured, Sample, Spec};

const fn row(
    name: &'static str,
    target: f64,
    measure: fn(&Bench) -> Result<Measured>,
    measures: &'static str,
) -> Spec {
    Spec { name, measures, target, unit: "us", guest: Guest::Probe, measure }
}

impl Spec {
    const fn in_bytes(self) -> Self {
        Self { unit: "bytes", ..self }
    }

    const fn in_pages(self) -> Self {
        Self { unit: "pages", ..self }.on_linux()
    }

    const fn on_linux(self) -> Self {
        Self { guest: Guest::Linux, ..self }
    }
}

#[rustfmt::skip]
pub static ROWS: &[Spec] = &[
    row("rollback_10m", 1.25, rollback::ten_mib,
        "rollback of 10 MiB, scattered anew each round"),
    row("rollback_1m", 0.04, rollback::one_mib,
        "rollback of 1 MiB, scattered anew each round"),
    row("checkpoint_10m", 1.5, rollback::checkpoint,
        "checkpoint of 10 MiB, with older snapshots deleted between rounds"),
    row("cycle_10m", 1.5, rollback::cycle,
        "rollback, then dirtying the same 10 MiB, less that work in an untracked guest"),
    row("cycle_moving", 0.3, rollback::moving_cycle,
        "rollback, then dirtying another 10 MiB; the baseline does that work too"),
    row("rollback_big_ram", 1.5, rollback::big_ram,
        "rollback_1m with 8 GiB, all touched"),
    row("rollback_deep", 1.2, rollback::deep,
        "rollback_1m under 1,000 snapshots of 16 pages each"),
    row("fork_1", 0.1, fork::one,
        "fork of a running sandbox that dirtied 1 MiB once, before its first fork"),
    row("fork_100", 0.15, fork::hundred,
        "100 such forks, their answers and refilling the pool, against 100 reloads"),
    row("fork_memory", 0.02, footprint::forks,
        "a monitor with 100 running forks of a snapshot of 200 MiB; each has read 1 MiB of it").in_bytes(),
    row("idle_memory", 0.03, footprint::idle,
        "each of 50,000 suspended sandboxes, all different, less its own pages").in_bytes(),
    row("wake", 0.1, fork::wake,
        "a call to a suspended sandbox that is 1 MiB from its golden image"),
    row("lazy_load", 0.1, lazy::load,
        "a new monitor, and in it a sandbox of a stored snapshot of 512 MiB"),
    row("lazy_work", 1.5, lazy::work,
        "that load, and then dirtying 10 MiB; the baseline does that work too"),
    row("fork_cold", 0.2, fork::cold,
        "fork_1, with no VM that took its faults ahead"),
    row("replay_python", 0.1, replay::python,
        "rollback, then the writes of a real `python3 -c pass`; the baseline makes them too"),
    row("replay_gcc", 0.2, replay::gcc,
        "the same for a real compile"),
    row("atomic_reply", 1.2, replay::atomic_reply,
        "those writes of Python's as a failing atomic call after 100 ms of quiet, as the SDKs make it"),
    row("durable_checkpoint", 2.0, durable::checkpoint,
        "a named checkpoint of 10 MiB of random bytes, with older ones deleted between rounds"),
    row("gateway_call", 2.0, gateway::call,
        "a call through the gateway, on a kept connection"),
    row("remote_load", 0.15, remote::load,
        "the first answer of lazy_load's snapshot, from a registry 30 ms away, with nothing cached"),
    row("worker_rollback_1m", 1.15, workers::rollback_1m,
        "rollback_1m, against itself with no workers"),
    row("worker_rollback_10m", 1.15, workers::rollback_10m,
        "rollback_10m, the same"),
    row("worker_rollback_own", 1.15, workers::rollback_own,
        "rollback of 5 MiB to pages that are not the golden file's, and so come from the monitor; the same"),
    row("worker_fork_1", 1.15, workers::fork_1,
        "fork_1, the same"),
    row("wasm_call", 0.05, wasm::call,
        "a warm JSON query in the Wasm runner, with its reset, against spawning a native build"),
    row("wasm_rollback", 1.25, wasm::rollback,
        "reverting 10 MiB of a stateful tool's 512 MiB heap, scattered anew each round"),
    row("wasm_fuel", 2.0, wasm::fuel,
        "a JSON query over 20,000 records that counts fuel, against an epoch deadline alone"),
    row("pages_false", 1.0, counts::undo_false,
        "what a failing atomic `false` moves").in_pages(),
    row("pages_python", 1.0, counts::undo_python,
        "the same for `python3 -c pass`").in_pages(),
    row("pages_reading", 1.0, counts::undo_reading,
        "the same for reading 62 MiB of the image").in_pages(),
    row("pages_gcc", 1.0, counts::undo_gcc,
        "the same for compiling an empty `main`").in_pages(),
    row("pages_freed", 1.0, counts::keep_freed,
        "what a checkpoint keeps after a process used 64 MiB and exited").in_pages(),
    row("pages_file", 1.0, counts::keep_file,
        "the pages and blocks that it keeps after a file of 32 MiB was written and synced").in_pages(),
    row("linux_wasm", 0.5, wasm::linux,
        "a JSON query through the socket and the guest, against a native build run there").on_linux(),
    row("linux_atomic", 0.3, linux::atomic,
        "a failing atomic Python call right after another; the baseline makes the call too").on_linux(),
    row("linux_fork", 0.5, linux::fork,
        "fork, to a Python call's result; the baseline makes the call too").on_linux(),
    row("linux_boot", 0.9, io::boot,
        "starting a monitor and booting Linux, to the prompt of a shell that is its init").on_linux(),
    row("block_io", 1.0, io::block,
        "a guest writes 128 MiB to a drive and reads it back, with direct I/O of 1 MiB").on_linux(),
    row("vsock_io", 1.0, io::vsock,
        "a guest sends 128 MiB over vsock and receives as much").on_linux(),
    // Last, since it leaves the host's network.
    row("net_io", 1.0, io::net,
        "a guest sends 128 MiB by TCP over a TAP and receives as much").on_linux(),
];

/// Rounds that are run and not counted, so that neither side pays for a cold start.
const WARM_UP: u64 = 3;

/// Runs `round`, which measures the row and then its baseline, `count` times.
fn alternate(
    baseline: Baseline,
    count: u64,
    round: impl FnMut(u64) -> Result<(Sample, f64)>,
) -> Result<Measured> {
    alternate_after(WARM_UP, baseline, count, round)
}

fn alternate_after(
    warm_up: u64,
    baseline: Baseline,
    count: u64,
    mut round: impl FnMut(u64) -> Result<(Sample, f64)>,
) -> Result<Measured> {
    let rounds = (0..warm_up + count).map(|n| round(n).with_context(|| format!("round {n}")));
    let rounds = rounds.collect::<Result<Vec<_>>>()?.split_off(warm_up as usize);
    Ok(Measured { baseline, rounds })
}

fn sample((value, pages): (f64, u64)) -> Sample {
    Sample { value, pages: Some(pages) }
}
