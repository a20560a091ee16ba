//! Cells: code for an interpreter that keeps its state.

use std::time::Duration;

use coppice_protocol::{self as wire, CellEnd, INIT, MAX_CELL_OUTPUT, MAX_CELL_REPORT};
use serde::{Deserialize, Serialize};

use super::call::{TIMED_OUT, milliseconds};
use super::{Call, Outcome, Sandbox};
use crate::error::{ErrorKind, Result};

/// How long a cell may ignore an interruption, before the tenant's time scale.
const GRACE: Duration = Duration::from_secs(2);
/// The most of a failed interpreter's own complaints to quote.
const LONGEST_COMPLAINT: usize = 2000;

/// Which of a sandbox's interpreters. Each is the image's own program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Language {
    /// `python3`
    #[default]
    Python,
    /// `node`
    Node,
}

impl TryFrom<String> for Language {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "python" => Ok(Self::Python),
            "node" | "javascript" => Ok(Self::Node),
            _ => {
                Err(format!("unknown language {name:?}, expected `python`, `node` or `javascript`"))
            }
        }
    }
}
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

/// What a cell came to, besides its [`Outcome`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CellResult {
    /// Its last expression, as the language shows it.
    pub value: Option<String>,
    /// What it raised, or `InterpreterDied`.
    pub error: Option<CellError>,
    /// Its matplotlib figures, as PNG in base64.
    #[serde(deserialize_with = "figures")]
    pub figures: Vec<String>,
}

/// Refuses the first that is too short for a PNG: millions of those would fit in one report.
fn figures<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> std::result::Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(try_from = "String")]
    struct Png(String);

    impl TryFrom<String> for Png {
        type Error = &'static str;

        fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
            (text.len() >= 64).then_some(Self(text)).ok_or("a figure is no PNG")
        }
    }
    Ok(Vec::<Png>::deserialize(from)?.into_iter().map(|png| png.0).collect())
}

/// Why a cell failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CellError {
    /// The exception's type.
    pub name: String,
    /// Its message.
    pub message: String,
    /// As the language prints it.
    pub traceback: String,
}

impl Sandbox {
    /// Runs a cell, after any that came before it. Its exit code is 1 if it raised an error, and the
    /// interpreter's own if that died. `give_up` is as for [`Self::exec_unless`].
    pub fn run_cell(
        &self,
        cell: &Cell,
        give_up: &dyn Fn() -> bool,
    ) -> Result<(Outcome, CellResult)> {
        let language = match cell.language {
            Language::Python => "python",
            Language::Node => "node",
        };
        let grace = self.tenant.scaled(GRACE);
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
        interpret(self.exec_unless(&call, give_up)?, language)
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
    let (stdout, stderr, truncated) = (end.stdout.into(), end.stderr.into(), end.truncated);
    Ok((Outcome { exit_code, stdout, stderr, truncated, timed_out, ..outcome }, result))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_empty_figures_is_refused() {
        let read = |text: &str| figures(&mut serde_json::Deserializer::from_str(text));
        assert!(read(r#"["", ""]"#).unwrap_err().to_string().contains("no PNG"));
        assert_eq!(read(&format!("[\"{:A<88}\"]", "iVBOR")).unwrap().len(), 1);
    }
}
