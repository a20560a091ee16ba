//! Accepting connections. Each has a thread, so a slow call or client holds up no other.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use coppice_vmm::Role;
use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::connections::{Connection, Connections};

/// How long a client may stall in the middle of a request or a reply.
const STALL_LIMIT: Duration = Duration::from_secs(60);
const MAX_PATH: usize = 107;

/// What is spoken on a socket.
pub trait Protocol: Send + Sync + 'static {
    /// Answers each request in turn, until the client has no more.
    fn converse(&self, connection: &mut Connection) -> std::io::Result<()>;

    /// The last words to a client that is turned away.
    fn refusal(why: &str) -> Vec<u8>;
}

/// A socket of ours, which only its owner can open. Dropping it removes it.
pub struct Socket {
    path: PathBuf,
    listener: Arc<UnixListener>,
}

impl Socket {
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let listener =
            listen(path).with_context(|| format!("cannot create the socket {path:?}"))?;
        Ok(Self { path: path.into(), listener: Arc::new(listener) })
    }

    /// Serves it in the background.
    pub fn serve(
        &self,
        connections: Arc<Connections>,
        protocol: impl Protocol,
    ) -> anyhow::Result<()> {
        let protocol = Arc::new(protocol);
        let listener = self.listener.clone();
        let accept = move || {
            loop {
                match listener.accept() {
                    Ok((stream, _)) => admit(&connections, protocol.clone(), stream),
                    // Most likely out of descriptors. The client waits in the backlog meanwhile.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        };
        Role::Control.spawn("accept", accept).context("cannot start a thread")?;
        tracing::info!("Listening on {:?}", self.path);
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    if path.as_os_str().len() > MAX_PATH {
        bail!("its path is too long: a socket's has at most {MAX_PATH} bytes");
    }
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The file takes the socket's mode, so there is no moment at which others could connect.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    match net::bind(&socket, &SocketAddrUnix::new(path)?) {
        Err(rustix::io::Errno::ADDRINUSE) => {
            bail!("the path exists; if no monitor is using it, remove it")
        }
        result => result?,
    }
    net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket.into())
}

fn admit<P: Protocol>(connections: &Arc<Connections>, protocol: Arc<P>, stream: UnixStream) {
    let mut connection = connections.admit(stream, P::refusal);
    let stream = connection.stream.clone();
    let converse = move || {
        connection.stream.set_read_timeout(Some(STALL_LIMIT))?;
        connection.stream.set_write_timeout(Some(STALL_LIMIT))?;
        protocol.converse(&mut connection)
    };
    if let Err(error) = Role::Control.spawn("client", converse) {
        let why = format!("cannot start a thread for this connection: {error}");
        let _ = net::send(&stream, &P::refusal(&why), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}
