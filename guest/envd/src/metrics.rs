//! How busy and how full the guest is.

use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use serde_json::{Value, json};

/// How long the CPUs are watched.
const WINDOW: Duration = Duration::from_millis(100);

pub async fn sample() -> io::Result<Value> {
    let (total_before, idle_before) = cpu_ticks()?;
    tokio::time::sleep(WINDOW).await;
    let (total, idle) = cpu_ticks()?;
    let idle_share = idle.saturating_sub(idle_before) as f64 / (total - total_before).max(1) as f64;

    let memory = fs::read_to_string("/proc/meminfo")?;
    let bytes = |field: &str| {
        let kib = memory.lines().find_map(|line| numbers(line.strip_prefix(field)?).next());
        kib.unwrap_or(0) << 10
    };
    let disk = rustix::fs::statvfs("/")?;
    let now = Timestamp::now();
    Ok(json!({
        "timestamp": now.to_string(),
        "timestampUnix": now.as_second(),
        "cpuCount": std::thread::available_parallelism()?,
        "cpuUsedPct": 100.0 * (1.0 - idle_share).max(0.0),
        "memTotal": bytes("MemTotal:"),
        "memUsed": bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        "memCache": bytes("Cached:"),
        "diskTotal": disk.f_blocks * disk.f_frsize,
        "diskUsed": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    }))
}

/// All of them since boot, and those that were idle or waiting for a disk.
fn cpu_ticks() -> io::Result<(u64, u64)> {
    let stat = fs::read_to_string("/proc/stat")?;
    let all_cpus = stat.lines().next().unwrap_or_default();
    Ok((numbers(all_cpus).take(8).sum(), numbers(all_cpus).skip(3).take(2).sum()))
}

fn numbers(text: &str) -> impl Iterator<Item = u64> {
    text.split_whitespace().filter_map(|word| word.parse().ok())
}
