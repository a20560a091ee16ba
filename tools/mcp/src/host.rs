//! The user's own computer, as far as a model may reach it: one folder, and ports on loopback.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use coppice_client::{Client, Endpoint};
use coppice_protocol::Selection;

use crate::sync::lock;

/// Each has a thread for as long as the server lives.
const MAX_FORWARDS: usize = 64;

/// Copies a path of the host to a sandbox and a path in it, as `coppice cp` does.
pub type Upload = fn(Client, &Path, (&str, &Path), &Selection) -> Result<()>;
/// The reverse.
pub type Download = fn(Client, (&str, &Path), &Path, &Selection) -> Result<()>;
/// Makes a sandbox's port reachable on loopback, and says where.
pub type Forward = fn(Endpoint, String, u16) -> Result<SocketAddr>;

/// What a server can do on its user's computer.
pub struct Host {
    folder: Option<PathBuf>,
    /// Held from the check of a path to the end of its use, or another copy could put a link there.
    in_folder: Mutex<()>,
    pub(crate) upload: Upload,
    pub(crate) download: Download,
    forward: Forward,
    forwards: Mutex<HashMap<(String, u16), SocketAddr>>,
}

impl Host {
    /// With no `folder`, the model reaches no file of the user's.
    pub fn new(
        folder: Option<PathBuf>,
        upload: Upload,
        download: Download,
        forward: Forward,
    ) -> Result<Self> {
        let find = |folder: PathBuf| {
            let found = folder.canonicalize().ok().filter(|found| found.is_dir());
            found.with_context(|| format!("there is no folder {folder:?}"))
        };
        Ok(Self {
            folder: folder.map(find).transpose()?,
            in_folder: Mutex::default(),
            upload,
            download,
            forward,
            forwards: Mutex::default(),
        })
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Has `work` use a path of the model's, if that lies in the folder.
    pub(crate) fn within<T>(&self, path: &str, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let folder = self.folder().context("the user has shared no folder with `--folder`")?;
        let _in_folder = lock(&self.in_folder);
        work(&confine(folder, path.as_ref())?)
    }

    pub(crate) fn forward(
        &self,
        client: &Client,
        sandbox: String,
        port: u16,
    ) -> Result<SocketAddr> {
        let mut forwards = lock(&self.forwards);
        if let Some(&address) = forwards.get(&(sandbox.clone(), port)) {
            return Ok(address);
        }
        ensure!(forwards.len() < MAX_FORWARDS, "{MAX_FORWARDS} ports are forwarded already");
        let address = (self.forward)(client.endpoint().clone(), sandbox.clone(), port)?;
        forwards.insert((sandbox, port), address);
        Ok(address)
    }
}

/// A hook or a setting in `.git` would run on the user's computer with their next git command.
fn confine(folder: &Path, path: &Path) -> Result<PathBuf> {
    let mut place = folder.to_owned();
    for component in path.strip_prefix(folder).unwrap_or(path).components() {
        match component {
            Component::CurDir => {}
            Component::Normal(name) if name.eq_ignore_ascii_case(".git") => {
                bail!("{path:?} is in .git, which only the user changes")
            }
            Component::Normal(name) => place.push(name),
            _ => bail!("{path:?} is not within the user's folder {folder:?}"),
        }
        ensure!(!place.is_symlink(), "{path:?} leads through a symbolic link");
    }
    Ok(place)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_folder_or_into_its_repository() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path();
        std::os::unix::fs::symlink("/", folder.join("link")).unwrap();
        let beside = format!("{}-other/a", folder.display());
        for path in ["..", "a/../..", "/etc", "link", "link/etc", ".git/config", "a/.GIT", &beside]
        {
            assert!(confine(folder, path.as_ref()).is_err(), "{path}");
        }
        for path in [Path::new("./new/a"), &folder.join("new/a")] {
            assert_eq!(confine(folder, path).unwrap(), folder.join("new/a"));
        }
    }
}
