//! Where state lives, by the rules that the monitor and the scripts follow.

use std::path::{self, PathBuf};
use std::{env, io};

/// In a home: the homes of a gateway's other tenants.
pub const TENANTS: &str = "tenants";

/// The user's images, control socket and log: `$COPPICE_HOME`, else under the XDG data folder.
pub fn home() -> io::Result<PathBuf> {
    folder("COPPICE_HOME", "XDG_DATA_HOME", ".local/share")
}

/// What can be built again: `$COPPICE_CACHE`, else under the XDG cache folder.
pub fn cache() -> io::Result<PathBuf> {
    folder("COPPICE_CACHE", "XDG_CACHE_HOME", ".cache")
}

/// The path in an environment variable. An empty variable is like an absent one.
pub fn from_env(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name)?;
    (!value.is_empty()).then(|| value.into())
}

fn folder(ours: &str, xdg: &str, under_home: &str) -> io::Result<PathBuf> {
    let folder = from_env(ours)
        .or_else(|| Some(from_env(xdg)?.join("coppice")))
        .or_else(|| Some(from_env("HOME")?.join(under_home).join("coppice")))
        .ok_or_else(|| io::Error::other(format!("set {ours} or HOME to a folder")))?;
    path::absolute(folder)
}
