//! What a call's first process does between fork and exec.
//!
//! All that reads the disk happens here, so that a stuck file system holds up one call, under its
//! time limit, and never init.

mod launch;

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coppice_accounts::{Account, expand_home};
use coppice_protocol::{Exec, WORKDIR};
use rustix::fs::{FileType, Gid, Uid, fchown, fstat};
use rustix::process::{chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{self, dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::{complain, sys};
use launch::{Failure, PATH};

/// What even the smallest pipe takes in one write.
const LONGEST_REFUSAL: usize = 4096;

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
pub fn run(exec: &Exec, ends: &Ends, is_background: bool) -> ! {
    match start(exec, ends, is_background) {
        Ok(code) => sys::exit(code),
        Err(error) => {
            let why = format!("{error:#}").into_bytes();
            let _ = rustix::io::write(ends.refusal, &why[..why.len().min(LONGEST_REFUSAL)]);
            sys::exit(1)
        }
    }
}

/// Returns only if the program could not be run, with the code that a shell would give. Nobody waits
/// for the code of a background process, so that is refused instead.
fn start(exec: &Exec, ends: &Ends, is_background: bool) -> Result<i32> {
    let env = prepare(exec, ends)?;
    if is_background && let Some(name) = launch::unknown_first_word(&exec.program, &env) {
        bail!("{name:?}: command not found, or not executable");
    }
    let Failure { code, why } = launch::launch(&exec.program, &env)?;
    ensure!(!is_background, why);
    complain(why);
    Ok(code)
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
    if let Some((_, folder)) = exec.env.iter().find(|(name, _)| name == WORKDIR) {
        create_workdir(folder.as_ref(), &account)
            .with_context(|| format!("cannot create the working folder {folder:?}"))?;
    }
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
    env.remove(WORKDIR);
    Ok(env)
}

/// It belongs to the first user who needs it.
fn create_workdir(folder: &Path, account: &Account) -> std::io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    std::fs::create_dir_all(folder)?;
    std::os::unix::fs::lchown(folder, Some(account.uid), Some(account.gid))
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
