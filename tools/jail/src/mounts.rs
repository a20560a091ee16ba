//! What is mounted on the host.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

pub struct Mount {
    pub point: PathBuf,
    pub kind: String,
    pub options: String,
}

pub fn all() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let parse = |line: &[u8]| {
        let [_, point, kind, options, ..] =
            line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Mount { point: unescape(point), kind: text(kind), options: text(options) })
    };
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        field = match field {
            [b'\\', high, middle, low, rest @ ..] => {
                path.push((high & 3) << 6 | (middle & 7) << 3 | low & 7);
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        };
    }
}
