//! Cells: code for an interpreter that keeps its state.

use std::time::Duration;

use coppice_api::{CellError, CellResult, ErrorKind, Language, Result};
use coppice_protocol::{self as wire, CellEnd, INIT, MAX_CELL_OUTPUT, MAX_CELL_REPORT, TIMED_OUT};

use super::Sandbox;
use crate::sandbox::{Call, Outcome, milliseconds};

/// How long a cell may ignore an interruption, before the tenant's time scale.
const GRACE: Duration = Duration::from_secs(2);
/// The most of a failed interpreter's own complaints to quote.
const LONGEST_COMPLAINT: usize = 2000;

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
}

impl Cell {
    /// One with no time limit, and not atomic.
    pub fn new(language: Language, code: impl Into<String>) -> Self {
        Self { language, code: code.into(), timeout: None, atomic: false }
    }
}

impl Sandbox {
    /// Runs a cell, after any that came before it. Its exit code is 1 if it raised an error, and the
    /// interpreter's own if that died.
    pub fn run_cell(&self, cell: &Cell) -> Result<(Outcome, CellResult)> {
        let language = &cell.language.to_string();
        let grace = self.inner.services().scaled(GRACE);
        let mut call = Call::argv([INIT, "cell", language]);
        call.stdin = Some(wire::pack(&wire::Cell {
            code: cell.code.clone(),
            timeout_ms: cell.timeout.map(milliseconds),
            grace_ms: milliseconds(grace),
            env: (*self.inner.env).clone(),
        }));
        // The interpreter's keeper ends a cell sooner, unless the cell has yet to get its turn.
        call.timeout = cell.timeout.map(|limit| limit.saturating_add(grace.saturating_mul(2)));
        call.wait_limit = cell.timeout;
        call.output_limit = 2 * MAX_CELL_OUTPUT + MAX_CELL_REPORT + 64;
        call.atomic = cell.atomic;
        call.succeeded = Some(|outcome| {
            read(outcome).is_some_and(|(end, result)| {
                !end.timed_out && result.is_some_and(|result| result.error.is_none())
            })
        });
        interpret(self.exec(&call)?, language)
    }
}

fn read(outcome: &Outcome) -> Option<(CellEnd<'_>, Option<CellResult>)> {
    let end: CellEnd = wire::unpack(&outcome.stdout)?;
    let result = end.report.map(serde_json::from_str).transpose().ok()?;
    Some((end, result))
}

fn interpret(outcome: Outcome, language: &str) -> Result<(Outcome, CellResult)> {
    let died = |code| {
        let cause = match code {
            _ if outcome.out_of_memory => "ran out of memory".into(),
            129..=192 => format!("was killed by signal {}", code - 128),
            _ => format!("exited with status {code}"),
        };
        let state = if outcome.rolled_back { "" } else { ", and its state is lost" };
        let message = format!("the interpreter {cause}{state}");
        let error = CellError { name: "InterpreterDied".into(), message, traceback: String::new() };
        CellResult { error: Some(error), ..CellResult::default() }
    };
    let Some((end, result)) = read(&outcome) else {
        let result = match outcome.exit_code {
            _ if outcome.timed_out || outcome.guest_failure.is_some() => CellResult::default(),
            0 => {
                return Err(
                    ErrorKind::GuestFailed.because("the interpreter's answer makes no sense")
                );
            }
            // Its keeper could not start it, or an old init knows no such command.
            1..=3 => {
                let why = &outcome.stderr[..outcome.stderr.len().min(LONGEST_COMPLAINT)];
                let why = String::from_utf8_lossy(why);
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "this sandbox cannot run {language} cells: {}",
                    why.trim()
                )));
            }
            code => died(code),
        };
        return Ok((Outcome { stdout: Vec::new(), ..outcome }, result));
    };
    let timed_out = outcome.timed_out || end.timed_out;
    let exit_code = match &result {
        _ if timed_out => TIMED_OUT,
        Some(result) => result.error.is_some().into(),
        None => outcome.exit_code,
    };
    let result = result.unwrap_or_else(|| died(outcome.exit_code));
    let stdout = end.stdout.into();
    let stderr = end.stderr.into();
    let truncated = end.truncated;
    Ok((Outcome { exit_code, stdout, stderr, truncated, timed_out, ..outcome }, result))
}
