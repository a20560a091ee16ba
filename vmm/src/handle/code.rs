//! Cells: code for an interpreter that keeps its state.

use std::time::Duration;

use coppice_api::{CellResult, Language, Result};
use coppice_protocol::{self as wire, INIT, MAX_CELL_ANSWER, WORKDIR};

use super::code_answer::{CellOutput, interpret, is_success, take_outputs, take_rest};
use super::{Sandbox, Stream};
use crate::sandbox::{Call, Outcome, milliseconds};

/// How long a cell may ignore an interruption, before the tenant's time scale.
const GRACE: Duration = Duration::from_secs(2);

/// Code to run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cell {
    /// Its language.
    pub language: Language,
    /// Its source.
    pub code: String,
    /// When to interrupt it. The interpreter keeps its state, unless the cell will not stop.
    pub timeout: Option<Duration>,
    /// Roll the whole sandbox back on an error or a timeout.
    pub atomic: bool,
    /// As [for a call](Call::count_pages).
    pub count_pages: bool,
}

impl Cell {
    /// One with no time limit, and not atomic.
    pub fn new(language: Language, code: impl Into<String>) -> Self {
        Self { language, code: code.into(), timeout: None, atomic: false, count_pages: true }
    }
}

/// A cell in progress. Dropping it interrupts the cell.
pub struct CellStream {
    stream: Stream,
    language: Language,
    /// The start of the keeper's next message.
    unread: Vec<u8>,
    received: usize,
}

impl Sandbox {
    /// Runs a cell, after any that came before it. Its exit code is 1 if it raised an error, and the
    /// interpreter's own if that died.
    pub fn run_cell(&self, cell: &Cell) -> Result<(Outcome, CellResult)> {
        interpret(self.exec(&self.call_for(cell)?)?, cell.language)
    }

    /// Starts a cell, whose output can be read as it comes.
    pub fn stream_cell(&self, cell: &Cell) -> Result<CellStream> {
        let stream = self.stream(self.call_for(cell)?)?;
        Ok(CellStream { stream, language: cell.language, unread: Vec::new(), received: 0 })
    }

    fn call_for(&self, cell: &Cell) -> Result<Call> {
        let mut env = (*self.inner.env).clone();
        if let Some(cwd) = &self.inner.cwd {
            env.insert(WORKDIR.into(), cwd.to_string());
            // Init creates the folder for any call, but an interpreter can only if it is root's.
            if self.inner.summary().is_some_and(|it| it.machine.config.defaults.user.is_some()) {
                self.resolve(".".into())?;
            }
        }
        let grace = self.inner.services().scaled(GRACE);
        let mut call = Call::argv([INIT, "cell", &cell.language.to_string()]);
        call.stdin = Some(wire::pack(&wire::Cell {
            code: cell.code.clone(),
            timeout_ms: cell.timeout.map(milliseconds),
            grace_ms: milliseconds(grace),
            env,
        }));
        // The interpreter's keeper ends a cell sooner, unless the cell has yet to get its turn.
        call.timeout = cell.timeout.map(|limit| limit.saturating_add(grace.saturating_mul(2)));
        call.wait_limit = cell.timeout;
        call.output_limit = MAX_CELL_ANSWER;
        call.atomic = cell.atomic;
        call.count_pages = cell.count_pages;
        call.succeeded = Some(is_success);
        Ok(call)
    }
}

impl CellStream {
    /// Waits for output. After `None`, ask [`Self::finish`].
    pub fn read(&mut self) -> Option<Vec<CellOutput>> {
        let Some(chunk) = self.stream.read() else {
            let rest = take_rest(&std::mem::take(&mut self.unread));
            return (!rest.is_empty()).then_some(rest);
        };
        self.received += chunk.stdout.len();
        if self.received > MAX_CELL_ANSWER {
            self.cancel();
            return None;
        }
        self.unread.extend(chunk.stdout);
        let mut rest = &self.unread[..];
        let outputs = take_outputs(&mut rest).collect();
        self.unread.drain(..self.unread.len() - rest.len());
        Some(outputs)
    }

    /// Interrupts the cell, and rolls it back if it is atomic.
    pub fn cancel(&self) {
        self.stream.cancel();
    }

    /// Waits for the cell's end. The outcome holds no output, but the result has all displays.
    pub fn finish(self) -> Result<(Outcome, CellResult)> {
        let (outcome, result) = interpret(self.stream.finish()?, self.language)?;
        Ok((Outcome { stdout: Vec::new(), stderr: Vec::new(), ..outcome }, result))
    }
}
