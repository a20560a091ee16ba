//! One of init's drivers, which runs cells in the image's own interpreter.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use coppice_protocol::INIT;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, Command};

use crate::environment::Variables;
use crate::error::{Result, invalid};
use crate::pipe::Pipe;

pub struct Driver {
    child: Child,
    control: Lines<BufReader<tokio::net::UnixStream>>,
    pub outputs: [Pipe; 2],
    /// Set over our own, as of the last cell.
    env: Variables,
}

pub enum Said {
    /// On stdout or, with 1, on stderr.
    Output(usize, Vec<u8>),
    Ready,
    Display(Display),
    Report(Report),
    /// It has not run the cell, since packages have changed since it started.
    Outdated,
    /// It has ended, for this reason.
    Died(String),
}

#[derive(Deserialize)]
pub struct Display {
    /// It is the cell's value.
    pub main: bool,
    /// By media type.
    pub data: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct Report {
    pub value: Option<String>,
    pub error: Option<Failure>,
}

#[derive(Deserialize)]
pub struct Failure {
    pub name: String,
    pub message: String,
    pub traceback: String,
}

impl Driver {
    pub fn start(language: &str, cwd: &Path, env: &Variables) -> io::Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        control.set_nonblocking(true)?;
        let (stdout, their_stdout) = Pipe::from_child()?;
        let (stderr, their_stderr) = Pipe::from_child()?;
        let mut command = Command::new(INIT);
        command.args(["driver", language]).current_dir(cwd).process_group(0).envs(env);
        command.stdin(OwnedFd::from(theirs)).stdout(their_stdout).stderr(their_stderr);
        Ok(Self {
            child: command.spawn()?,
            control: BufReader::new(tokio::net::UnixStream::from_std(control)?).lines(),
            outputs: [stdout, stderr],
            env: env.clone(),
        })
    }

    /// If it has died, [`Self::next`] says so. Any cell may be the first since a fork, so each has
    /// its generators reseeded.
    pub async fn submit(&mut self, code: &str, env: &Variables) {
        let old = std::mem::replace(&mut self.env, env.clone());
        let names = old.keys().chain(env.keys()).filter(|&name| old.get(name) != env.get(name));
        let change = |name: &String| match env.get(name).cloned().or(std::env::var(name).ok()) {
            Some(value) => format!("{name}={value}\0"),
            None => format!("{name}\0"),
        };
        let changes: String = names.map(change).collect();
        let request = format!("1 {} {} {}\n{changes}{code}", changes.len(), code.len(), u64::MAX);
        let _ = self.control.get_mut().write_all(request.as_bytes()).await;
    }

    /// Can be cancelled, and begun again.
    pub async fn next(&mut self) -> Said {
        let [stdout, stderr] = &self.outputs;
        tokio::select! {
            Ok(Some(line)) = self.control.next_line() => parse(&line),
            bytes = stdout.read_or_wait() => Said::Output(0, bytes),
            bytes = stderr.read_or_wait() => Said::Output(1, bytes),
            status = self.child.wait() => Said::Died(match status {
                Ok(status) => format!("it ended with {status}"),
                Err(error) => error.to_string(),
            }),
        }
    }

    /// As Control-C would.
    pub fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    fn signal(&self, signal: Signal) {
        if let Some(group) = self.child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            // It may be ending by itself.
            let _ = kill_process_group(group, signal);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

pub fn check_variables(env: &Variables) -> Result<()> {
    let is_wrong = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    let wrong = env.iter().find(is_wrong);
    wrong.map_or(Ok(()), |(name, _)| {
        Err(invalid(format_args!("the variable {name:?} cannot be set")))
    })
}

fn parse(line: &str) -> Said {
    let said = match line.split_at_checked(1).unwrap_or_default() {
        ("R", _) => Ok(Said::Outdated),
        (_, "") => Ok(Said::Ready),
        ("D", json) => serde_json::from_str(json).map(Said::Display),
        (_, json) => serde_json::from_str(json).map(Said::Report),
    };
    said.unwrap_or_else(|error| Said::Died(format!("its report cannot be read: {error}")))
}
