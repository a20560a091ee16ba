//! Keeps one context's interpreter, and has it run one cell at a time.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::driver::{Driver, Said};
use super::events::Events;
use crate::environment::Variables;

/// How long an interrupted cell may go on before its interpreter is killed.
const GRACE: Duration = Duration::from_secs(10);

pub struct Cell {
    pub code: String,
    pub env: Variables,
    /// It is a user's, and so has a number.
    pub counts: bool,
    /// If this closes, the cell is interrupted.
    pub events: mpsc::Sender<Value>,
}

enum Outcome {
    Done,
    Outdated,
    Died(String),
}

pub async fn run(language: &'static str, cwd: PathBuf, mut cells: mpsc::UnboundedReceiver<Cell>) {
    let mut kept = None;
    let mut count = 0;
    while let Some(cell) = await_cell(&mut cells, &mut kept).await {
        let mut events = Events::new(&cell.events);
        count += u64::from(cell.counts);
        events.send(json!({"type": "number_of_executions", "execution_count": count})).await;
        while !cell.events.is_closed() {
            let outcome = match &mut kept {
                Some(driver) => supervise(driver, &cell, &mut events).await,
                None => match start(language, &cwd, &cell, &mut events).await {
                    Ok(driver) => {
                        kept = Some(driver);
                        continue;
                    }
                    Err(why) => Outcome::Died(why),
                },
            };
            match outcome {
                Outcome::Done => break,
                Outcome::Outdated => kept = None,
                Outcome::Died(why) => {
                    kept = None;
                    events.death(&why).await;
                    break;
                }
            }
        }
    }
}

/// What the interpreter writes meanwhile is dropped.
async fn await_cell(
    cells: &mut mpsc::UnboundedReceiver<Cell>,
    kept: &mut Option<Driver>,
) -> Option<Cell> {
    while let Some(driver) = kept {
        tokio::select! {
            cell = cells.recv() => return cell,
            said = driver.next() => {
                // The next cell is told of that.
                if matches!(said, Said::Died(_)) {
                    break;
                }
            }
        }
    }
    cells.recv().await
}

async fn start(
    language: &str,
    cwd: &std::path::Path,
    cell: &Cell,
    events: &mut Events<'_>,
) -> Result<Driver, String> {
    let mut driver = Driver::start(language, cwd, &cell.env).map_err(|error| error.to_string())?;
    loop {
        match driver.next().await {
            Said::Output(stream, bytes) => events.output(stream, &bytes).await,
            Said::Died(why) => {
                events.catch_up(&driver.outputs).await;
                return Err(why);
            }
            _ => return Ok(driver),
        }
    }
}

async fn supervise(driver: &mut Driver, cell: &Cell, events: &mut Events<'_>) -> Outcome {
    driver.submit(&cell.code, &cell.env).await;
    let mut kill_at = None;
    loop {
        let said = tokio::select! {
            said = driver.next() => said,
            () = at(events.flush_at()) => {
                events.flush().await;
                continue;
            }
            () = cell.events.closed(), if kill_at.is_none() => {
                driver.interrupt();
                kill_at = Some(Instant::now() + GRACE);
                continue;
            }
            () = at(kill_at) => return Outcome::Died("it ignored an interruption".into()),
        };
        if !matches!(said, Said::Output(..)) {
            events.catch_up(&driver.outputs).await;
        }
        match said {
            Said::Output(stream, bytes) => events.output(stream, &bytes).await,
            Said::Display(display) => events.display(display).await,
            Said::Report(report) => {
                events.report(report).await;
                return Outcome::Done;
            }
            Said::Ready => {}
            Said::Outdated => return Outcome::Outdated,
            Said::Died(why) => return Outcome::Died(why),
        }
    }
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
