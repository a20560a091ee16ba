//! What a call's first process does between fork and exec.
//!
//! All that reads the disk happens here, so that a stuck file system holds up one call, under its
//! time limit, and never init.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_protocol::{Exec, INIT, Program};
use rustix::fs::{FileType, Gid, MemfdFlags, Uid, fchown, fstat, memfd_create};
use rustix::process::{chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{self, dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::accounts::{Account, expand_home};
use crate::{complain, files, sys};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What even the smallest pipe takes in one write.
const LONGEST_REFUSAL: usize = 4096;
/// Linux's, with its NUL.
const LONGEST_ARGUMENT: usize = 128 << 10;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

/// The child's ends of its pipes.
pub struct Ends<'a> {
    pub stdin: BorrowedFd<'a>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// The three are one terminal.
    pub terminal: bool,
    pub refusal: BorrowedFd<'a>,
}

/// Becomes the program. Only for a child that init has just forked.
pub fn run(exec: &Exec, ends: &Ends) -> ! {
    match prepare(exec, ends).and_then(|env| launch(&exec.program, &env)) {
        Ok(code) => sys::exit(code),
        Err(error) => {
            let why = format!("{error:#}").into_bytes();
            let _ = rustix::io::write(ends.refusal, &why[..why.len().min(LONGEST_REFUSAL)]);
            sys::exit(1)
        }
    }
}

/// Why a child that has ended never got as far as its program, if it did not.
pub fn refusal(pipe: OwnedFd) -> Option<String> {
    let mut why = Vec::with_capacity(LONGEST_REFUSAL);
    rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut why)).ok()?;
    (!why.is_empty()).then(|| String::from_utf8_lossy(&why).into_owned())
}

/// Sets up the process, and returns its environment.
fn prepare(exec: &Exec, ends: &Ends) -> Result<BTreeMap<String, String>> {
    dup2_stdin(ends.stdin)?;
    dup2_stdout(ends.stdout)?;
    dup2_stderr(ends.stderr)?;
    // SAFETY: `run` ends in exec or `_exit`, and uses no other inherited descriptor from here on.
    unsafe { sys::close_all_but(ends.refusal) };
    setsid()?;
    if ends.terminal {
        ioctl_tiocsctty(stdio::stdin()).context("cannot take the terminal")?;
    }
    // Init changes no signal's disposition, so the mask is all there is to reset.
    sys::block_only(&[])?;

    let account = Account::look_up(exec.user.as_deref().unwrap_or("0"))?;
    assume(&account, ends.terminal)
        .with_context(|| format!("cannot become the user {:?}", account.name))?;
    // Without a home, the process stays in init's directory, which is the root.
    let _ = chdir(account.home.as_str());
    if let Some(cwd) = &exec.cwd {
        chdir(expand_home(cwd.as_ref(), account.home.as_ref()))
            .with_context(|| format!("cannot enter the cwd {cwd:?}"))?;
    }

    let defaults = [
        ("PATH", PATH),
        ("HOME", &account.home),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
        ("LANG", "C.UTF-8"),
    ];
    let mut env: BTreeMap<String, String> =
        defaults.map(|(name, value)| (name.into(), value.into())).into();
    if ends.terminal {
        env.insert("TERM".into(), "xterm".into());
    }
    for (name, value) in &exec.env {
        let valid = !name.is_empty() && !name.contains('=');
        ensure!(valid, "{name:?} cannot name an environment variable");
        env.insert(name.clone(), value.clone());
    }
    Ok(env)
}

fn assume(account: &Account, terminal: bool) -> rustix::io::Result<()> {
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    if !uid.is_root() {
        // Opening /dev/stdout opens the pipe anew, which only its owner may do.
        for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
            if terminal || FileType::from_raw_mode(fstat(stream)?.st_mode) == FileType::Fifo {
                fchown(stream, Some(uid), Some(gid))?;
            }
        }
    }
    let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
    set_thread_groups(&groups)?;
    set_thread_gid(gid)?;
    set_thread_uid(uid)
}

/// Returns only if the program could not be run, with the code that a shell would give.
fn launch(program: &Program, env: &BTreeMap<String, String>) -> Result<i32> {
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
    if let Some(why) = diagnose(name, path, &error) {
        complain(format_args!("cannot run {name:?}: {why}"));
        return Ok(CANNOT_RUN);
    }
    if is_absent(&error) {
        complain(format_args!("{name:?}: command not found"));
        return Ok(NOT_FOUND);
    }
    complain(format_args!("cannot run {name:?}: {error}"));
    Ok(CANNOT_RUN)
}

/// What is wrong with a program that is there, where the kernel's error does not say.
fn diagnose(name: &str, path: &str, error: &io::Error) -> Option<String> {
    if !is_absent(error) && error.raw_os_error() != Some(libc::ENOEXEC) {
        return None;
    }
    let folders = if name.contains('/') { "" } else { path };
    let mut places = folders.split(':').map(|folder| Path::new(folder).join(name));
    let start = places.find_map(|place| files::read_regular(&place, 256).ok())?;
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
