//! The sockets between the monitor and `coppice-net`.
//!
//! The monitor keeps one *control* socket, over which it hands out *links*. A link serves one
//! timeline of one sandbox: closing it ends every connection that was made through it. Each message
//! on it is a byte for its kind, and then an IP packet or a [`Note`] in JSON.
//!
//! Beside each link is a second, for its *rules*. That one stays with the monitor, so the process
//! that runs a guest has no say in where it may connect.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, sockopt,
};
use serde::{Deserialize, Serialize};

use crate::{Authority, Policy, Proxy, Secret};

/// Room for any message, without its kind.
pub const MAX_MESSAGE: usize = 64 << 10;
/// The host may grant less.
const BUFFER: usize = 1 << 20;
const PACKET: u8 = 0;
const NOTE: u8 = 1;

/// What a link carries.
#[derive(Debug)]
pub enum Message<'a> {
    /// From the guest, or for it.
    Packet(&'a [u8]),
    /// Never the guest's.
    Note(Note),
}

/// What one end of a link tells the other.
#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// From the monitor, on the rules: it holds for all that follows, and for what is open.
    Policy(Policy),
    /// From the monitor, on the rules, before any policy.
    Proxy(Proxy),
    /// An entry for [`Names`](crate::Names): from the monitor at first, and then to it.
    Name(Ipv4Addr, String),
    /// From the monitor, on the rules: one of the sandbox's secrets, or that it has been deleted.
    Secret(String, Option<Secret>),
    /// From the monitor, on the rules, before any secret. To it, as the answer to the next.
    Authority(Authority),
    /// From the monitor, on the rules.
    NewAuthority,
    /// To the monitor, ahead of what it tells of.
    Report(Report),
}

/// What the audit log is to hear of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// A guest was refused something.
    Denied(Denial),
    /// A request has had a secret put in it.
    Used {
        /// The secret's name.
        secret: String,
        /// The host and port.
        target: String,
    },
}

/// Something that a guest was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    /// It was a lookup, and not a connection.
    pub lookup: bool,
    /// The name; or the name or address, and the port.
    pub target: String,
    /// Why, in words.
    pub reason: String,
}

/// One end of a link.
#[derive(Debug)]
pub struct Link {
    socket: OwnedFd,
    flags: SendFlags,
}

/// One end of a link, and of its rules.
#[derive(Debug)]
pub struct Links {
    /// For packets and names.
    pub traffic: Link,
    /// For the policy.
    pub rules: Link,
}

/// The two ends of a control socket.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

impl Links {
    /// The monitor's ends of new links. Neither this nor they ever wait.
    pub fn open(control: impl AsFd) -> io::Result<Self> {
        let (traffic, far_traffic) = pair()?;
        let (rules, far_rules) = pair()?;
        for end in [&traffic, &far_traffic, &rules] {
            sockopt::set_socket_send_buffer_size(end, BUFFER)?;
        }
        let far = [far_traffic.as_fd(), far_rules.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&far));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        retry_on_intr(|| net::sendmsg(&control, &[IoSlice::new(&[0])], &mut rights, flags))?;
        Ok(Self { traffic: traffic.into(), rules: rules.into() })
    }

    /// Waits for the other ends of the next links, whose sends wait for room. `None` once the monitor
    /// has gone.
    pub fn accept(control: impl AsFd) -> io::Result<Option<Self>> {
        loop {
            let mut byte = [0];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(&mut byte)];
            let flags = RecvFlags::CMSG_CLOEXEC;
            if retry_on_intr(|| net::recvmsg(&control, into, &mut rights, flags))?.bytes == 0 {
                return Ok(None);
            }
            if let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = rights.drain().next()
                && let (Some(traffic), Some(rules)) = (sockets.next(), sockets.next())
            {
                let link = |socket| Link { socket, flags: SendFlags::NOSIGNAL };
                return Ok(Some(Self { traffic: link(traffic), rules: link(rules) }));
            }
        }
    }
}

impl Link {
    /// Sends a message, whole or not at all.
    pub fn send(&self, message: &Message<'_>) -> io::Result<()> {
        let (kind, bytes) = match message {
            Message::Packet(bytes) => ([PACKET], *bytes),
            Message::Note(note) => ([NOTE], &serde_json::to_vec(note)?[..]),
        };
        let parts = [&kind[..], bytes].map(IoSlice::new);
        let none = &mut SendAncillaryBuffer::default();
        retry_on_intr(|| net::sendmsg(&self.socket, &parts, none, self.flags))?;
        Ok(())
    }

    /// The next message, if one is waiting. A packet is at the start of `buffer`.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<Message<'a>>> {
        let mut kind = [0];
        let none = &mut RecvAncillaryBuffer::default();
        let parts = &mut [IoSliceMut::new(&mut kind), IoSliceMut::new(buffer)];
        let len = match net::recvmsg(&self.socket, parts, none, RecvFlags::DONTWAIT) {
            Err(rustix::io::Errno::AGAIN) => return Ok(None),
            received => received?.bytes.checked_sub(1).ok_or(io::ErrorKind::UnexpectedEof)?,
        };
        Ok(Some(match kind {
            [PACKET] => Message::Packet(&buffer[..len]),
            _ => Message::Note(serde_json::from_slice(&buffer[..len])?),
        }))
    }
}

/// The monitor's end.
impl From<OwnedFd> for Link {
    fn from(socket: OwnedFd) -> Self {
        Self { socket, flags: SendFlags::DONTWAIT | SendFlags::NOSIGNAL }
    }
}

impl From<Link> for OwnedFd {
    fn from(link: Link) -> Self {
        link.socket
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
