//! The host's Unix sockets, with Firecracker's conventions for making a connection.
//!
//! Every socket is non-blocking and reports edges. An event that cannot be acted on yet is
//! remembered by its owner, so the epoll descriptor goes quiet and nothing spins.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::packet::Ports;

/// The most events, or new callers, taken at a time.
const BATCH: usize = 64;
/// More than the longest `CONNECT <port>\r\n`.
const MAX_LINE: usize = 32;
const SOCKET_FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
const INPUT: EventFlags = EventFlags::IN.union(EventFlags::ET);
const TRAFFIC: EventFlags = INPUT.union(EventFlags::OUT);
/// Stands for the listener and its callers. No user's connection has the call channel's port.
const LOBBY: Ports = Ports { host: coppice_protocol::PORT, guest: 0 };
const REMINDER: Ports = Ports { guest: 1, ..LOBBY };

/// Connects to whoever listens for the guest on a port, without blocking.
pub type Dial = Box<dyn Fn(u32) -> io::Result<OwnedFd> + Send>;

/// Connects to `<path>_<port>`. A listener whose backlog is full refuses.
pub fn dial_beside(path: &Path, port: u32) -> io::Result<OwnedFd> {
    let mut path = path.as_os_str().to_owned();
    path.push(format!("_{port}"));
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

pub(super) struct Host {
    epoll: OwnedFd,
    /// An eventfd, for work that was cut short.
    reminder: OwnedFd,
    listener: UnixListener,
    dial: Dial,
    /// Users who have yet to name a port, oldest first.
    callers: VecDeque<Caller>,
    /// Whether the listener or a caller may have something new.
    knocked: bool,
}

impl Host {
    pub fn new(listener: UnixListener, dial: Dial) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &listener, token(LOBBY), INPUT)?;
        let reminder = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &reminder, token(REMINDER), INPUT)?;
        Ok(Self { epoll, reminder, listener, dial, callers: VecDeque::new(), knocked: false })
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.epoll.try_clone()
    }

    /// Passes on the connections' events, without waiting for any.
    pub fn poll(&mut self, mut each: impl FnMut(Ports, EventFlags)) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let (events, _) = match epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            Err(Errno::INTR) => return Ok(()),
            result => result?,
        };
        for event in events {
            let token = event.data.u64();
            match (Ports { host: (token >> 32) as u32, guest: token as u32 }) {
                LOBBY => self.knocked = true,
                REMINDER => {}
                ports => each(ports, event.flags),
            }
        }
        Ok(())
    }

    /// Makes the epoll descriptor readable, so that we are called again.
    pub fn call_back(&self) {
        // Each write is an edge, so the count is never read. It cannot fill in 64 bits.
        let _ = rustix::io::write(&self.reminder, &1u64.to_ne_bytes());
    }

    /// Reports an accepted socket's events under `ports`, starting with its present state.
    pub fn watch(&self, socket: impl AsFd, ports: Ports) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, socket, token(ports), TRAFFIC)?)
    }

    /// Connects to whoever listens for the guest on this port.
    pub fn connect(&self, ports: Ports) -> io::Result<OwnedFd> {
        let socket = (self.dial)(ports.host)?;
        epoll::add(&self.epoll, &socket, token(ports), TRAFFIC)?;
        Ok(socket)
    }

    /// The users who have now named a port in the guest, `room` at most. Callers count against
    /// `room` too, and the oldest make way, so that silent ones cannot lock the others out.
    pub fn accept(&mut self, room: usize) -> Vec<(OwnedFd, u32)> {
        let mut named = Vec::new();
        if !std::mem::take(&mut self.knocked) {
            return named;
        }
        for left in (0..BATCH).rev() {
            // Out of descriptors, the backlog waits for the next knock.
            let Ok(socket) = retry_on_intr(|| net::accept_with(&self.listener, SOCKET_FLAGS))
            else {
                break;
            };
            if epoll::add(&self.epoll, &socket, token(LOBBY), INPUT).is_ok() {
                self.callers.push_back(Caller { socket, line: Vec::new() });
            }
            if left == 0 {
                self.knocked = true;
                self.call_back();
            }
        }
        for mut caller in std::mem::take(&mut self.callers) {
            match caller.read_port() {
                Ok(port) if named.len() < room => named.push((caller.socket, port)),
                Err(Errno::AGAIN) => self.callers.push_back(caller),
                _ => {}
            }
        }
        self.callers.drain(..(self.callers.len() + named.len()).saturating_sub(room));
        named
    }

    pub fn drop_callers(&mut self) {
        self.callers.clear();
    }
}

fn token(ports: Ports) -> EventData {
    EventData::new_u64(u64::from(ports.host) << 32 | u64::from(ports.guest))
}

struct Caller {
    socket: OwnedFd,
    line: Vec<u8>,
}

impl Caller {
    /// Reads a byte at a time, to leave whatever follows the line for the guest.
    fn read_port(&mut self) -> Result<u32, Errno> {
        while self.line.len() < MAX_LINE {
            let mut byte = [0];
            match (net::recv(&self.socket, &mut byte, RecvFlags::empty())?.0, byte) {
                (0, _) => break,
                (_, [b'\n']) => return parse_connect(&self.line).ok_or(Errno::PROTO),
                (_, [byte]) => self.line.push(byte),
            }
        }
        Err(Errno::PROTO)
    }
}

fn parse_connect(line: &[u8]) -> Option<u32> {
    let (verb, port) = str::from_utf8(line).ok()?.trim().split_once(char::is_whitespace)?;
    port.trim().parse().ok().filter(|_| verb.eq_ignore_ascii_case("connect"))
}
