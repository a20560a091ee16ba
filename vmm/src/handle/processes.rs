//! Background processes. Init keeps them, so they are part of every snapshot.

use coppice_api::{ErrorKind, Result};
use coppice_protocol::{Process, Task, unpack};

use super::Sandbox;
use crate::sandbox::{Call, Work};

impl Sandbox {
    /// Starts a call in the background, and returns its id as a process. See [`Call::attach`].
    pub fn spawn(&self, call: &Call) -> Result<u64> {
        if call.atomic || !matches!(call.work, Work::Run(_)) {
            return Err(ErrorKind::BadRequest
                .because("only a program that is not atomic can be in the background"));
        }
        self.ask(&Call { background: true, ..call.clone() })
    }

    /// Its background processes, its running calls, and those that have left processes behind.
    pub fn processes(&self) -> Result<Vec<Process>> {
        // A list takes many times its length once it is decoded.
        self.ask(&Call { output_limit: 512 << 10, ..Call::new(Work::Ask(Task::List)) })
    }

    /// Sends a signal to a process and all that it has started.
    pub fn signal(&self, process: u64, signal: u8) -> Result<()> {
        check_signal(signal)?;
        self.ask(&Call::new(Work::Ask(Task::Signal { process, signal })))
    }

    /// Kills a process and all that it has started, and forgets it.
    pub fn remove_process(&self, process: u64) -> Result<()> {
        self.ask(&Call::new(Work::Ask(Task::Remove(process))))
    }

    fn ask<T: serde::de::DeserializeOwned>(&self, call: &Call) -> Result<T> {
        let outcome = self.exec(call)?;
        unpack(&outcome.stdout).filter(|_| outcome.success()).ok_or_else(|| {
            let why = outcome.guest_failure.as_deref().unwrap_or("init's answer makes no sense");
            ErrorKind::GuestFailed.because(why)
        })
    }
}

pub(super) fn check_signal(signal: u8) -> Result<()> {
    match signal {
        1..=31 => Ok(()),
        _ => Err(ErrorKind::BadRequest.because(format_args!("a signal is 1 to 31, not {signal}"))),
    }
}
