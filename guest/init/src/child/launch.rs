//! Finding a call's program and becoming it, or else saying what is wrong with it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_protocol::{INIT, Program};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::sys;

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux's, with its NUL.
const LONGEST_ARGUMENT: usize = 128 << 10;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

pub struct Failure {
    /// What a shell would exit with.
    pub code: i32,
    pub why: String,
}

/// Returns only if the program could not be run.
pub fn launch(program: &Program, env: &BTreeMap<String, String>) -> Result<Failure> {
    let path = env.get("PATH").map_or(PATH, String::as_str);
    let env = c_strings(env.iter().map(|(name, value)| format!("{name}={value}")));
    let env = env.context("the environment holds a NUL byte")?;
    let (name, error) = match program {
        Program::Argv(argv) => {
            let name = argv.first().context("argv is empty")?;
            let argv = c_strings(argv.iter().cloned()).context("an argument holds a NUL byte")?;
            // Only root may follow PID 1's link, and ours leads to the same program.
            let file = if name == INIT { "/proc/self/exe" } else { name };
            (name.as_str(), search(file, path, &argv, &env))
        }
        Program::Shell(command) => {
            let command = &as_argument(command).context("cannot pass on the command")?;
            let shell = |name| -> Result<_> {
                let argv = c_strings([name, "-c", "--", command].map(String::from));
                let argv = argv.context("the command holds a NUL byte")?;
                Ok((name, search(name, PATH, &argv, &env)))
            };
            match shell("bash")? {
                (_, error) if is_absent(&error) => shell("sh")?,
                failed => failed,
            }
        }
    };
    Ok(match diagnose(name, path, &error) {
        Some(why) => Failure { code: CANNOT_RUN, why: format!("cannot run {name:?}: {why}") },
        None if is_absent(&error) => {
            Failure { code: NOT_FOUND, why: format!("{name:?}: command not found") }
        }
        None => Failure { code: CANNOT_RUN, why: format!("cannot run {name:?}: {error}") },
    })
}

/// The word that a shell command starts with, if the command cannot do without it and the shell does
/// not know it. The shell itself would start, and say so only in its log.
pub fn unknown_first_word<'a>(
    program: &'a Program,
    env: &BTreeMap<String, String>,
) -> Option<&'a str> {
    let Program::Shell(command) = program else { return None };
    let command = command.trim();
    let word = command.split([' ', '\t']).next()?;
    let is_plain = word.chars().all(|letter| letter.is_alphanumeric() || "_-+./".contains(letter));
    let may_go_on = command.contains([';', '\n', '(']) || command.contains("||");
    if word.is_empty() || !is_plain || may_go_on {
        return None;
    }
    let ask = |shell| {
        let mut shell = Command::new(shell);
        shell.args(["-c", r#"command -v -- "$0""#, word]).env_clear().envs(env);
        shell.stdin(Stdio::null()).output()
    };
    let answer = ask("bash").or_else(|_| ask("sh")).ok()?;
    (!answer.status.success()).then_some(word)
}

/// What is wrong with a program that is there, where the kernel's error does not say.
fn diagnose(name: &str, path: &str, error: &io::Error) -> Option<String> {
    if !is_absent(error) && error.raw_os_error() != Some(libc::ENOEXEC) {
        return None;
    }
    let folders = if name.contains('/') { "" } else { path };
    let mut places = folders.split(':').map(|folder| Path::new(folder).join(name));
    let start = places.find_map(|place| coppice_archive::read_regular(&place, 256).ok())?;
    let line = start.split(|&byte| byte == b'\n').next()?;
    Some(match line.strip_prefix(b"#!") {
        Some(_) if line.ends_with(b"\r") => {
            "its lines end with CRLF, so its `#!` line names no program; save it with LF".into()
        }
        Some(interpreter) => {
            let interpreter = String::from_utf8_lossy(interpreter);
            format!("the interpreter in its `#!` line, {:?}, was not found", interpreter.trim())
        }
        None if line.starts_with(b"\xef\xbb\xbf#!") => {
            "a byte order mark (BOM) comes before its `#!` line; save it without".into()
        }
        None if !line.starts_with(b"\x7fELF") => format!("it has no `#!` line: {error}"),
        None if is_absent(error) => {
            "its dynamic loader was not found: it was built for another C library".into()
        }
        None => format!("it was built for another kind of machine: {error}"),
    })
}

/// One that is too long for an argument goes in a file, which the shell is told to read.
fn as_argument(command: &str) -> io::Result<String> {
    if command.len() < LONGEST_ARGUMENT || command.contains('\0') {
        return Ok(command.into());
    }
    let mut script = File::from(memfd_create("command", MemfdFlags::empty())?);
    script.write_all(command.as_bytes())?;
    Ok(format!(". /proc/self/fd/{}", script.into_raw_fd()))
}

/// Tries each place that `name` may be, as `execvp` does, and returns the most telling failure.
fn search(name: &str, path: &str, argv: &[CString], env: &[CString]) -> io::Error {
    let attempt = |file: String| {
        CString::new(file).map_or_else(Into::into, |file| sys::execve(&file, argv, env))
    };
    if name.is_empty() || name.contains('/') {
        return attempt(name.into());
    }
    let mut failure = io::Error::from(io::ErrorKind::NotFound);
    for dir in path.split(':').map(|dir| if dir.is_empty() { "." } else { dir }) {
        match attempt(format!("{dir}/{name}")) {
            error if is_absent(&error) => {}
            error if error.kind() == io::ErrorKind::PermissionDenied => failure = error,
            error => return error,
        }
    }
    failure
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

fn c_strings(strings: impl IntoIterator<Item = String>) -> Option<Vec<CString>> {
    strings.into_iter().map(|string| CString::new(string).ok()).collect()
}
