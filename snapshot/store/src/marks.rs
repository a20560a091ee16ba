//! Marking a sandbox's record as stale, so that the next process knows what a crash has cost.
//!
//! A mark is an empty file beside the record. So it needs no transaction, and hardly any disk.

use std::fs::File;

use coppice_api::{Result, SandboxId, host};

use crate::Store;
use crate::folder::{SANDBOXES, stale_mark};

impl Store {
    /// Says that a sandbox may have gone on since its record. Returns once that would survive power loss.
    pub fn mark_stale(&self, id: SandboxId) -> Result<()> {
        let path = self.folder.path(SANDBOXES, &stale_mark(id));
        File::create(&path).map_err(host(&format!("create {path:?}")))?;
        Ok(self.folder.sync(SANDBOXES)?)
    }

    /// Takes that back.
    pub fn unmark_stale(&self, id: SandboxId) -> Result<()> {
        Ok(self.folder.remove(SANDBOXES, &[stale_mark(id)])?)
    }
}
