//! Firecracker's routes, which address the sandbox `default`. What we lack is refused by name.

mod config_file;
mod devices;
mod draft;
mod metrics;
mod mmds;
mod snapshot;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use coppice_api::bad_request;
use coppice_vmm::{AutoSuspend, ErrorKind, Event, Options, Sandbox, Status, Tags, Tenant};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::exit::Exit;
use crate::flags::Flags;
use crate::http::{Request, Response};
use crate::{DEFAULT, line_writer, log, terminal};
use draft::Draft;
use metrics::Metrics;

type Result<T = Response> = coppice_api::Result<T>;

/// The release of Firecracker whose API these routes follow.
pub const FIRECRACKER_VERSION: &str = "1.12.0";

pub struct Firecracker {
    tenant: Tenant,
    instance_id: String,
    /// What `default` will be, until it is started.
    draft: Mutex<Draft>,
    boot_timer: bool,
    max_payload: usize,
    max_metadata: usize,
    /// So that no patch starts from a document that is being replaced.
    changing_metadata: Mutex<()>,
    metrics: Metrics,
    exit: Sender<Exit>,
}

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

impl Firecracker {
    pub fn new(tenant: Tenant, flags: &Flags, exit: Sender<Exit>) -> Result<Arc<Self>> {
        let this = Arc::new_cyclic(|this| Self {
            tenant,
            instance_id: flags.id.clone(),
            draft: Mutex::default(),
            boot_timer: flags.boot_timer,
            max_payload: flags.http_api_max_payload_size,
            max_metadata: flags.mmds_size_limit.unwrap_or(flags.http_api_max_payload_size),
            changing_metadata: Mutex::default(),
            metrics: Metrics::new(this.clone(), flags),
            exit,
        });
        this.draft.lock().cow_drives = flags.cow_drives;
        if let Some(path) = &flags.metrics_path {
            this.metrics.open(path.clone().into())?;
        }
        Ok(this)
    }

    /// Answers a client, and accounts for that in the log and the metrics. Every error is a 400.
    pub fn serve(&self, request: &Request) -> Response {
        let path: &[&str] = &request.path.iter().map(String::as_str).collect::<Vec<_>>();
        let started = Instant::now();
        let len = request.body.len();
        let limit = self.max_payload;
        let result = if len > limit {
            Err(bad_request(format_args!(
                "a body of {len} bytes is over the limit of {limit}, which \
                 --http-api-max-payload-size sets"
            )))
        } else {
            self.route(request, path)
        };
        let status = result.as_ref().map(|response| response.status);
        self.metrics.count_request(request, path, matches!(status, Ok(..400)), started.elapsed());
        let outcome = status.map_or_else(ToString::to_string, |status| status.to_string());
        tracing::info!("{} /{}: {outcome}", request.method, path.join("/"));
        result.unwrap_or_else(|error| Response::fault(error).with_status(400))
    }

    fn route(&self, request: &Request, path: &[&str]) -> Result {
        match (request.method.as_str(), path) {
            ("GET", []) => return self.describe(),
            ("GET", ["version"]) => {
                let ours = env!("CARGO_PKG_VERSION");
                let versions =
                    json!({"firecracker_version": FIRECRACKER_VERSION, "coppice_version": ours});
                return Response::json(&versions);
            }
            ("GET", ["machine-config"]) => {
                let started = self.started().and_then(|sandbox| sandbox.machine()).ok();
                return Response::json(&self.draft.lock().describe_machine(started.as_ref()));
            }
            ("GET", ["vm", "config"]) => {
                let started = self.started().ok();
                return Response::json(&self.draft.lock().describe(started.as_ref())?);
            }
            ("PUT", ["machine-config"]) => self.draft()?.put_machine(request.json()?),
            ("PATCH", ["machine-config"]) => self.draft()?.patch_machine(request.json()?),
            ("PUT", ["cpu-config"]) => {
                let template = request.json()?;
                self.draft()?.change(|machine| machine.cpu_template = Some(template))
            }
            ("PUT", ["boot-source"]) => self.draft()?.put_boot_source(request.json()?),
            ("PUT", ["drives", id]) => self.draft()?.put_drive(id, request.json()?),
            ("PUT", ["vsock"]) => self.draft()?.put_vsock(request.json()?),
            ("PUT", ["entropy"]) => self.draft()?.put_entropy(request.json()?),
            ("PUT", ["actions"]) => self.act(&request.json()?),
            ("PATCH", ["vm"]) => {
                let Vm { state } = request.json()?;
                self.started()?.set_paused(state == VmState::Paused)
            }
            ("PUT", ["snapshot", "create"]) => self.save(request.json()?),
            ("PUT", ["snapshot", "load"]) => self.load(request.json()?),
            ("PUT", ["logger"]) => self.draft().and_then(|_| {
                let settings: log::Settings = request.json()?;
                settings
                    .apply(&self.instance_id)
                    .map_err(|error| bad_request(log::describe(&error)))
            }),
            ("PUT", ["metrics"]) => self.draft().and_then(|_| self.metrics.open(request.json()?)),
            ("PUT", ["serial"]) => self.draft().and_then(|_| redirect_serial(request.json()?)),
            (_, ["drives" | "network-interfaces" | "balloon", ..]) => {
                return self.devices(request, path);
            }
            (_, ["mmds", rest @ ..]) => return self.mmds(request, rest),
            (_, ["pmem", ..]) => {
                Err(bad_request("pmem is not supported: attach the file as a drive"))
            }
            (_, ["hotplug", ..]) => Err(bad_request("memory hotplug is not supported")),
            _ => Err(request.no_route()),
        }
        .map(|()| Response::empty())
    }

    fn describe(&self) -> Result {
        let state = match self.started().and_then(|sandbox| sandbox.info()).map(|info| info.state) {
            Err(_) => "Not started",
            Ok(Status::Running) => "Running",
            Ok(_) => "Paused",
        };
        Response::json(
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
        let mut options = Options::default();
        let exit = self.exit.clone();
        options.tags = Tags::named(DEFAULT);
        options.auto_suspend = AutoSuspend::Never;
        // Firecracker's users put limits on this process, and count on it to be the VM.
        options.in_process = true;
        options.vsock_path = vsock_path;
        let boot_began = Mutex::new(self.boot_timer.then(Instant::now));
        options.observer = Some(Arc::new(move |event| match event {
            Event::Console(bytes) => terminal::print(bytes),
            Event::Booted => {
                if let Some(took) = boot_began.lock().take().map(|began| began.elapsed()) {
                    let us = took.as_micros();
                    let ms = took.as_millis();
                    tracing::info!("Guest-boot-time = {us:>6} us {ms} ms");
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
        return Err(bad_request("a rate_limiter on the serial port is not supported"));
    }
    let Some(path) = serial_out_path else { return Ok(()) };
    let file = line_writer::open(&path, 0);
    file.map(terminal::redirect)
        .map_err(|error| bad_request(format_args!("cannot open {path:?}: {error}")))
}

/// Refuses any value of the field but those that we support.
fn only(field: &str, value: Option<&String>, supported: &[&str]) -> Result<()> {
    match value {
        Some(value) if !supported.contains(&value.as_str()) => Err(bad_request(format_args!(
            "{field} {value:?} is not supported; Coppice has {}",
            supported.join(", ")
        ))),
        _ => Ok(()),
    }
}
