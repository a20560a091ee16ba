//! Firecracker's routes, which address the sandbox `default`. What we lack is refused by name.

mod draft;

use std::path::PathBuf;
use std::sync::Arc;

use coppice_vmm::{AutoSuspend, ErrorKind, Event, Options, Sandbox, Status, Tags};
use serde::Deserialize;
use serde_json::json;

use super::{Api, DEFAULT, Request, Response, Result, bad, body, json, no_route};
use crate::{Exit, terminal};
pub use draft::Draft;

/// The release of Firecracker whose API these routes follow.
const FIRECRACKER_VERSION: &str = "1.12.0";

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
struct CreateSnapshot {
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
    snapshot_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LoadSnapshot {
    snapshot_path: PathBuf,
    mem_file_path: Option<PathBuf>,
    mem_backend: Option<MemoryBackend>,
    resume_vm: Option<bool>,
    /// Dirty pages are always tracked.
    #[serde(rename = "track_dirty_pages", alias = "enable_diff_snapshots")]
    _track_dirty_pages: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MemoryBackend {
    backend_type: String,
    backend_path: PathBuf,
}

impl Api {
    pub(super) fn firecracker(&self, request: &Request, path: &[&str]) -> Result {
        match (request.method.as_str(), path) {
            ("GET", []) => return self.describe(),
            ("GET", ["version"]) => {
                return json(&json!({"firecracker_version": FIRECRACKER_VERSION, "coppice_version": env!("CARGO_PKG_VERSION")}));
            }
            ("GET", ["machine-config"]) => {
                let started = self.started().and_then(|sandbox| sandbox.info()).ok();
                return json(&self.draft.lock().describe_machine(started));
            }
            ("PUT", ["machine-config"]) => self.draft()?.put_machine(body(request)?),
            ("PATCH", ["machine-config"]) => self.draft()?.patch_machine(body(request)?),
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
        only("action_type", Some(action_type), &["InstanceStart"])?;
        let draft = self.draft()?;
        let (machine, source, vsock_path) = draft.finish()?;
        self.tenant.boot(machine, &source, self.default_options(vsock_path))?;
        terminal::attach(&self.tenant);
        Ok(())
    }

    fn save(&self, create: CreateSnapshot) -> Result<()> {
        only("snapshot_type", create.snapshot_type.as_ref(), &["Full"])?;
        let sandbox = self.started()?;
        if sandbox.info()?.state == Status::Running {
            return Err(
                ErrorKind::WrongState.because("the VM must be paused first, with PATCH /vm")
            );
        }
        sandbox.save(&create.snapshot_path, &create.mem_file_path)
    }

    fn load(&self, load: LoadSnapshot) -> Result<()> {
        let memory = match (load.mem_file_path, load.mem_backend) {
            (Some(path), None) => path,
            (None, Some(MemoryBackend { backend_type, backend_path })) => {
                only("backend_type", Some(&backend_type), &["File"]).map(|()| backend_path)?
            }
            _ => return Err(bad("give one of mem_backend and mem_file_path")),
        };
        let draft = self.draft()?;
        draft.check_untouched()?;
        let paused = load.resume_vm != Some(true);
        self.tenant.load(&load.snapshot_path, &memory, self.default_options(None), paused)?;
        terminal::attach(&self.tenant);
        Ok(())
    }

    fn default_options(&self, vsock_path: Option<PathBuf>) -> Options {
        let (mut options, exit) = (Options::default(), self.exit.clone());
        options.tags = Tags::named(DEFAULT);
        options.auto_suspend = AutoSuspend::Never;
        options.vsock_path = vsock_path;
        options.observer = Some(Arc::new(move |event| match event {
            Event::Console(bytes) => terminal::print(bytes),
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
