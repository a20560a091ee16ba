//! The public face of a sandbox. It joins the state machine to the table and to the store, which
//! that does not know.

mod code;
mod code_answer;
mod devices;
mod files;
mod moves;
mod ports;
mod processes;
mod stream;

use std::sync::Arc;

use coppice_api::{Result, SandboxId, SandboxInfo, UpdateRequest};
use coppice_vm::CancelToken;

use crate::durability::Durability;
use crate::metrics::Operation;
use crate::sandbox::{Call, Change, Outcome, SandboxInner};
use crate::table::SandboxTable;
use crate::volumes::Volumes;
pub use code::{Cell, CellStream};
pub use code_answer::CellOutput;
pub use files::{GuestPath, Upload};
pub(crate) use files::{conclude, judge, senseless};
pub use moves::Fork;
pub use processes::Logs;
pub use stream::{Chunk, Stream};

/// A handle on a sandbox, for any number of threads. Dropping it does not delete the sandbox.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) inner: Arc<SandboxInner>,
    table: Arc<SandboxTable>,
    durability: Arc<Durability>,
    volumes: Arc<Volumes>,
    /// The tenant's shutdown cancels it too.
    cancel: CancelToken,
}

impl Sandbox {
    pub(crate) fn new(
        inner: Arc<SandboxInner>,
        table: Arc<SandboxTable>,
        durability: Arc<Durability>,
        volumes: Arc<Volumes>,
    ) -> Self {
        let cancel = inner.services().shutdown.clone();
        Self { inner, table, durability, volumes, cancel }
    }

    /// A handle on the same sandbox, whose methods give up when `cancel` is cancelled. A call is then
    /// killed, and rolled back if it is atomic.
    pub fn with_cancel(&self, cancel: &CancelToken) -> Self {
        Self { cancel: CancelToken::child_of(&[&self.cancel, cancel]), ..self.clone() }
    }

    /// Its id.
    pub fn id(&self) -> SandboxId {
        self.inner.id
    }

    /// Describes it.
    pub fn info(&self) -> Result<SandboxInfo> {
        self.inner.info()
    }

    /// Changes its labels or its lifetime, without waking it.
    pub fn update(&self, request: UpdateRequest) -> Result<()> {
        self.inner.update(request)?;
        if !self.inner.has_record() {
            // Its first record may be on its way, with the old ones.
            self.inner.services().catalog.lock().note_change(self.id());
            return Ok(());
        }
        let stored =
            self.durability.amend(&self.inner, |settings| self.inner.copy_terms_to(settings));
        stored.map_err(|error| error.context("the sandbox has changed, but not in the store"))
    }

    /// Runs a call, waking the sandbox if need be.
    pub fn exec(&self, call: &Call) -> Result<Outcome> {
        let _change = self.begin_change()?;
        self.durability.make_room();
        self.inner.exec(call, call.to_request(None)?, &self.cancel)
    }

    /// Holds the guest still in its VM, or lets it go on. Calls are refused meanwhile.
    pub fn set_paused(&self, paused: bool) -> Result<()> {
        self.inner.report_loss()?;
        self.durability.make_room();
        self.inner.set_paused(paused, &self.cancel)
    }

    /// Gives its VM back, once the calls under way have ended. Its next call wakes it. With a store,
    /// it is durable when this returns, unless it is ephemeral.
    pub fn suspend(&self) -> Result<()> {
        self.inner.report_loss()?;
        self.durability.make_room();
        self.inner.suspend(&self.cancel, || {
            let stored = self.durability.persist_sandbox(&self.inner);
            stored.map_err(|error| error.context("the sandbox is suspended, but not durable"))
        })
    }

    /// Frees it from its lease, if it has one, so that it stays until it is deleted.
    pub fn detach(&self) -> Result<()> {
        let mut catalog = self.inner.services().catalog.lock();
        catalog.release(self.id())?;
        catalog.note_change(self.id());
        drop(catalog);
        self.durability.amend(&self.inner, |settings| settings.lease = None)?;
        self.durability.persist_sandbox(&self.inner)
    }

    /// Ends it and its calls, and frees the unnamed snapshots that only it held. If this fails, it
    /// is gone all the same, but the store may still have it after a crash.
    ///
    /// The volumes that it writes take its copies as their contents first. While the host cannot store
    /// those, it stays, suspended, and this fails.
    pub fn delete(&self) -> Result<()> {
        let timer = self.inner.services().metrics.start(Operation::Delete);
        self.table.delete(&self.inner);
        if self.inner.retirement.is_doomed() {
            self.volumes.save(&self.inner)?;
        }
        self.durability.flush_deletions()?;
        timer.finish(0);
        Ok(())
    }

    /// Comes before whatever the store will have to keep.
    fn begin_change(&self) -> Result<Change<'_>> {
        self.inner.report_loss()?;
        self.durability.catch_up(&self.inner, &self.cancel);
        self.inner.begin_change()
    }

    fn sibling(&self, inner: Arc<SandboxInner>) -> Self {
        Self::new(inner, self.table.clone(), self.durability.clone(), self.volumes.clone())
    }
}
