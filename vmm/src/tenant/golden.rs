//! Golden snapshots: an image, booted and warmed once, kept in files that every tenant can map.

use std::collections::HashMap;
use std::fmt::Debug;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::INIT;
use coppice_snapshot::file::Paths;
use coppice_snapshot::{Base, Lifetime, Place, SnapshotId};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::image::{Action, Recipe, Warm};
use super::{Entry, Image, Shared};
use crate::cancel::PATIENT;
use crate::error::{ErrorKind, Result, host};
use crate::layer_id::LayerId;
use crate::machine::Machine;
use crate::sandbox::{
    AutoSuspend, Call, Cell, CellError, CellResult, Options, Sandbox, SandboxInner, Tags,
};
use crate::snapshot::Snapshot;
use crate::store::SnapshotHandle;

/// How long each warm-up call may take, before the tenant's time scale.
const WARM_LIMIT: Duration = Duration::from_secs(600);
/// With much less, the kernel has no room to unpack its initrd, and says only that it has no root.
const LINUX_NEEDS_MIB: u64 = 128;

/// Which version of each family is in the tree. Whoever loads or builds one holds its inner lock.
#[derive(Default)]
pub struct Loaded(Mutex<HashMap<String, Arc<Mutex<Option<Root>>>>>);

struct Root {
    version: String,
    id: SnapshotId,
}

struct Files {
    state: PathBuf,
    memory: PathBuf,
}

impl Files {
    /// A jail's user reads them through a mount, to which only their own mode matters. They may be
    /// somebody else's, and then stay as they are.
    fn set_public(&self, public: bool) {
        let mode = Permissions::from_mode(if public { 0o444 } else { 0o400 });
        for path in [&self.memory, &self.state] {
            let _ = fs::set_permissions(path, mode.clone());
        }
    }
}

/// It keeps out the host's other users, whom the folder of an image's files may be keeping out too.
fn create_private_folder(path: &Path) -> std::io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// It polls, since virtio-fs passes on no other kind of wait.
fn wait_for_lock(file: File) -> std::io::Result<File> {
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

impl Shared {
    /// The image's golden snapshot in the tree: loaded if it is not there, and built if need be.
    pub(super) fn golden(
        self: &Arc<Self>,
        image: &Image,
    ) -> Result<(SnapshotId, Arc<SnapshotHandle>)> {
        let recipe = Recipe::read(&self.images, image, &self.host.cpu)?;
        let root = self.goldens.0.lock().entry(recipe.family.clone()).or_default().clone();
        let mut root = root.lock();
        if let Some(Root { id, .. }) = root.as_ref().filter(|root| root.version == recipe.version) {
            let handle = self.registry.lock().tree.get(*id).map(|node| node.value.handle.clone());
            let usable = |handle: &Arc<SnapshotHandle>| {
                handle.resident().is_some_and(|golden| golden.check().is_ok())
            };
            if let Some(handle) = handle.filter(usable) {
                return Ok((*id, handle));
            }
        }
        let snapshot = self.load_or_build(&recipe);
        let snapshot = Arc::new(
            snapshot.map_err(|error| error.context(format_args!("image {:?}", recipe.name)))?,
        );
        let id = SnapshotId::from_bits(snapshot.id.0 as u64);
        let mut registry = self.registry.lock();
        let handle = match registry.tree.get(id) {
            // It came back from the store, but the file is shared with other tenants.
            Some(node) => {
                node.value.handle.make_resident(snapshot);
                node.value.handle.clone()
            }
            None => {
                registry.check_snapshot_fits(None, &Tags::default())?;
                let handle = SnapshotHandle::new(snapshot);
                let entry = Entry { golden: true, ..Entry::new(handle.clone(), &Tags::default()) };
                registry.put_snapshot(
                    Place { id, parent: None, order: 0, owner: None },
                    Lifetime::Pinned,
                    entry,
                );
                handle
            }
        };
        *root = Some(Root { version: recipe.version, id });
        Ok((id, handle))
    }

    fn load_or_build(self: &Arc<Self>, recipe: &Recipe) -> Result<Snapshot> {
        let path = |suffix: &str| self.golden.join(format!("{}.{suffix}", recipe.family));
        let [state, memory] =
            ["state", "memory"].map(|kind| path(&format!("{}.{kind}", recipe.version)));
        let files = Files { state, memory };

        // Other processes share the folder. If it is read-only to us, loading needs no lock.
        let lock = create_private_folder(&self.golden).and_then(|()| File::create(path("lock")));
        let lock = lock.and_then(wait_for_lock);
        // The files are only a cache, so whatever is wrong with them is mended by building anew.
        let snapshot = self.load(&files).or_else(|error| {
            if files.state.exists() {
                self.warn(format_args!(
                    "building the golden snapshot of {:?} anew: {error}",
                    recipe.name
                ));
            }
            lock.as_ref()
                .map_err(host(&format!("write a golden snapshot in {:?}", self.golden)))?;
            self.build(recipe, &files)?;
            self.remove_other_versions(recipe);
            self.load(&files)
        })?;
        files.set_public(recipe.public);
        Ok(snapshot)
    }

    fn load(&self, Files { state, memory }: &Files) -> Result<Snapshot> {
        let (snapshot, _) = self.loader().load(Paths { state, memory })?;
        // The state is written last, so a memory file that is newer has been tampered with.
        let modified = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok();
        if modified(memory) > modified(state) {
            return Err(ErrorKind::WrongState.because(format_args!("{memory:?} has been changed")));
        }
        // Every process that loads these files gives it the same id, so a store keeps it once.
        let hash = Sha256::digest(fs::read(state).map_err(host(&format!("read {state:?}")))?);
        let id = LayerId(hash.iter().fold(0, |id, &byte| id << 8 | u128::from(byte)));
        Ok(Snapshot { id, ..snapshot })
    }

    fn build(self: &Arc<Self>, recipe: &Recipe, files: &Files) -> Result<()> {
        let machine =
            Machine::new(recipe.machine.clone(), self.host.cpu.clone(), Some(recipe.name.clone()))?;
        let options = Options { auto_suspend: AutoSuspend::Never, ..Options::default() };
        // It is in no registry, so nobody else can see it.
        let sandbox = self.handle(SandboxInner::new(self, options, machine, None)?);
        // Saving needs the disk's digest, which can be worked out during the boot.
        for drive in &recipe.machine.drives {
            self.digests.learn(&Base::open(&drive.path)?);
        }
        let built = sandbox.boot(&recipe.source).and_then(|()| {
            self.warm(&sandbox, recipe).map_err(|error| {
                let console = String::from_utf8_lossy(&sandbox.console()).into_owned();
                let mut tail: Vec<_> = console.lines().rev().take(10).collect();
                tail.reverse();
                let mib = recipe.machine.memory_mib;
                let small = format!(" in {mib} MiB (Coppice's Linux needs {LINUX_NEEDS_MIB})");
                let small = if mib < LINUX_NEEDS_MIB { small.as_str() } else { "" };
                ErrorKind::GuestFailed.because(format_args!(
                    "it did not start{small}: {error}; its console ends: {tail:?}"
                ))
            })?;
            sandbox.settle()?;
            sandbox.save(&files.state, &files.memory)
        });
        sandbox.discard();
        built
    }

    fn warm(&self, sandbox: &Sandbox, recipe: &Recipe) -> Result<()> {
        sandbox.await_boot()?;
        if recipe.grows {
            let grow = Call::argv([INIT, "disk", "grow"]).apart();
            self.run_warm(sandbox, grow).map_err(|error| error.context("cannot grow its disk"))?;
        }
        for Warm { action, optional } in &recipe.warm {
            let (done, what): (_, &dyn Debug) = match action {
                Action::Run(argv) => (self.run_warm(sandbox, Call::argv(argv)), argv),
                Action::Start(argv) => (sandbox.spawn(&Call::argv(argv), PATIENT).map(drop), argv),
                Action::Cell(language, code) => {
                    (self.run_warm_cell(sandbox, Cell::new(*language, code)), code)
                }
            };
            if !optional {
                done.map_err(|why| why.context(format_args!("the warm-up call {what:?} failed")))?;
            }
        }
        Ok(())
    }

    fn run_warm_cell(&self, sandbox: &Sandbox, mut cell: Cell) -> Result<()> {
        cell.timeout = Some(self.scaled(WARM_LIMIT));
        let why = match sandbox.run_cell(&cell, PATIENT)? {
            (outcome, _) if outcome.success() => return Ok(()),
            (_, CellResult { error: Some(CellError { name, message, .. }), .. }) => {
                format!("{name:.100}: {message:.1000}")
            }
            (outcome, _) => format!("exit code {}", outcome.exit_code),
        };
        Err(ErrorKind::GuestFailed.because(why))
    }

    fn run_warm(&self, sandbox: &Sandbox, mut call: Call) -> Result<()> {
        let limit = self.scaled(WARM_LIMIT);
        call.timeout = Some(limit);
        let outcome = sandbox.exec_with_silence(&call, PATIENT, limit)?;
        if outcome.success() {
            return Ok(());
        }
        let stderr =
            String::from_utf8_lossy(&outcome.stderr[outcome.stderr.len().saturating_sub(1000)..]);
        let exit = || format!("exit code {}, {stderr:?}", outcome.exit_code);
        Err(ErrorKind::GuestFailed.because(outcome.guest_failure.clone().unwrap_or_else(exit)))
    }

    /// VMs that map them are unharmed.
    fn remove_other_versions(&self, recipe: &Recipe) {
        for entry in fs::read_dir(&self.golden).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let rest =
                name.to_str().and_then(|name| name.strip_prefix(&recipe.family)?.strip_prefix('.'));
            if let Some((version, "state" | "memory")) = rest.and_then(|rest| rest.split_once('.'))
                && version != recipe.version
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
