//! `/snapshot/create` and `/snapshot/load`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use coppice_api::bad_request;
use coppice_vmm::{ErrorKind, Sandbox, Status, Tenant};
use serde::Deserialize;

use super::{Firecracker, Result, only};

/// Near the start of Firecracker's state files for x86-64.
const FIRECRACKER_MAGIC: [u8; 6] = [0x64, 0x86, 0x84, 0x19, 0x10, 0x07];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
    snapshot_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoadSnapshot {
    snapshot_path: PathBuf,
    mem_file_path: Option<PathBuf>,
    mem_backend: Option<MemoryBackend>,
    resume_vm: Option<bool>,
    network_overrides: Option<Vec<NetworkOverride>>,
    vsock_override: Option<VsockOverride>,
    huge_pages: Option<String>,
    clock_realtime: Option<bool>,
    /// Dirty pages are always tracked.
    #[serde(rename = "track_dirty_pages")]
    _track_dirty_pages: Option<bool>,
    #[serde(rename = "enable_diff_snapshots")]
    _enable_diff_snapshots: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NetworkOverride {
    iface_id: String,
    host_dev_name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VsockOverride {
    uds_path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MemoryBackend {
    backend_type: String,
    backend_path: PathBuf,
}

impl Firecracker {
    pub(super) fn save(&self, create: CreateSnapshot) -> Result<()> {
        only("snapshot_type", create.snapshot_type.as_ref(), &["Full", "Diff"])?;
        let sandbox = self.started()?;
        if sandbox.info()?.state == Status::Running {
            return Err(
                ErrorKind::WrongState.because("the VM must be paused first, with PATCH /vm")
            );
        }
        let diff = create.snapshot_type.as_deref() == Some("Diff");
        let save = if diff { Sandbox::save_changes } else { Sandbox::save };
        save(&sandbox, &create.snapshot_path, &create.mem_file_path)
    }

    pub(super) fn load(&self, load: LoadSnapshot) -> Result<()> {
        let (memory, from_handler) = match (load.mem_file_path, load.mem_backend) {
            (Some(path), None) => (path, false),
            (None, Some(MemoryBackend { backend_type, backend_path })) => {
                only("backend_type", Some(&backend_type), &["File", "Uffd"])?;
                (backend_path, backend_type == "Uffd")
            }
            _ => return Err(bad_request("give one of mem_backend and mem_file_path")),
        };
        only("huge_pages", load.huge_pages.as_ref(), &["None", "Snapshot"])?;
        if load.clock_realtime == Some(true) {
            return Err(bad_request(
                "clock_realtime is not supported: a guest's clock goes on from where it was",
            ));
        }
        let draft = self.draft()?;
        draft.check_untouched()?;
        let paused = load.resume_vm != Some(true);
        let mut options = self.default_options(load.vsock_override.map(|vsock| vsock.uds_path));
        let overrides = load.network_overrides.into_iter().flatten();
        options.taps = overrides.map(|new| (new.iface_id, new.host_dev_name)).collect();
        let start = if from_handler { Tenant::load_from_handler } else { Tenant::load };
        start(&self.tenant, &load.snapshot_path, &memory, options, paused).map_err(|error| {
            if !is_firecrackers(&load.snapshot_path) {
                return error;
            }
            bad_request(format_args!(
                "{:?} is a state file of Firecracker's, which Coppice cannot load: boot the guest \
                 here, and take the snapshot again",
                load.snapshot_path
            ))
        })?;
        self.connect();
        Ok(())
    }
}

fn is_firecrackers(state: &Path) -> bool {
    let mut head = [0; 16];
    state.is_file()
        && File::open(state).and_then(|mut file| file.read_exact(&mut head)).is_ok()
        && head.windows(FIRECRACKER_MAGIC.len()).any(|bytes| bytes == FIRECRACKER_MAGIC)
}
