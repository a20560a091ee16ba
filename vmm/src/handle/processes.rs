//! Background processes. Init keeps them, so they are part of every snapshot.

use coppice_api::{Error, ErrorKind, Result};
use coppice_protocol::{Process, Task, unpack};
use coppice_vm::LogTail;

use super::Sandbox;
use super::files::senseless;
use super::stream::check_signal;
use crate::sandbox::{Call, Outcome, Work};

/// What a process has written so far. Each pair is of its stdout and its stderr.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Logs {
    /// The process, unless a rollback has taken the sandbox to a state without it.
    pub process: Option<Process>,
    /// The end of its output.
    pub output: [Vec<u8>; 2],
    /// There was more before that.
    pub truncated: bool,
    /// Where an [attachment](Call::attach) is to go on.
    pub offsets: [u64; 2],
    /// The end of the output that rollbacks have undone.
    pub undone: [Vec<u8>; 2],
}

impl Sandbox {
    /// Starts a call in the background, and returns its id as a process. See [`Call::attach`].
    pub fn spawn(&self, call: &Call) -> Result<u64> {
        if call.atomic || !matches!(call.work, Work::Run(_)) {
            return Err(ErrorKind::BadRequest
                .because("only a program that is not atomic can be in the background"));
        } else if !call.ok_exit_codes.is_empty() {
            return Err(ErrorKind::BadRequest.because("a background process has no ok_exit_codes"));
        }
        let started = self.ask(&Call { background: true, ..call.clone() })?;
        unpack(&started.stdout).ok_or_else(senseless)
    }

    /// Its background processes, its running calls, and those that have left processes behind.
    pub fn processes(&self) -> Result<Vec<Process>> {
        // A list takes many times its length once it is decoded.
        let list =
            self.ask(&Call { output_limit: 512 << 10, ..Call::new(Work::Ask(Task::List)) })?;
        Process::unpack_all(&list.stdout).ok_or_else(senseless)
    }

    /// The id of the process with this id or name.
    pub fn process_id(&self, id_or_name: &str) -> Result<u64> {
        id_or_name.parse().or_else(|_| {
            let found = self.find_process(id_or_name)?.map(|process| process.id);
            found.ok_or_else(|| Error::missing("process", id_or_name))
        })
    }

    /// What the process with this id or name has written, even if a rollback has undone it.
    pub fn logs(&self, id_or_name: &str) -> Result<Logs> {
        let is_wanted = |id, name: Option<&str>| is_called(id_or_name, id, name);
        let journal = &self.inner.resources.journal;
        let Some(process) = self.find_process(id_or_name)? else {
            let undone = journal.lock().undone(is_wanted, None);
            if undone.iter().all(Vec::is_empty) {
                return Err(Error::missing("process", id_or_name));
            }
            return Ok(Logs { undone, ..Logs::default() });
        };
        // What the host hears from here on may be newer than the log that it is about to get.
        let journal = journal.lock().clone();
        let read = self.exec(&Call::new(Work::Ask(Task::Follow {
            process: process.id,
            offsets: [0, 0],
            timeout_ms: Some(0),
            output_limit: u64::MAX,
        })))?;
        read.guest_failure.map_or(Ok(()), |why| Err(ErrorKind::GuestFailed.because(why)))?;
        let offsets = read.offsets.unwrap_or_default();
        let output = [read.stdout, read.stderr];
        let tails = [0, 1].map(|stream| {
            let bytes = &output[stream];
            LogTail { offset: offsets[stream].saturating_sub(bytes.len() as u64), bytes }
        });
        let undone = journal.undone(is_wanted, Some((process.id, tails)));
        Ok(Logs { process: Some(process), output, truncated: read.truncated, offsets, undone })
    }

    /// Sends a signal to a process and all that it has started.
    pub fn signal(&self, process: u64, signal: u8) -> Result<()> {
        check_signal(signal)?;
        self.ask(&Call::new(Work::Ask(Task::Signal { process, signal }))).map(drop)
    }

    /// Kills a process and all that it has started, and forgets it.
    pub fn remove_process(&self, process: u64) -> Result<()> {
        self.ask(&Call::new(Work::Ask(Task::Remove(process)))).map(drop)
    }

    pub(super) fn find_process(&self, id_or_name: &str) -> Result<Option<Process>> {
        let is_wanted = |it: &Process| is_called(id_or_name, it.id, it.name.as_deref());
        Ok(self.processes()?.into_iter().find(is_wanted))
    }

    fn ask(&self, call: &Call) -> Result<Outcome> {
        match self.exec(call)? {
            Outcome { guest_failure: Some(why), .. } => Err(ErrorKind::GuestFailed.because(why)),
            outcome if outcome.success() => Ok(outcome),
            _ => Err(senseless()),
        }
    }
}

fn is_called(id_or_name: &str, id: u64, name: Option<&str>) -> bool {
    name == Some(id_or_name) || id_or_name.parse() == Ok(id)
}
