//! What a guest does between its boot and its golden snapshot.

use std::fmt::Debug;
use std::time::Duration;

use coppice_api::{CellError, CellResult, Error, ErrorKind, Result};
use coppice_protocol::INIT;

use super::recipe::{Action, Recipe, Warm};
use crate::handle::{Cell, Sandbox};
use crate::sandbox::Call;

/// How long each warm-up call may take, before the tenant's time scale.
const WARM_LIMIT: Duration = Duration::from_secs(600);
/// With much less, the kernel has no room to unpack its initrd, and says only that it has no root.
const LINUX_NEEDS_MIB: u64 = 128;

pub fn warm_up(sandbox: &Sandbox, recipe: &Recipe) -> Result<()> {
    run_all(sandbox, recipe).map_err(|error| explain(&error, sandbox, recipe.machine.memory_mib))
}

fn explain(error: &Error, sandbox: &Sandbox, mib: u64) -> Error {
    let console = String::from_utf8_lossy(&sandbox.console()).into_owned();
    let mut tail: Vec<_> = console.lines().rev().take(10).collect();
    tail.reverse();
    let cause = format!("{error}; its console ends: {tail:?}");
    if mib < LINUX_NEEDS_MIB {
        return ErrorKind::BadRequest.because(format_args!(
            "it did not start in {mib} MiB (Coppice's Linux needs {LINUX_NEEDS_MIB}): {cause}"
        ));
    }
    ErrorKind::GuestFailed.because(format_args!("it did not start: {cause}"))
}

fn run_all(sandbox: &Sandbox, recipe: &Recipe) -> Result<()> {
    sandbox.inner.await_boot(&sandbox.inner.services().shutdown)?;
    if recipe.grows {
        let grow = Call::argv([INIT, "disk", "grow"]).apart();
        run(sandbox, grow).map_err(|error| error.context("cannot grow its disk"))?;
    }
    for Warm { action, optional } in &recipe.warm {
        let (done, what): (_, &dyn Debug) = match action {
            Action::Run(argv) => (run(sandbox, Call::argv(argv)), argv),
            Action::Start(argv) => (sandbox.spawn(&Call::argv(argv)).map(drop), argv),
            Action::Cell(language, code) => (run_cell(sandbox, Cell::new(*language, code)), code),
        };
        if !optional {
            done.map_err(|why| why.context(format_args!("the warm-up call {what:?} failed")))?;
        }
    }
    Ok(())
}

fn run_cell(sandbox: &Sandbox, mut cell: Cell) -> Result<()> {
    cell.timeout = Some(sandbox.inner.services().scaled(WARM_LIMIT));
    let why = match sandbox.run_cell(&cell)? {
        (outcome, _) if outcome.success() => return Ok(()),
        (_, CellResult { error: Some(CellError { name, message, .. }), .. }) => {
            format!("{name:.100}: {message:.1000}")
        }
        (outcome, _) => format!("exit code {}", outcome.exit_code),
    };
    Err(ErrorKind::GuestFailed.because(why))
}

fn run(sandbox: &Sandbox, mut call: Call) -> Result<()> {
    let limit = sandbox.inner.services().scaled(WARM_LIMIT);
    call.timeout = Some(limit);
    call.silence = Some(limit);
    let outcome = sandbox.exec(&call)?;
    if outcome.success() {
        return Ok(());
    }
    let stderr =
        String::from_utf8_lossy(&outcome.stderr[outcome.stderr.len().saturating_sub(1000)..]);
    let exit = || format!("exit code {}, {stderr:?}", outcome.exit_code);
    Err(ErrorKind::GuestFailed.because(outcome.guest_failure.clone().unwrap_or_else(exit)))
}
