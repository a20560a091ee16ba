//! Firecracker's metrics: a line of JSON each minute and on request, of what has happened since
//! the line before.

mod devices;
mod shape;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Weak;
use std::time::{Duration, UNIX_EPOCH};

use coppice_api::bad_request;
use coppice_vmm::{ErrorKind, Role};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Firecracker, Result};
use crate::flags::Flags;
use crate::http::Request;
use crate::line_writer::LineWriter;
use crate::log;

const PERIOD: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    metrics_path: PathBuf,
    emit_id: Option<bool>,
    properties: Option<BTreeMap<String, String>>,
}

impl From<PathBuf> for Settings {
    fn from(metrics_path: PathBuf) -> Self {
        Self { metrics_path, emit_id: None, properties: None }
    }
}

/// Numbers by group and field.
#[derive(Clone, Default)]
struct Table(BTreeMap<(String, String), u64>);

impl Table {
    fn at(&mut self, group: &str, field: &str) -> &mut u64 {
        self.0.entry((group.into(), field.into())).or_default()
    }
}

struct Output {
    file: LineWriter,
    settings: Settings,
    /// The totals at the last line that was written. A dropped line's counts are in the next.
    reported: Table,
}

pub struct Metrics {
    api: Weak<Firecracker>,
    totals: Mutex<Table>,
    /// Times, of which a line has the latest.
    times: Mutex<Table>,
    output: Mutex<Option<Output>>,
}

impl Metrics {
    pub fn new(api: Weak<Firecracker>, flags: &Flags) -> Self {
        let mut times = Table::default();
        if let Some(start) = flags.start_time_us {
            *times.at("api_server", "process_startup_time_us") =
                since(libc::CLOCK_MONOTONIC, start);
        }
        if let Some(start) = flags.start_time_cpu_us {
            *times.at("api_server", "process_startup_time_cpu_us") =
                since(libc::CLOCK_PROCESS_CPUTIME_ID, start)
                    .saturating_add(flags.parent_cpu_time_us.unwrap_or(0));
        }
        Self { api, totals: Mutex::default(), times: Mutex::new(times), output: Mutex::default() }
    }

    pub fn open(&self, settings: Settings) -> Result<()> {
        let mut output = self.output.lock();
        let path = &settings.metrics_path;
        if output.is_some() {
            return Err(ErrorKind::WrongState.because("the metrics have a file already"));
        }
        let file = LineWriter::open(path).map_err(|error| {
            bad_request(format_args!("cannot open the metrics file {path:?}: {error}"))
        })?;
        let api = self.api.clone();
        let flush_periodically = move || {
            loop {
                std::thread::sleep(PERIOD);
                let Some(api) = api.upgrade() else { return };
                api.flush_metrics();
            }
        };
        Role::Control.spawn("metrics", flush_periodically).map_err(|error| {
            ErrorKind::Host.because(format_args!("cannot start a thread: {error}"))
        })?;
        *output = Some(Output { file, settings, reported: Table::default() });
        Ok(())
    }

    pub fn count_request(&self, request: &Request, path: &[&str], done: bool, took: Duration) {
        if let Some((group, name)) = request_counter(&request.method, path) {
            let mut totals = self.totals.lock();
            *totals.at(group, &format!("{name}_count")) += 1;
            *totals.at(group, &format!("{name}_fails")) += u64::from(!done);
        }
        if let Some(name) = done.then(|| timed_operation(request, path)).flatten() {
            let mut times = self.times.lock();
            *times.at("latencies_us", name) = micros(took);
            *times.at("latencies_us", &format!("vmm_{name}")) = micros(took);
        }
    }
}

impl Firecracker {
    /// Writes a line, if there is a file for it and room there.
    pub fn flush_metrics(&self) {
        let Metrics { totals, times, output, .. } = &self.metrics;
        let Some(Output { file, settings, reported }) = &mut *output.lock() else { return };
        let mut now = totals.lock().clone();
        *now.at("logger", "missed_log_count") = log::missed();
        devices::add_mmds(&mut now, self.tenant.metadata().counters());
        let mut line = shape::zeros();
        for (device, counters) in self.started().map(|vm| vm.counters()).unwrap_or_default() {
            devices::add(&mut now, &mut line, &device, counters);
        }

        let times = times.lock().clone();
        let news = now.0.iter().map(|(key, total)| {
            // The devices' totals start again if `default` is deleted and made anew.
            (key, total.checked_sub(*reported.at(&key.0, &key.1)).unwrap_or(*total))
        });
        for ((group, field), value) in news.chain(times.0.iter().map(|(key, time)| (key, *time))) {
            if let Some(slot) = line.get_mut(group).and_then(|group| group.get_mut(field)) {
                *slot = value.into();
            }
        }
        line["utc_timestamp_ms"] = json!(micros(UNIX_EPOCH.elapsed().unwrap_or_default()) / 1000);
        if settings.emit_id == Some(true) {
            line["id"] = json!(self.instance_id);
        }
        if let Some(properties) = &settings.properties {
            line["properties"] = json!(properties);
        }

        if file.write_line(&line.to_string()) {
            *reported = now;
        } else {
            *totals.lock().at("logger", "missed_metrics_count") += 1;
        }
    }
}

fn request_counter(method: &str, path: &[&str]) -> Option<(&'static str, &'static str)> {
    let group = match method {
        "GET" => "get_api_requests",
        "PUT" => "put_api_requests",
        "PATCH" => "patch_api_requests",
        _ => return None,
    };
    let name = match path.first().copied().unwrap_or_default() {
        "" => "instance_info",
        "actions" => "actions",
        "boot-source" => "boot_source",
        "cpu-config" => "cpu_cfg",
        "drives" => "drive",
        "logger" => "logger",
        "machine-config" => "machine_cfg",
        "metrics" => "metrics",
        "mmds" => "mmds",
        "network-interfaces" => "network",
        "serial" => "serial",
        "version" => "vmm_version",
        "vsock" => "vsock",
        _ => return None,
    };
    Some((group, name))
}

fn timed_operation(request: &Request, path: &[&str]) -> Option<&'static str> {
    let has = |field: &str, value: &str| request.json::<Value>().is_ok_and(|b| b[field] == value);
    Some(match path {
        ["vm"] if has("state", "Paused") => "pause_vm",
        ["vm"] => "resume_vm",
        ["snapshot", "create"] if has("snapshot_type", "Diff") => "diff_create_snapshot",
        ["snapshot", "create"] => "full_create_snapshot",
        ["snapshot", "load"] => "load_snapshot",
        _ => return None,
    })
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

/// The microseconds by which a clock is past `start`.
fn since(clock: libc::clockid_t, start: u64) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(clock, &raw mut now) };
    (now.tv_sec * 1_000_000 + now.tv_nsec / 1000).unsigned_abs().saturating_sub(start)
}
