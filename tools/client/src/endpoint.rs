//! Where a monitor is reached.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt, io};

use rustix::fs::{Mode, OFlags};
use socket2::Socket;

use crate::folders;
use crate::gateway::Gateway;

/// The longest path that fits in a socket's address.
const MAX_SOCKET_PATH: usize = 107;

/// Where a monitor is reached.
#[derive(Clone, Debug)]
pub enum Endpoint {
    /// At its control socket.
    Socket(PathBuf),
    /// Through a gateway.
    Gateway(Arc<Gateway>),
}

impl Endpoint {
    /// The one that `COPPICE_SOCKET` names, or `COPPICE_URL` with `COPPICE_API_KEY`.
    pub fn from_env() -> io::Result<Option<Self>> {
        let variable = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let socket = folders::from_env("COPPICE_SOCKET");
        let Some(url) = variable("COPPICE_URL") else { return Ok(socket.map(Self::Socket)) };
        if socket.is_some() {
            return Err(io::Error::other("COPPICE_URL and COPPICE_SOCKET are both set: unset one"));
        }
        let missing = || io::Error::other("COPPICE_URL is set, but COPPICE_API_KEY is not");
        let key = variable("COPPICE_API_KEY").ok_or_else(missing)?;
        Ok(Some(Gateway::new(&url, &key)?.into()))
    }

    /// The control socket, unless it is a gateway.
    pub fn socket(&self) -> Option<&Path> {
        match self {
            Self::Socket(path) => Some(path),
            Self::Gateway(_) => None,
        }
    }

    pub(crate) fn connect(&self) -> io::Result<Socket> {
        match self {
            Self::Socket(path) => connect(path).map(Socket::from),
            Self::Gateway(gateway) => gateway.connect(),
        }
    }

    /// A request's first line, and the headers that every request has.
    pub(crate) fn head(&self, method: &str, path: &str) -> String {
        match self {
            Self::Socket(_) => format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\n"),
            Self::Gateway(gateway) => gateway.head(method, path),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => path.display().fmt(f),
            Self::Gateway(gateway) => gateway.fmt(f),
        }
    }
}

impl<P: Into<PathBuf>> From<P> for Endpoint {
    fn from(socket: P) -> Self {
        Self::Socket(socket.into())
    }
}

impl From<&Endpoint> for Endpoint {
    fn from(endpoint: &Self) -> Self {
        endpoint.clone()
    }
}

impl From<Gateway> for Endpoint {
    fn from(gateway: Gateway) -> Self {
        Self::Gateway(gateway.into())
    }
}

/// Connects to a Unix socket, even one whose path is too long for a socket's address.
pub fn connect(socket: &Path) -> io::Result<UnixStream> {
    if socket.as_os_str().len() <= MAX_SOCKET_PATH {
        return UnixStream::connect(socket);
    }
    let file = rustix::fs::open(socket, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
