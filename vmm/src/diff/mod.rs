//! What differs between the files of two snapshots.
//!
//! The host never reads a guest's file system. A throwaway sandbox of each snapshot, with its users'
//! processes frozen, lists and hashes its own. For a patch, the older sends its files to the newer.

mod compare;
mod listing;
mod side;

use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use coppice_api::{Change, ChangeKind, ErrorKind, Result, host};
use coppice_confine::monitor::Role;
use coppice_protocol::Selection;

use crate::handle::conclude;
use compare::{Difference, compare};
pub use side::Side;

/// How many bytes of paths go to a guest in one call.
const BATCH_BYTES: usize = 1 << 20;

/// The changes in one folder, from one snapshot to another.
pub struct Comparison {
    old: Side,
    new: Side,
    root: PathBuf,
    /// In the order of a listing.
    differences: Vec<Difference>,
}

impl Comparison {
    pub(crate) fn new(old: Side, new: Side, path: &str, selection: &Selection) -> Result<Self> {
        let root = new.resolve(path)?;
        let mut before = old.list(&root)?;
        let mut after = new.list(&root)?;
        let differences = compare(&mut before, &mut after)?;
        if before.is_missing() && after.is_missing() {
            let why = format_args!("neither {} nor {} has {root:?}", old.name, new.name);
            return Err(ErrorKind::NotFound.because(why));
        }
        let mut this = Self { old, new, root, differences: Vec::new() };
        for batch in batches(&differences) {
            let selected = this.select(batch, selection)?;
            let settled = this.settle(selected)?;
            this.differences.extend(settled);
        }
        Ok(this)
    }

    /// Each path that differs, from the guest's root.
    pub fn changes(self) -> Vec<Change> {
        let root = self.root.components().collect::<PathBuf>().into_os_string().into_vec();
        let change = |Difference { kind, path, .. }| match (&root[..], &path[..]) {
            (b"/", _) => Change::new(kind, path),
            (_, b"/") => Change::new(kind, root.clone()),
            _ => Change::new(kind, [&root[..], &path].concat()),
        };
        let mut changes: Vec<_> = self.differences.into_iter().map(change).collect();
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        changes
    }

    /// Writes a patch for `git apply`, with paths relative to the folder.
    pub fn write_patch(mut self, out: &mut dyn Write) -> Result<()> {
        self.differences.retain(|difference| !difference.is_folder());
        if self.differences.iter().any(|difference| difference.path == b"/") {
            let why = format_args!("a patch is of a folder, and {:?} is none", self.root);
            return Err(ErrorKind::BadRequest.because(why));
        }
        for batch in batches(&self.differences) {
            let changes = batch.iter().flat_map(|it| it.record(it.is_folder())).collect();
            let bundle = self.old.start("bundle", &self.root, Some(changes))?;
            let patch = Arc::new(self.new.start("patch", &self.root, None)?);
            let mut input = Input(patch.clone());
            let sender = Role::Control.spawn("bundle", move || {
                let sent = conclude(&bundle, &mut input);
                input.0.close_input();
                sent
            });
            let sender = sender.map_err(host("start a thread"))?;
            let written = conclude(&patch, out).inspect_err(|_| patch.cancel());
            match sender.join() {
                // The newer side stopped reading, and knows why.
                Ok(Err(error)) if error.kind() == ErrorKind::Cancelled => {
                    written.and(Err(error))?
                }
                Ok(sent) => sent.and(written)?,
                Err(_) => return Err(ErrorKind::Host.because("the older files could not be sent")),
            }
        }
        Ok(())
    }

    /// A path is judged by the `.gitignore` files of each side that has it, and stays if one keeps it.
    fn select<'a>(
        &self,
        batch: &'a [Difference],
        selection: &Selection,
    ) -> Result<Vec<&'a Difference>> {
        if *selection == Selection::default() {
            return Ok(batch.iter().collect());
        }
        let ask = |side: &Side, index: usize| {
            let record = |it: &Difference| it.record(it.folders[index] == Some(true));
            side.select(&self.root, selection, batch.iter().map(record).collect())
        };
        let verdicts = ask(&self.old, 0)?.into_iter().zip(ask(&self.new, 1)?);
        let stays = |(difference, (by_old, by_new)): &(&Difference, _)| match difference.kind {
            ChangeKind::Added => *by_new,
            ChangeKind::Deleted => *by_old,
            ChangeKind::Modified => *by_old || *by_new,
        };
        Ok(batch.iter().zip(verdicts).filter(stays).map(|(difference, _)| difference).collect())
    }

    /// Drops those that were only touched.
    fn settle(&self, batch: Vec<&Difference>) -> Result<Vec<Difference>> {
        let in_doubt = batch.iter().filter(|it| it.is_in_doubt);
        let paths: Vec<_> = in_doubt.map(|it| &it.path[..]).collect();
        let old = self.old.hash(&self.root, &paths)?;
        let new = self.new.hash(&self.root, &paths)?;
        let mut differs = old.iter().zip(&new).map(|(old, new)| old != new);
        let is_change = |it: &&Difference| !it.is_in_doubt || differs.next() == Some(true);
        Ok(batch.into_iter().filter(is_change).cloned().collect())
    }
}

fn batches(mut rest: &[Difference]) -> impl Iterator<Item = &[Difference]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let has_room = |difference: &&Difference| {
            let had_room = bytes < BATCH_BYTES;
            bytes += difference.cost();
            had_room
        };
        let count = rest.iter().take_while(has_room).count();
        rest.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

/// A call's stdin.
struct Input(Arc<crate::handle::Stream>);

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let is_taken = self.0.write(bytes);
        is_taken.then_some(bytes.len()).ok_or(std::io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
