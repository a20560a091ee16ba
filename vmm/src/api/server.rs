//! Accepting connections. Each has a thread, so a slow call or client holds up no other.

use std::cell::Cell;
use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use coppice_vmm::Role;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::connections::{Connection, Refusal};
use super::http::{BUSY, CONTINUE, End, Reader, Response};
use super::{Api, fault, files, frames, tools};
use crate::Exit;

/// How long a client may stall in the middle of a request or a reply.
const STALL_LIMIT: Duration = Duration::from_secs(60);
const MAX_PATH: usize = 107;

/// What is spoken on a socket.
#[derive(Clone, Copy)]
pub struct Protocol {
    pub(super) converse: fn(&Api, &mut Connection) -> std::io::Result<()>,
    pub(super) refusal: Refusal,
}

pub const HTTP: Protocol =
    Protocol { converse, refusal: |why| Response::fault(429, "over_budget", why).encode(false) };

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
    pub fn serve(&self, api: Arc<Api>, protocol: Protocol) -> anyhow::Result<()> {
        let listener = self.listener.clone();
        let accept = move || {
            loop {
                match listener.accept() {
                    Ok((stream, _)) => admit(&api, protocol, stream),
                    // Most likely out of descriptors. The client waits in the backlog meanwhile.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        };
        Role::Control.spawn("accept", accept).context("cannot start a thread")?;
        crate::log::info(format_args!("Listening on {:?}", self.path));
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

fn admit(api: &Arc<Api>, protocol: Protocol, stream: UnixStream) {
    let mut connection = api.connections.admit(stream, protocol.refusal);
    let stream = connection.stream.clone();
    let api = api.clone();
    let converse = move || {
        connection.stream.set_read_timeout(Some(STALL_LIMIT))?;
        connection.stream.set_write_timeout(Some(STALL_LIMIT))?;
        (protocol.converse)(&api, &mut connection)
    };
    if let Err(error) = Role::Control.spawn("client", converse) {
        let why = format!("cannot start a thread for this connection: {error}");
        send_now(&stream, &(protocol.refusal)(&why));
    }
}

fn converse(api: &Api, connection: &mut Connection) -> std::io::Result<()> {
    let socket = connection.stream.clone();
    let mut stream = &*socket;
    let mut reader = Reader::default();
    let mut lease = None;
    loop {
        if lease.is_none() {
            connection.rest();
        }
        let (request, extras) = match reader.next(&mut stream) {
            Ok(request) => request,
            Err(End::Closed) => return Ok(()),
            Err(End::Refused(why)) => {
                return stream.write_all(&Response::fault(400, "bad_request", &why).encode(false));
            }
            Err(End::Busy) => return stream.write_all(&(HTTP.refusal)(BUSY)),
        };
        // A client asks for the version to learn whether we are there.
        let is_vital = request.path == ["v1", "shutdown"] || request.path == ["version"];
        if let Err(refusal) = connection.begin(is_vital) {
            return stream.write_all(&refusal);
        }
        let response = if extras.upgrade && extras.unread.is_none() {
            match api.start_stream(&request) {
                Ok(call) => return frames::converse(call, &socket, reader.into_rest()),
                // Frames may be on their way, and are no requests.
                Err(error) => return stream.write_all(&fault(&error, true).encode(false)),
            }
        } else if let Some(id) = files::sandbox_of(&request) {
            if api.files(id, (&request, &extras), &mut reader, stream)? {
                continue;
            }
            return Ok(());
        } else if let Some(tool) = tools::target_of(&request) {
            let probed = Cell::new(false);
            let done = api.tool(tool, (&request.body, &extras.query), &|| hung_up(stream, &probed));
            done.unwrap_or_else(|error| fault(&error, true))
        } else if request.method == "GET" && request.path == ["v1", "audit"] {
            api.audit(&extras.query).unwrap_or_else(|error| fault(&error, true))
        } else if request.method == "POST" && request.path == ["v1", "leases"] {
            api.lease(&request, &mut lease).unwrap_or_else(|error| fault(&error, true))
        } else {
            api.handle(&request, stream)
        };
        let sent = stream.write_all(&response.encode(request.keep_alive));
        if response.last {
            let _ = api.exit.send(Exit::Requested);
        }
        if sent.is_err() || !request.keep_alive {
            return sent;
        }
    }
}

/// Whether the client has gone.
///
/// One that has only stopped sending may still be listening, or may have gone behind a proxy that
/// passes on no more than that. An interim reply tells them apart: the proxy fails to deliver it,
/// and closes.
pub fn hung_up(stream: &UnixStream, probed: &Cell<bool>) -> bool {
    let events = endings(stream);
    if events == PollFlags::RDHUP && !probed.replace(true) {
        send_now(stream, CONTINUE);
    }
    events.intersects(PollFlags::HUP | PollFlags::ERR)
}

pub fn has_closed(stream: &UnixStream) -> bool {
    endings(stream).intersects(PollFlags::HUP | PollFlags::ERR)
}

pub fn has_stopped_sending(stream: &UnixStream) -> bool {
    !endings(stream).is_empty()
}

fn endings(stream: &UnixStream) -> PollFlags {
    let mut watched = [PollFd::new(stream, PollFlags::RDHUP)];
    let polled = poll(&mut watched, Some(&Timespec::default()));
    polled.map_or(PollFlags::empty(), |_| watched[0].revents())
}

fn send_now(stream: &UnixStream, bytes: &[u8]) {
    let _ = net::send(stream, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}
