//! A page-fault handler outside the monitor, as Firecracker's users write them.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::{Value, eventually, number};

const PAGE: usize = 4096;
const UFFDIO_COPY: libc::Ioctl = 0xC028_AA03;
const EVENT_PAGEFAULT: u8 = 0x12;
const EVENT_REMOVE: u8 = 0x15;

#[derive(Default)]
struct Shared {
    served: AtomicU64,
    stalled: AtomicBool,
    blocking: AtomicBool,
    dying: AtomicBool,
}

/// Dropping it closes its descriptors, as its death would.
pub struct Handler {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Handler {
    /// Serves the memory file `memory` to the monitor that connects to `socket`.
    pub fn start(socket: &Path, memory: &Path) -> Self {
        let listener = UnixListener::bind(socket).unwrap();
        let memory = std::fs::read(memory).unwrap();
        listener.set_nonblocking(true).unwrap();
        let shared = Arc::<Shared>::default();
        let ours = shared.clone();
        let thread = thread::spawn(move || {
            let (stream, _) = eventually(|| listener.accept().map_err(|error| error.to_string()));
            let (uffd, regions) = handshake(&stream);
            serve(&uffd, &regions, memory, &ours);
        });
        Self { shared, thread: Some(thread) }
    }

    /// How many pages it has filled.
    pub fn served(&self) -> u64 {
        self.shared.served.load(SeqCst)
    }

    /// Makes faults wait, or lets them go on.
    pub fn stall(&self, stalled: bool) {
        self.shared.stalled.store(stalled, SeqCst);
    }

    /// Whether a fault is waiting because it is stalled.
    pub fn is_blocking(&self) -> bool {
        self.shared.blocking.load(SeqCst)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.shared.dying.store(true, SeqCst);
        assert!(self.thread.take().unwrap().join().is_ok() || thread::panicking());
    }
}

fn handshake(stream: &UnixStream) -> (OwnedFd, Vec<Value>) {
    let mut body = [0; 1024];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut body)];
    let length = recvmsg(stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else {
        panic!("no descriptor came with the mappings");
    };
    let regions: Vec<Value> = serde_json::from_slice(&body[..length]).unwrap();
    assert!(regions.iter().all(|region| region["page_size"] == PAGE), "{regions:?}");
    (descriptors.next().unwrap(), regions)
}

fn serve(uffd: &OwnedFd, regions: &[Value], mut memory: Vec<u8>, shared: &Shared) {
    let offset_of = |address: u64| {
        let within = |region: &Value| {
            let into = address.checked_sub(number(&region["base_host_virt_addr"]))?;
            (into < number(&region["size"])).then(|| (number(&region["offset"]) + into) as usize)
        };
        regions.iter().find_map(within).expect("an address outside every mapping")
    };
    let tick = Timespec::try_from(Duration::from_millis(5)).unwrap();
    let mut waiting = Vec::new();
    while !shared.dying.load(SeqCst) {
        poll(&mut [PollFd::new(uffd, PollFlags::IN)], Some(&tick)).unwrap();
        let mut event = [0; 32];
        while rustix::io::read(uffd, &mut event).is_ok() {
            let word = |at: usize| u64::from_ne_bytes(event[at..at + 8].try_into().unwrap());
            match event[0] {
                EVENT_PAGEFAULT => waiting.push(word(16) & !(PAGE as u64 - 1)),
                EVENT_REMOVE => {
                    let length = (word(16) - word(8)) as usize;
                    memory[offset_of(word(8))..][..length].fill(0);
                }
                other => panic!("the unexpected event {other:#x}"),
            }
        }
        if shared.stalled.load(SeqCst) {
            shared.blocking.store(!waiting.is_empty(), SeqCst);
            continue;
        }
        waiting.retain(|&address| {
            let page = &memory[offset_of(address)..][..PAGE];
            let mut copy = [address, page.as_ptr() as u64, PAGE as u64, 0, 0];
            // SAFETY: `copy` is a `uffdio_copy`. The kernel reads `page`, and writes to `copy` and
            // to the monitor's memory only.
            let filled = unsafe { libc::ioctl(uffd.as_raw_fd(), UFFDIO_COPY, &raw mut copy) } == 0;
            shared.served.fetch_add(filled.into(), SeqCst);
            !filled && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
        });
    }
}
