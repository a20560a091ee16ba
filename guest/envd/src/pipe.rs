//! Our end of a pipe, a terminal or a socket that a child has the other end of.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const PIECE: usize = 32 << 10;
/// The most that a pipe can be made to hold.
const MAX_HELD: usize = 1 << 20;

pub struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub fn new(end: impl Into<OwnedFd>) -> io::Result<Self> {
        register(end.into()).map(Self)
    }

    /// One for a child's output, and the child's end.
    pub fn from_child() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = io::pipe()?;
        Ok((Self::new(ours)?, theirs.into()))
    }

    /// The next bytes, or `None` at the end. A terminal's end is an error.
    pub async fn read(&self) -> Option<Vec<u8>> {
        let bytes = self.0.async_io(Interest::READABLE, |_| self.read_now()).await;
        bytes.ok().filter(|bytes| !bytes.is_empty())
    }

    /// The same, for a `select!` that learns of the end elsewhere.
    pub async fn read_or_wait(&self) -> Vec<u8> {
        match self.read().await {
            Some(bytes) => bytes,
            None => std::future::pending().await,
        }
    }

    /// Drops all that comes, until the end.
    pub async fn drain(&self) {
        while self.read().await.is_some() {}
    }

    /// What has been written so far.
    pub fn take_held(&self) -> Vec<u8> {
        let mut held = Vec::new();
        while held.len() < MAX_HELD
            && let Some(bytes) = self.read_now().ok().filter(|bytes| !bytes.is_empty())
        {
            held.extend(bytes);
        }
        held
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that has hung up is always ready, and never has room.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|end| Ok(rustix::io::write(end, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    fn read_now(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(PIECE);
        rustix::io::read(&self.0, spare_capacity(&mut bytes))?;
        Ok(bytes)
    }
}

/// Makes any descriptor one that can be awaited.
pub fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    // SAFETY: it is owned, and so stays open and the same.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
