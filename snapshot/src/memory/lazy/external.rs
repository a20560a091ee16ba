//! Pages from another process's userfaultfd handler, by Firecracker's protocol.
//!
//! The handler is given a staging area rather than the guest's RAM. So the guest's memory can be
//! checkpointed and forked like any other, and no vCPU ever waits on the handler without a limit.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::mm::{Advice, madvise};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use userfaultfd::Uffd;

use super::{new_uffd, watch};
use crate::format::{WINDOW, Window};
use crate::mapping::Mapping;
use crate::{Error, PAGE_SIZE, Page};

/// A connection to a handler.
pub struct External {
    path: PathBuf,
    staging: Arc<Mapping>,
    uffd: Uffd,
    limit: Duration,
    /// To the thread that waits on the handler, until that has once taken too long.
    reader: Mutex<Option<Reader>>,
    _socket: UnixStream,
}

struct Reader {
    requests: SyncSender<u32>,
    replies: Receiver<Vec<Page>>,
}

impl External {
    /// Hands the handler at `path` a memory of `bytes`. It may take up to `limit` for each window.
    /// Also returns a job for a thread of its own, which ends when this is dropped.
    pub fn connect(
        path: &Path,
        bytes: u64,
        limit: Duration,
    ) -> Result<(Self, impl FnOnce() + Send + use<>), Error> {
        let staging =
            Arc::new(Mapping::anonymous(bytes as usize / PAGE_SIZE).map_err(Error::Allocate)?);
        let uffd = new_uffd()?;
        watch(&uffd, staging.page(0).cast(), bytes as usize)?;
        let socket = greet(path, staging.page(0).addr(), bytes, &uffd)
            .map_err(Error::file("hand the memory to the page fault handler at", path))?;

        let (requests, windows) = mpsc::sync_channel::<u32>(1);
        let (pages, replies) = mpsc::sync_channel(1);
        let theirs = staging.clone();
        let read = move || {
            for window in windows {
                let first = theirs.page(window * WINDOW);
                // SAFETY: the window is inside the mapping; reading waits until the handler has
                // filled it, and once it is copied nothing refers to it.
                let copied = unsafe {
                    let copied = (0..WINDOW as usize).map(|n| first.add(n).read()).collect();
                    let _ =
                        madvise(first.cast(), WINDOW as usize * PAGE_SIZE, Advice::LinuxDontNeed);
                    copied
                };
                let _ = pages.send(copied);
            }
        };
        let reader = Mutex::new(Some(Reader { requests, replies }));
        Ok((Self { path: path.into(), staging, uffd, limit, reader, _socket: socket }, read))
    }

    pub(super) fn gather(&self, window: u32, into: &mut Window) -> Result<(), Error> {
        let mut reader = self.reader.lock();
        let read = |Reader { requests, replies }: &Reader| {
            requests.send(window).ok().and_then(|()| replies.recv_timeout(self.limit).ok())
        };
        let Some(pages) = reader.as_ref().and_then(read) else {
            *reader = None;
            // This frees the thread, with zeros that nobody will read.
            let _ =
                self.uffd.unregister(self.staging.page(0).cast(), self.staging.len() * PAGE_SIZE);
            let Self { path, limit, .. } = self;
            return Err(Error::Paging(format!(
                "the page fault handler at {path:?} gave no page for {limit:?}"
            )));
        };
        (0..).zip(&pages).for_each(|(n, page)| into.offer(n, page));
        Ok(())
    }
}

/// Sends the handler the layout, as JSON, with the descriptor attached.
fn greet(path: &Path, address: usize, bytes: u64, uffd: &Uffd) -> io::Result<UnixStream> {
    // Without blocking, so that a listener with a full backlog is an error.
    let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
    let socket = net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None)?;
    net::connect(&socket, &net::SocketAddrUnix::new(path)?)?;
    // Despite its name, handlers read `page_size_kib` as bytes.
    let layout = format!(
        r#"[{{"base_host_virt_addr":{address},"size":{bytes},"offset":0,"page_size":{PAGE_SIZE},"page_size_kib":{PAGE_SIZE}}}]"#
    );
    // SAFETY: `uffd` keeps it open.
    let descriptors = [unsafe { BorrowedFd::borrow_raw(uffd.as_raw_fd()) }];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(&socket, &[IoSlice::new(layout.as_bytes())], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(socket.into())
}
