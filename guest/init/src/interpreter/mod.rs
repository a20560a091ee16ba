//! `interpreter LANGUAGE`: the service that keeps an interpreter, and has it run one cell at a time.
//!
//! The keeper is a process apart from the interpreter, so it can collect all output by descriptor,
//! and still answers when a cell hangs or crashes.

mod driver;
mod environment;
mod process;
mod transcript;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_protocol::{Cell, CellEnd, pack, unpack};
use rustix::event::{PollFd, PollFlags};

use crate::clock::{after, passed};
use crate::sys;
pub use driver::become_driver;
pub use process::ACTIVE;
use process::{Event, Interpreter, Report};

/// How many interruptions a cell gets before its interpreter is killed.
const WARNINGS: u32 = 4;
/// Where a cell's output is taken to be endless.
const ENDLESS: u64 = 64 << 20;

/// Ends as the interpreter does, which is how init and the host learn of the cause.
pub fn serve(language: &str) -> Result<()> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut interpreter = Interpreter::start(language, &BTreeMap::new())?;
    // A caller may go at any time.
    sys::block_only(&[libc::SIGPIPE])?;
    let mut last_epoch = None;
    let mut has_state = false;
    loop {
        match interpreter.wait(Some(PollFd::new(&listener, PollFlags::IN)), None)? {
            Event::Died(code) => sys::exit(code),
            Event::Watched => {}
            Event::Output | Event::Report(_) | Event::Time => {
                interpreter.take_transcript();
                continue;
            }
        }
        let (mut caller, _) = listener.accept().context("cannot accept a call")?;
        let mut request = Vec::new();
        let _ = caller.read_to_end(&mut request);
        // A call with no cell only warms us, and one that was killed may have sent half of one.
        let Some((epoch, cell)) = request.split_first_chunk::<8>() else { continue };
        let Some(cell) = unpack::<Cell>(cell).filter(|_| !has_gone(&caller)) else { continue };
        let restored = last_epoch.replace(*epoch) != Some(*epoch);
        // Until its first cell, an interpreter that a new one would differ from can be replaced.
        if !has_state && environment::is_read_at_start(&cell.env) {
            interpreter = interpreter.restart(language, &cell.env)?;
        }
        has_state = true;
        let (report, timed_out) = loop {
            interpreter.submit(&cell, restored);
            match supervise(&mut interpreter, &cell, &caller)? {
                (Ok(Report::Outdated), _) => {
                    interpreter = interpreter.restart(language, &cell.env)?
                }
                (Ok(Report::Done { json, state }), timed_out) => {
                    // Init reads this.
                    let _ = rustix::io::write(io::stdout(), &[state]);
                    break (Ok(json), timed_out);
                }
                (Err(code), timed_out) => break (Err(code), timed_out),
            }
        };
        let mut transcript = interpreter.take_transcript();
        let events = transcript.take_events();
        let [stdout, stderr] = &transcript.output;
        let truncated = transcript.is_truncated();
        let end = CellEnd { stdout, stderr, truncated, timed_out, report: report.as_deref().ok() };
        let _ = caller.write_all(&events).and_then(|()| caller.write_all(&pack(&end)));
        if let Err(code) = report {
            // With the connection still open, so that the death falls within the call.
            sys::exit(code);
        }
    }
}

/// Sends the caller what the cell puts out. Returns the cell's report or else the interpreter's exit
/// code, and whether time ran out.
fn supervise(
    interpreter: &mut Interpreter,
    cell: &Cell,
    mut caller: &UnixStream,
) -> Result<(Result<Report, i32>, bool)> {
    let mut alarm = after(cell.timeout_ms);
    let mut warnings = 0;
    let mut timed_out = false;
    loop {
        if passed(interpreter.transcript.due()) {
            // If the caller has gone, the wait says so.
            let _ = caller.write_all(&interpreter.transcript.take_all());
        }
        let watched = (warnings == 0).then(|| PollFd::new(caller, PollFlags::HUP));
        let until = alarm.into_iter().chain(interpreter.transcript.due()).min();
        match interpreter.wait(watched, until)? {
            Event::Report(report) => return Ok((Ok(report), timed_out)),
            Event::Died(code) => return Ok((Err(code), timed_out)),
            Event::Output if warnings > 0 || interpreter.transcript.written < ENDLESS => continue,
            Event::Time if !passed(alarm) => continue,
            Event::Time => timed_out |= warnings == 0,
            Event::Output | Event::Watched => {}
        }
        match warnings {
            // Processes that earlier cells started are spared, unless this is not enough.
            0 => interpreter.interrupt(),
            1..WARNINGS => interpreter.interrupt_group(),
            _ => interpreter.kill(),
        }
        warnings += 1;
        alarm = Instant::now().checked_add(Duration::from_millis(cell.grace_ms) / WARNINGS);
    }
}

fn has_gone(caller: &UnixStream) -> bool {
    let mut watched = [PollFd::new(caller, PollFlags::HUP)];
    rustix::event::poll(&mut watched, Some(&Default::default())).is_ok_and(|ready| ready > 0)
}
