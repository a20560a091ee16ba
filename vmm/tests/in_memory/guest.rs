//! A guest that is a few pages and a tiny shell.
//!
//! A command is steps with `;` between them: `read`, `write PAGE VALUE`, `eat MIB`, `fail`, `crash`
//! and `hang`.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_api::{Error, Result};
use coppice_machine::Snapshot;
use coppice_protocol::Exit;
use coppice_snapshot::{Memory, PAGE_SIZE, PageNumber};
use coppice_vm::{CallEnd, CancelToken, Finished, Output, PendingCall, WaitLimits};
use parking_lot::Mutex;

pub const PAGES: usize = 6;

/// The byte that fills each page.
pub type Contents = [u8; PAGES];

pub struct Guest {
    /// What it was at its last capture or revert.
    clean: Memory,
    dirty: BTreeMap<u32, u8>,
    pub private_bytes: u64,
    pub stop_reason: Option<String>,
    hanging: Vec<Arc<Ending>>,
}

#[derive(Default)]
struct Ending {
    end: Mutex<Option<CallEnd>>,
    ended: CancelToken,
}

pub struct GuestCall {
    ending: Arc<Ending>,
    stdout: Vec<u8>,
}

impl Guest {
    pub fn new(clean: Memory) -> Self {
        Self {
            clean,
            dirty: BTreeMap::new(),
            private_bytes: 0,
            stop_reason: None,
            hanging: Vec::new(),
        }
    }

    pub fn check_running(&self) -> Result<()> {
        self.stop_reason.as_ref().map_or(Ok(()), |reason| Err(Error::stopped(reason)))
    }

    pub fn is_unobserved(&self) -> bool {
        self.stop_reason.is_none() && self.hanging.iter().all(|call| call.ended.is_cancelled())
    }

    pub fn run(&mut self, command: &str) -> Result<GuestCall> {
        self.check_running()?;
        let mut stdout = Vec::new();
        let mut end = Some(CallEnd::Exited(Exit::default(), None));
        for step in command.split(';') {
            match step.split_whitespace().collect::<Vec<_>>()[..] {
                [] => {}
                ["read"] => stdout = (0..PAGES as u32).map(|page| self.read(page)).collect(),
                ["write", page, value] => {
                    self.dirty.insert(page.parse().unwrap(), value.parse().unwrap());
                }
                ["eat", mib] => self.private_bytes += mib.parse::<u64>().unwrap() << 20,
                ["fail"] => end = Some(CallEnd::Exited(Exit { code: 1, ..Exit::default() }, None)),
                ["crash"] => {
                    self.stop_reason = Some("it crashed".into());
                    end = Some(CallEnd::GuestFailed("it crashed".into()));
                }
                ["hang"] => end = None,
                _ => panic!("the guest has no step {step:?}"),
            }
        }
        let ending = Arc::new(Ending::default());
        match end {
            Some(end) => ending.finish(end),
            None => self.hanging.push(ending.clone()),
        }
        Ok(GuestCall { ending, stdout })
    }

    /// Its memory, and how many pages that stored.
    pub fn capture(&mut self) -> Result<(Memory, usize)> {
        self.check_running()?;
        let mut memory = self.clean.clone();
        for (&page, &value) in &self.dirty {
            let kept = self.clean.pool().keep(&[&[value; PAGE_SIZE]])?;
            memory.insert([PageNumber(page)].into_iter().zip(kept));
        }
        self.clean = memory.clone();
        Ok((memory, std::mem::take(&mut self.dirty).len()))
    }

    /// Returns how many pages that moved.
    pub fn revert(&mut self, target: &Snapshot) -> usize {
        let pages = self.dirty.len() + self.clean.diff(&target.memory).len();
        self.end_calls(&CallEnd::RolledBack);
        *self = Self::new(target.memory.clone());
        pages
    }

    pub fn end_calls(&mut self, end: &CallEnd) {
        for ending in self.hanging.drain(..) {
            ending.finish(end.clone());
        }
    }

    fn read(&self, page: u32) -> u8 {
        let clean = || self.clean.page(PageNumber(page)).unwrap()[0];
        self.dirty.get(&page).copied().unwrap_or_else(clean)
    }
}

impl Ending {
    fn finish(&self, end: CallEnd) {
        *self.end.lock() = Some(end);
        self.ended.cancel();
    }
}

impl PendingCall for GuestCall {
    fn wait(self: Box<Self>, _: WaitLimits, cancel: &CancelToken) -> Finished {
        let over = CancelToken::child_of(&[cancel, &self.ending.ended]);
        let _unpark = over.unpark_on_cancel();
        while !over.is_cancelled() {
            std::thread::park();
        }
        let end = self.ending.end.lock().take().unwrap_or(CallEnd::Cancelled);
        Finished { end, output: Output { stdout: self.stdout, ..Output::default() } }
    }
}
