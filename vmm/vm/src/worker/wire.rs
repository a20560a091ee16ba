//! Messages and descriptors on a Unix socket. Each message is its length, and then postcard.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use coppice_snapshot::linger::linger;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};

const HEADER: usize = size_of::<u32>();
/// Room for a VM's state, which most messages are smaller than.
const FIRST_BUFFER: usize = 16 << 10;
/// A buffer that has grown beyond this is not kept.
const LARGEST_BUFFER: usize = 256 << 10;
/// More than a machine has TAPs and files.
const MAX_FILES: usize = 32;

/// Asked whenever a message is held up. It says whether to wait on.
pub type Patience<'a> = &'a mut dyn FnMut() -> bool;

pub struct Wire {
    socket: OwnedFd,
    /// The longest message that is taken.
    limit: usize,
    /// How often patience is asked for, while nothing comes.
    tick: Option<Timespec>,
    /// Its unread part is `unread`.
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// `None` if the peer's descriptors are refused.
    files: Option<VecDeque<OwnedFd>>,
}

pub fn pair(kind: SocketType) -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?)
}

/// Sends one message, for a socket that needs no [`Wire`].
pub fn send(
    socket: BorrowedFd<'_>,
    message: &impl Serialize,
    files: &[BorrowedFd<'_>],
    patience: Patience<'_>,
) -> io::Result<()> {
    write(socket, &encode([message])?, files, patience)
}

fn encode(messages: impl IntoIterator<Item = impl Serialize>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(FIRST_BUFFER);
    for message in messages {
        let start = bytes.len();
        bytes.extend([0; HEADER]);
        bytes = postcard::to_extend(&message, bytes).map_err(invalid)?;
        let len = u32::try_from(bytes.len() - start - HEADER).map_err(invalid)?;
        bytes[start..][..HEADER].copy_from_slice(&len.to_le_bytes());
    }
    Ok(bytes)
}

fn write(
    socket: BorrowedFd<'_>,
    mut rest: &[u8],
    mut files: &[BorrowedFd<'_>],
    patience: Patience<'_>,
) -> io::Result<()> {
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !rights.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(invalid("a message has too many descriptors"));
        }
        match net::sendmsg(socket, &[IoSlice::new(rest)], &mut rights, SendFlags::NOSIGNAL) {
            Ok(sent) if sent == rest.len() => return Ok(()),
            Ok(sent) => {
                rest = &rest[sent..];
                files = &[];
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if !patience() {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
}

impl Wire {
    /// One to a peer that is trusted.
    pub fn new(socket: OwnedFd) -> Self {
        let files = Some(VecDeque::new());
        Self { socket, limit: usize::MAX, tick: None, buffer: Vec::new(), unread: 0..0, files }
    }

    /// One whose waits ask for patience every `tick`.
    pub fn ticking(socket: OwnedFd, tick: Duration) -> io::Result<Self> {
        set_socket_timeout(&socket, Timeout::Send, Some(tick))?;
        Ok(Self { tick: Some(tick.try_into().map_err(invalid)?), ..Self::new(socket) })
    }

    /// From now on it takes no descriptor, and no message of more than `limit` bytes.
    pub fn distrust(&mut self, limit: usize) {
        self.limit = limit;
        self.files = None;
    }

    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        send(self.socket.as_fd(), message, files, &mut || true)
    }

    /// Sends several messages, for which the peer is woken once.
    pub fn send_all(&self, messages: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
        write(self.socket.as_fd(), &encode(messages)?, &[], &mut || true)
    }

    pub fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> io::Result<T> {
        self.receive_with(&mut || true)
    }

    /// If patience runs out, what has come of the message is kept for the next call.
    pub fn receive_with<'a, T: Deserialize<'a>>(
        &'a mut self,
        patience: Patience<'_>,
    ) -> io::Result<T> {
        let mut is_first_read = true;
        let len = loop {
            let unread = &self.buffer[self.unread.clone()];
            let len = unread.first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize);
            if len > self.limit {
                return Err(invalid(format!("a message has {len} bytes")));
            } else if unread.len() >= HEADER + len {
                break len;
            } else if !std::mem::take(&mut is_first_read) && !patience() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.read_towards(HEADER + len)?;
        };
        let start = self.unread.start + HEADER;
        self.unread.start = start + len;
        postcard::from_bytes(&self.buffer[start..start + len]).map_err(invalid)
    }

    /// Whether the peer has sent something, or ended.
    pub fn has_spoken(&self) -> bool {
        !self.unread.is_empty() || self.poll(Some(&Timespec::default())) == Ok(1)
    }

    /// Waits a moment for that, without letting this core go idle.
    pub fn linger(&self) {
        linger(|| self.has_spoken().then_some(()));
    }

    /// The next of the descriptors that have come with messages.
    pub fn take_file<T: From<OwnedFd>>(&mut self) -> io::Result<T> {
        let file = self.files.as_mut().and_then(VecDeque::pop_front);
        file.map(T::from).ok_or_else(|| Errno::MFILE.into())
    }

    fn poll(&self, limit: Option<&Timespec>) -> rustix::io::Result<usize> {
        poll(&mut [PollFd::new(self, PollFlags::IN)], limit)
    }

    /// Reads once, on the way to having `wanted` bytes unread.
    fn read_towards(&mut self, wanted: usize) -> io::Result<()> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if self.buffer.len() > wanted.max(LARGEST_BUFFER) {
            self.buffer.truncate(wanted.max(FIRST_BUFFER));
            self.buffer.shrink_to_fit();
        }
        self.buffer.resize(self.buffer.len().max(wanted).max(FIRST_BUFFER), 0);

        // A wait in `recvmsg` would also be woken whenever the peer reads, at the peer's cost.
        match self.poll(self.tick.as_ref()) {
            Ok(0) | Err(Errno::INTR) => return Ok(()),
            polled => polled?,
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let space = if self.files.is_some() { &mut space[..] } else { &mut [] };
        let mut rights = RecvAncillaryBuffer::new(space);
        let room = &mut [IoSliceMut::new(&mut self.buffer[self.unread.end..])];
        match net::recvmsg(&self.socket, room, &mut rights, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) if received.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(received) => self.unread.end += received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        for message in rights.drain() {
            if let (RecvAncillaryMessage::ScmRights(new), Some(files)) = (message, &mut self.files)
            {
                files.extend(new);
            }
        }
        Ok(())
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn wires() -> (Wire, Wire) {
        let (near, far) = pair(SocketType::STREAM).unwrap();
        (Wire::new(near), Wire::new(far))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn messages_of_any_sizes_arrive_whole_and_in_order(
            sizes in prop::collection::vec(prop_oneof![0..40_usize, 0..400_000_usize], 1..8),
            together in 1..4_usize,
        ) {
            let (near, mut far) = wires();
            let message = |size: usize| "abcdefg".repeat(size / 7);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for sizes in sizes.chunks(together) {
                        near.send_all(sizes.iter().copied().map(message)).unwrap();
                    }
                });
                for &size in &sizes {
                    assert!(far.receive::<String>().unwrap() == message(size));
                }
            });
        }
    }

    #[test]
    fn a_peer_that_is_not_trusted_can_send_no_descriptor_and_nothing_long() {
        let (near, mut far) = wires();
        far.distrust(100);
        near.send(&"short", &[near.as_fd()]).unwrap();
        assert_eq!(far.receive::<&str>().unwrap(), "short");
        assert!(far.take_file::<OwnedFd>().is_err());
        near.send(&"long".repeat(100), &[]).unwrap();
        assert_eq!(far.receive::<&str>().unwrap_err().to_string(), "a message has 402 bytes");
    }
}
