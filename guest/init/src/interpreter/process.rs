//! An interpreter's process, as its keeper sees it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Child;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use coppice_protocol::{Cell, MAX_CELL_REPORT, MAX_CHUNK};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open};

use super::driver;
use super::transcript::Transcript;
use crate::pipes::Output;

// The first byte of a line from the driver. Any other is a report, and says that the interpreter is idle.
/// Threads, timers or servers go on.
pub const ACTIVE: u8 = b'1';
/// It has not run the cell, since packages have changed since it started.
const OUTDATED: u8 = b'R';
/// The cell has displayed something, and goes on.
const DISPLAY: u8 = b'D';

const TOO_LONG: &str = r#"{"error": {"name": "OutputError", "traceback": "",
    "message": "the cell ran, but its figures and displays come to over 16 MiB, or 10,000"}}"#;

pub enum Report {
    Done { json: String, state: u8 },
    Outdated,
}

pub enum Event {
    Report(Report),
    /// With this exit code.
    Died(i32),
    Output,
    /// The caller's descriptor is ready.
    Watched,
    Time,
}

pub struct Interpreter {
    child: Child,
    death: OwnedFd,
    /// `None` once the interpreter has closed it.
    control: Option<UnixStream>,
    /// The sandbox's environment, as of the last cell.
    env: BTreeMap<String, String>,
    /// The start of the driver's next line.
    line: Vec<u8>,
    outputs: [Output; 2],
    pub transcript: Transcript,
}

impl Interpreter {
    /// Returns once it is ready for a cell. `env` is set over the keeper's own.
    pub fn start(language: &str, env: &BTreeMap<String, String>) -> Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        let (stdout, their_stdout) = Output::open()?;
        let (stderr, their_stderr) = Output::open()?;
        let mut command = driver::command(language, theirs.into())?;
        command.envs(env).process_group(0).stdout(their_stdout).stderr(their_stderr);
        let program = command.get_program().to_owned();
        let child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
        drop(command);
        let mut interpreter = Self {
            death: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?,
            child,
            control: Some(control),
            env: env.clone(),
            line: Vec::new(),
            outputs: [stdout, stderr],
            transcript: Transcript::default(),
        };
        loop {
            match interpreter.wait(None, None)? {
                Event::Report(_) => return Ok(interpreter),
                Event::Died(code) => {
                    let [_, stderr] = interpreter.take_transcript().output;
                    let stderr = String::from_utf8_lossy(&stderr);
                    bail!(
                        "{} ended with {code} as it started: {}",
                        program.display(),
                        stderr.trim()
                    );
                }
                Event::Output | Event::Watched | Event::Time => {}
            }
        }
    }

    pub fn restart(mut self, language: &str, env: &BTreeMap<String, String>) -> Result<Self> {
        self.kill();
        self.child.wait()?;
        Self::start(language, env)
    }

    /// If it has died, the next [`Self::wait`] says so.
    pub fn submit(&mut self, cell: &Cell, restored: bool) {
        self.take_transcript();
        let changes = self.change_env(&cell.env);
        if let Some(control) = &mut self.control {
            let limit = cell.timeout_ms.unwrap_or(u64::MAX);
            let head =
                format!("{} {} {} {limit}\n", u8::from(restored), changes.len(), cell.code.len());
            let _ = control.write_all([&*head, &changes, &cell.code].concat().as_bytes());
        }
    }

    /// Each `NAME=VALUE` to set and `NAME` to remove, with a NUL after it.
    fn change_env(&mut self, env: &BTreeMap<String, String>) -> String {
        let old = std::mem::replace(&mut self.env, env.clone());
        let names = old.keys().chain(env.keys()).filter(|&name| old.get(name) != env.get(name));
        let change = |name: &String| match env.get(name).cloned().or(std::env::var(name).ok()) {
            Some(value) => format!("{name}={value}\0"),
            None => format!("{name}\0"),
        };
        names.map(change).collect()
    }

    pub fn wait(&mut self, watched: Option<PollFd>, alarm: Option<Instant>) -> Result<Event> {
        let left = alarm.map(|alarm| alarm.saturating_duration_since(Instant::now()));
        if left.is_some_and(|left| left.is_zero()) {
            return Ok(Event::Time);
        }
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let sources = [
            self.control.as_ref().map(|control| PollFd::new(control, PollFlags::IN)),
            Some(PollFd::new(&self.death, PollFlags::IN)),
            watched,
            self.outputs[0].pipe().map(readable),
            self.outputs[1].pipe().map(readable),
        ];
        let mut fds: Vec<_> = sources.iter().flatten().cloned().collect();
        match poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot poll"),
        }
        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        let [control, death, watched, stdout, stderr] =
            sources.map(|source| source.is_some() && ready.next() == Some(true));
        for (stream, _) in [stdout, stderr].iter().enumerate().filter(|(_, ready)| **ready) {
            self.collect(stream, u64::MAX);
        }
        Ok(if control {
            self.read_lines().map_or(Event::Output, Event::Report)
        } else if death {
            let status = self.child.wait()?;
            Event::Died(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
        } else if watched {
            Event::Watched
        } else {
            Event::Output
        })
    }

    /// What it has put out until now, and has not been sent. The next begins.
    pub fn take_transcript(&mut self) -> Transcript {
        self.collect_all();
        std::mem::take(&mut self.transcript)
    }

    pub fn interrupt(&self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::INT);
    }

    pub fn interrupt_group(&self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::INT);
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    fn collect(&mut self, stream: usize, limit: u64) -> Option<u64> {
        let chunk = self.outputs[stream].read(limit)?;
        self.transcript.write(stream, &chunk);
        Some(chunk.len() as u64)
    }

    fn collect_all(&mut self) {
        for stream in 0..2 {
            let mut held = self.outputs[stream].held();
            while let Some(len) = self.collect(stream, held) {
                held -= len;
            }
        }
    }

    /// Reads once. A report is the driver's last line until its next cell.
    fn read_lines(&mut self) -> Option<Report> {
        let control = self.control.as_mut()?;
        let mut chunk = vec![0; (ioctl_fionread(&*control).ok()? as usize).clamp(1, MAX_CHUNK)];
        let Ok(len @ 1..) = control.read(&mut chunk) else {
            self.control = None;
            return None;
        };
        chunk[..len].split_inclusive(|&byte| byte == b'\n').find_map(|piece| {
            if self.line.len() <= MAX_CELL_REPORT + 1 {
                self.line.extend(piece);
            }
            let line = piece.ends_with(b"\n").then(|| std::mem::take(&mut self.line))?;
            self.take_line(&line)
        })
    }

    fn take_line(&mut self, line: &[u8]) -> Option<Report> {
        let (&state, json) = line.split_first()?;
        if state == OUTDATED {
            return Some(Report::Outdated);
        } else if state == DISPLAY {
            // What it printed before comes before.
            self.collect_all();
            self.transcript.display(json);
            return None;
        }
        let is_whole = json.len() <= MAX_CELL_REPORT && !self.transcript.has_lost_displays();
        let json = if is_whole { String::from_utf8_lossy(json).into() } else { TOO_LONG.into() };
        Some(Report::Done { json, state })
    }
}
