//! The programs that run cells, each in the image's own interpreter. `python.py` has their protocol.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::sys;

/// The source travels in the environment, so that `ps` and `pgrep -f` do not see it.
const DRIVER: &str = "COPPICE_DRIVER";
/// The driver's other part: the source of `notebook.py`, or that of `imports.js`.
const SYNTAX: &str = "COPPICE_SYNTAX";
/// The descriptor of the addon, for Node.
const ADDON: &str = "COPPICE_ADDON";
const OPENSSL_RANDOM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libopenssl_random.so"));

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

/// The command for a driver that takes its cells from `control`. It keeps that open until it is dropped.
pub fn command(language: &str, control: OwnedFd) -> Result<Command> {
    let (argv, driver, syntax) = match language {
        "python" => (PYTHON, include_str!("python.py"), include_str!("notebook.py")),
        "node" => (NODE, include_str!("node.js"), include_str!("imports.js")),
        _ => bail!("there is no interpreter for {language:?}"),
    };
    let mut command = Command::new(argv[0]);
    command.args(&argv[1..]).env(DRIVER, driver).env(SYNTAX, syntax).stdin(Stdio::null());
    if language == "python" {
        command.env("COPPICE_DISPLAY", include_str!("display.py"));
    }
    let addon = (language == "node").then(write_addon).transpose()?;
    command.envs(addon.iter().map(|file| (ADDON, file.as_raw_fd().to_string())));
    let prepare = move || {
        let _kept_open = &addon;
        // SAFETY: descriptor 3 is of no use to the driver, whatever it is.
        match unsafe { libc::dup2(control.as_raw_fd(), 3) } {
            3 => sys::block_only(&[]).map(drop),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: both of its calls are safe after a fork.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

/// `driver LANGUAGE`, for the keeper of E2B's routes, which is on stdin.
pub fn become_driver(language: &str) -> Result<()> {
    // The first copy is descriptor 3, and keeps any other file from that place.
    let _placeholder = io::stdin().as_fd().try_clone_to_owned()?;
    let mut command = command(language, io::stdin().as_fd().try_clone_to_owned()?)?;
    if language == "python" {
        command.env("COPPICE_CHARTS", include_str!("charts.py"));
    }
    Err(command.exec()).with_context(|| format!("cannot run {:?}", command.get_program()))
}

/// In a file that the next child inherits.
fn write_addon() -> Result<File> {
    let mut file = File::from(memfd_create("openssl_random.node", MemfdFlags::empty())?);
    file.write_all(OPENSSL_RANDOM)?;
    Ok(file)
}
