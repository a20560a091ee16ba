//! The Unix socket through which users reach a guest's vsock ports.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use coppice_api::{ErrorKind, Result};

/// Dropping it removes the socket's path.
pub struct HostSocket(PathBuf);

impl HostSocket {
    pub fn bind(path: &Path) -> Result<(Self, UnixListener)> {
        let listener = UnixListener::bind(path).map_err(|error| {
            ErrorKind::blame(&error)
                .because(format_args!("cannot create the vsock socket {path:?}: {error}"))
        })?;
        Ok((Self(path.into()), listener))
    }
}

impl Drop for HostSocket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
