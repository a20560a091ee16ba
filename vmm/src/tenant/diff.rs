//! Finding the two states of a comparison.

use std::sync::Arc;

use coppice_api::{ErrorKind, Result};
use coppice_protocol::Selection;
use coppice_store::SnapshotHandle;

use super::Tenant;
use crate::diff::{Comparison, Side};
use crate::handle::Sandbox;
use crate::sandbox::{Options, Origin};

impl Tenant {
    /// Compares the selected files under `path`. Each state is a snapshot, or else a sandbox as it is
    /// now, by id or name. With no `from`, that is where the sandbox `to` would roll back to.
    pub fn compare(
        &self,
        from: Option<&str>,
        to: &str,
        path: &str,
        selection: &Selection,
    ) -> Result<Comparison> {
        let older = from.and_then(|name| self.unless_snapshot(name));
        let newer = if from.is_some() { self.unless_snapshot(to) } else { Some(self.sandbox(to)?) };
        let old = match from {
            Some(from) => self.state_of(from, older.as_ref(), newer.as_ref())?,
            None => newer.as_ref().and_then(|it| it.inner.rollback_target()).ok_or_else(|| {
                ErrorKind::WrongState.because("the sandbox has no snapshot to be compared with")
            })?,
        };
        let new = self.state_of(to, newer.as_ref(), older.as_ref())?;
        let cwd = newer.or(older).and_then(|sandbox| sandbox.inner.cwd.clone());
        let side = |name: &str, state| -> Result<Side> {
            let cwd = cwd.clone();
            let options = Options { cwd, frozen: true, ephemeral: true, ..Options::default() };
            let sandbox = self.handle(self.table.unlisted(options, Origin::Snapshot(state))?);
            Ok(Side { name: name.into(), sandbox: sandbox.with_cancel(&self.cancel) })
        };
        let old = side(from.unwrap_or("the last checkpoint"), old)?;
        Comparison::new(old, side(to, new)?, path, selection)
    }

    /// The sandbox with this id or name, unless a snapshot has that name too.
    fn unless_snapshot(&self, name: &str) -> Option<Sandbox> {
        let is_snapshot = !self.services.catalog.lock().tree.named(name, None).is_empty();
        self.sandbox(name).ok().filter(|_| !is_snapshot)
    }

    /// A snapshot's name means what it does to the sandbox on the `other` side.
    fn state_of(
        &self,
        name: &str,
        sandbox: Option<&Sandbox>,
        other: Option<&Sandbox>,
    ) -> Result<Arc<SnapshotHandle>> {
        if let Some(sandbox) = sandbox {
            return sandbox.with_cancel(&self.cancel).present_state();
        }
        let catalog = self.services.catalog.lock();
        match catalog.snapshot(name, other.map(Sandbox::id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(catalog.missing("snapshot or sandbox", name))
            }
            found => found.map(|(_, handle)| handle),
        }
    }
}
