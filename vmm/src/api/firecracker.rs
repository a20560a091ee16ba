//! Firecracker's routes, which address the sandbox `default`. What we lack is refused by name.

mod config_file;
mod devices;
mod draft;
mod metrics;
mod mmds;
mod snapshot;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use coppice_vmm::{AutoSuspend, ErrorKind, Event, Options, Sandbox, Status, Tags};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Api, DEFAULT, Request, Response, Result, bad, body, json, no_route};
use crate::{Exit, line_writer, log, terminal};
pub use draft::Draft;
pub use metrics::Metrics;

/// The release of Firecracker whose API these routes follow.
pub const FIRECRACKER_VERSION: &str = "1.12.0";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Action {
    action_type: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Vm {
    state: VmState,
}

#[derive(Deserialize, PartialEq)]
enum VmState {
    Paused,
    Resumed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Serial {
    serial_out_path: Option<PathBuf>,
    rate_limiter: Option<IgnoredAny>,
}

impl Api {
    /// Answers a client, and accounts for that in the log and the metrics.
    pub(super) fn serve_firecracker(&self, request: &Request, path: &[&str]) -> Result {
        let (started, len, limit) = (Instant::now(), request.body.len(), self.max_payload);
        let result = if len > limit {
            Err(bad(format_args!(
                "a body of {len} bytes is over the limit of {limit}, which \
                 --http-api-max-payload-size sets"
            )))
        } else {
            self.firecracker(request, path)
        };
        let status = result.as_ref().map(|response| response.status);
        self.metrics.count_request(request, path, matches!(status, Ok(..400)), started.elapsed());
        let outcome = status.map_or_else(ToString::to_string, |status| status.to_string());
        log::info(format_args!("{} /{}: {outcome}", request.method, path.join("/")));
        result
    }

    fn firecracker(&self, request: &Request, path: &[&str]) -> Result {
        match (request.method.as_str(), path) {
            ("GET", []) => return self.describe(),
            ("GET", ["version"]) => {
                return json(&json!({"firecracker_version": FIRECRACKER_VERSION, "coppice_version": env!("CARGO_PKG_VERSION")}));
            }
            ("GET", ["machine-config"]) => {
                let started = self.started().and_then(|sandbox| sandbox.machine()).ok();
                return json(&self.draft.lock().describe_machine(started.as_ref()));
            }
            ("GET", ["vm", "config"]) => {
let started = self.started().ok();
return json(&self.draft.lock().describe(started.as_ref())?);
}
            ("PUT", ["machine-config"]) => self.draft()?.put_machine(body(request)?),
            ("PATCH", ["machine-config"]) => self.draft()?.patch_machine(body(request)?),
            ("PUT", ["cpu-config"]) => {
                let template = body(request)?;
                self.draft()?.change(|machine| machine.cpu_template = Some(template))
            }
            ("PUT", ["boot-source"]) => self.draft()?.put_boot_source(body(request)?),
            ("PUT", ["drives", id]) => self.draft()?.put_drive(id, body(request)?),
            ("PUT", ["vsock"]) => self.draft()?.put_vsock(body(request)?),
            ("PUT", ["entropy"]) => self.draft()?.put_entropy(body(request)?),
            ("PUT", ["actions"]) => self.act(&body(request)?),
            ("PATCH", ["vm"]) => {
                let Vm { state } = body(request)?;
                self.started()?.set_paused(state == VmState::Paused)
            }
            ("PUT", ["snapshot", "create"]) => self.save(body(request)?),
            ("PUT", ["snapshot", "load"]) => self.load(body(request)?),
            ("PUT", ["logger"]) => self.draft().and_then(|_| {
                let settings: log::Settings = body(request)?;
                settings.apply(&self.instance_id).map_err(|error| bad(format_args!("{error:#}")))
            }),
            ("PUT", ["metrics"]) => self.draft().and_then(|_| self.metrics.open(body(request)?)),
            ("PUT", ["serial"]) => self.draft().and_then(|_| redirect_serial(body(request)?)),
            (_, ["drives" | "network-interfaces" | "balloon", ..]) => return self.devices(request, path),
            (_, ["mmds", rest @ ..]) => return self.mmds(request, rest),
            (_, ["pmem", ..]) => Err(bad("pmem is not supported: attach the file as a drive")),
            (_, ["hotplug", ..]) => Err(bad("memory hotplug is not supported")),
            _ => Err(no_route(request)),
        }
        .map(|()| Response::empty())
    }

    fn describe(&self) -> Result {
        let state = match self.started().and_then(|sandbox| sandbox.info()).map(|info| info.state) {
            Err(_) => "Not started",
            Ok(Status::Running) => "Running",
            Ok(_) => "Paused",
        };
        json(
            &json!({"app_name": "Coppice", "id": self.instance_id, "state": state, "vmm_version": FIRECRACKER_VERSION}),
        )
    }

    fn act(&self, Action { action_type }: &Action) -> Result<()> {
        only(
            "action_type",
            Some(action_type),
            &["InstanceStart", "FlushMetrics", "SendCtrlAltDel"],
        )?;
        match action_type.as_str() {
            "FlushMetrics" => self.started().map(|_| self.flush_metrics()),
            "SendCtrlAltDel" => self.started()?.send_ctrl_alt_del(),
            _ => self.start(),
        }
    }

    fn start(&self) -> Result<()> {
        let draft = self.draft()?;
        let (machine, source, vsock_path) = draft.finish()?;
        let mut options = self.default_options(vsock_path);
        options.taps.clone_from(&draft.taps);
        self.tenant.boot(machine, &source, options)?;
        self.connect();
        Ok(())
    }

    /// What follows once `default` has been booted or loaded.
    fn connect(&self) {
        terminal::attach(&self.tenant);
        self.flush_metrics();
    }

    fn default_options(&self, vsock_path: Option<PathBuf>) -> Options {
        let (mut options, exit) = (Options::default(), self.exit.clone());
        options.tags = Tags::named(DEFAULT);
        options.auto_suspend = AutoSuspend::Never;
        options.vsock_path = vsock_path;
        let boot_began = Mutex::new(self.boot_timer.then(Instant::now));
        options.observer = Some(Arc::new(move |event| match event {
            Event::Console(bytes) => terminal::print(bytes),
            Event::Booted => {
                if let Some(took) = boot_began.lock().take().map(|began| began.elapsed()) {
                    let (us, ms) = (took.as_micros(), took.as_millis());
                    log::info(format_args!("Guest-boot-time = {us:>6} us {ms} ms"));
                }
            }
            Event::Stopped { reason, failed } => {
                drop(exit.send(Exit::GuestStopped { reason: reason.into(), failed }))
            }
            _ => {}
        }));
        options
    }

    fn started(&self) -> Result<Sandbox> {
        let sandbox = self.tenant.sandbox(DEFAULT);
        sandbox.map_err(|_| {
            ErrorKind::WrongState.because("this is not possible before the VM has started")
        })
    }

    fn draft(&self) -> Result<parking_lot::MutexGuard<'_, Draft>> {
        let draft = self.draft.lock();
        match self.started() {
            Ok(_) => {
                Err(ErrorKind::WrongState.because("this is not possible after the VM has started"))
            }
            Err(_) => Ok(draft),
        }
    }
}

fn redirect_serial(Serial { serial_out_path, rate_limiter }: Serial) -> Result<()> {
    if rate_limiter.is_some() {
        return Err(bad("a rate_limiter on the serial port is not supported"));
    }
    let Some(path) = serial_out_path else { return Ok(()) };
    let file = line_writer::open(&path, 0);
    file.map(terminal::redirect).map_err(|error| bad(format_args!("cannot open {path:?}: {error}")))
}

/// Refuses any value of the field but those that we support.
fn only(field: &str, value: Option<&String>, supported: &[&str]) -> Result<()> {
    match value {
        Some(value) if !supported.contains(&value.as_str()) => Err(bad(format_args!(
            "{field} {value:?} is not supported; Coppice has {}",
            supported.join(", ")
        ))),
        _ => Ok(()),
    }
}
