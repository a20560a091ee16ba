//! An interpreter's process, as its keeper sees it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use coppice_protocol::{Cell, MAX_CELL_OUTPUT, MAX_CELL_REPORT, MAX_CHUNK};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, ioctl_fionread};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open};

use crate::pipes::Output;
use crate::sys;

/// The source travels in the environment, so that `ps` and `pgrep -f` do not see it.
const DRIVER: &str = "COPPICE_DRIVER";
/// The driver's other part: the source of `notebook.py`, or that of `imports.js`.
const SYNTAX: &str = "COPPICE_SYNTAX";
/// The descriptor of the addon, for Node.
const ADDON: &str = "COPPICE_ADDON";
const OPENSSL_RANDOM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libopenssl_random.so"));

// The first byte of a report. Any other says that the interpreter is idle.
/// Threads, timers or servers go on.
pub const ACTIVE: u8 = b'1';
/// It has not run the cell, since packages have changed since it started.
const OUTDATED: u8 = b'R';

const PYTHON: &[&str] = &[
    "python3",
    "-uc",
    "exec(compile(__import__('os').environ.pop('COPPICE_DRIVER'), '<coppice>', 'exec'), \
     {'cwd': __import__('sys').path.pop(0)})",
];
/// V8 would otherwise wake some seconds after a cell, and dirty its heap by tidying it.
const NODE: &[&str] = &[
    "node",
    "--no-memory-reducer",
    "-e",
    "new Function('require', 'load', process.env.COPPICE_DRIVER)(require, (a, b) => import(a, b)); \
     delete process.env.COPPICE_DRIVER; process.execArgv = []",
];
const TOO_LONG: &str = r#"{"figures": [], "error": {"name": "OutputError", "traceback": "",
    "message": "the cell ran, but its figures come to over 16 MiB"}}"#;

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
    report: Vec<u8>,
    outputs: [Output; 2],
    kept: [Vec<u8>; 2],
    written: u64,
}

impl Interpreter {
    /// Returns once it is ready for a cell. `env` is set over the keeper's own.
    pub fn start(language: &str, env: &BTreeMap<String, String>) -> Result<Self> {
        let (argv, driver, syntax) = match language {
            "python" => (PYTHON, include_str!("python.py"), include_str!("notebook.py")),
            "node" => (NODE, include_str!("node.js"), include_str!("imports.js")),
            _ => bail!("there is no interpreter for {language:?}"),
        };
        let (control, theirs) = UnixStream::pair()?;
        let (stdout, their_stdout) = Output::open()?;
        let (stderr, their_stderr) = Output::open()?;
        let mut command = Command::new(argv[0]);
        command.args(&argv[1..]).envs(env).env(DRIVER, driver).env(SYNTAX, syntax).process_group(0);
        let addon = (language == "node").then(write_addon).transpose()?;
        command.envs(addon.iter().map(|file| (ADDON, file.as_raw_fd().to_string())));
        command.stdin(Stdio::null()).stdout(their_stdout).stderr(their_stderr);
        // SAFETY: both calls are safe after a fork. Descriptor 3 is our listener, of no use to the child.
        unsafe {
            command.pre_exec(move || match libc::dup2(theirs.as_raw_fd(), 3) {
                3 => sys::block_only(&[]).map(drop),
                _ => Err(std::io::Error::last_os_error()),
            });
        }
        let child = command.spawn().with_context(|| format!("cannot run {:?}", argv[0]))?;
        drop(command);
        let mut interpreter = Self {
            death: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?,
            child,
            control: Some(control),
            env: env.clone(),
            report: Vec::new(),
            outputs: [stdout, stderr],
            kept: Default::default(),
            written: 0,
        };
        loop {
            match interpreter.wait(None, None)? {
                Event::Report(_) => return Ok(interpreter),
                Event::Died(code) => {
                    let ([_, stderr], _) = interpreter.take_output();
                    let stderr = String::from_utf8_lossy(&stderr);
                    bail!("{} ended with {code} as it started: {}", argv[0], stderr.trim());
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
        self.take_output();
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
            self.read_report().map_or(Event::Output, Event::Report)
        } else if death {
            let status = self.child.wait()?;
            Event::Died(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
        } else if watched {
            Event::Watched
        } else {
            Event::Output
        })
    }

    /// How much it has written since [`Self::take_output`].
    pub fn written(&self) -> u64 {
        self.written
    }

    /// What it has written until now, and whether some of that was dropped.
    pub fn take_output(&mut self) -> ([Vec<u8>; 2], bool) {
        for stream in 0..2 {
            let mut held = self.outputs[stream].held();
            while let Some(len) = self.collect(stream, held) {
                held -= len;
            }
        }
        let kept = std::mem::take(&mut self.kept);
        let truncated = std::mem::take(&mut self.written) > (kept[0].len() + kept[1].len()) as u64;
        (kept, truncated)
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
        let room = MAX_CELL_OUTPUT - self.kept[stream].len();
        self.kept[stream].extend(&chunk[..chunk.len().min(room)]);
        self.written += chunk.len() as u64;
        Some(chunk.len() as u64)
    }

    fn read_report(&mut self) -> Option<Report> {
        let control = self.control.as_mut()?;
        let mut chunk = vec![0; (ioctl_fionread(&*control).ok()? as usize).clamp(1, MAX_CHUNK)];
        let Ok(len @ 1..) = control.read(&mut chunk) else {
            self.control = None;
            return None;
        };
        if self.report.len() <= MAX_CELL_REPORT {
            self.report.extend(&chunk[..len]);
        }
        let report = (chunk[len - 1] == b'\n').then(|| std::mem::take(&mut self.report))?;
        Some(match report.split_first()? {
            (&OUTDATED, _) => Report::Outdated,
            (&state, json) if report.len() <= MAX_CELL_REPORT => {
                Report::Done { json: String::from_utf8_lossy(json).into(), state }
            }
            (&state, _) => Report::Done { json: TOO_LONG.into(), state },
        })
    }
}

/// In a file that the next child inherits.
fn write_addon() -> Result<File> {
    let mut file = File::from(memfd_create("openssl_random.node", MemfdFlags::empty())?);
    file.write_all(OPENSSL_RANDOM)?;
    Ok(file)
}
