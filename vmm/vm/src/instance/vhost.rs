//! A drive that another process serves, over vhost-user.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use coppice_confine::monitor::Role;
use coppice_devices::{Backend, Ring};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserVirtioFeatures};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::ram::Extent;

/// How long the backend has to answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// A block device's configuration, up to and including the fields of write-zeroes.
const CONFIG_BYTES: usize = 60;
const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

type Job = Box<dyn FnOnce(&mut Peer) + Send>;

/// The library waits on its socket without limit, so a thread of its own does the talking.
struct Session {
    socket: UnixStream,
    jobs: Sender<Job>,
}

struct Peer {
    frontend: Frontend,
    kick: EventFd,
    call: EventFd,
}

pub struct VhostDrive {
    session: Session,
    extents: Vec<Extent>,
    features: u64,
    config: Vec<u8>,
    kick: OwnedFd,
    call: OwnedFd,
}

impl Session {
    /// A backend that is too slow is cut off for good.
    fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Peer) -> vhost::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (answer, answered) = mpsc::channel();
        let _ = self.jobs.send(Box::new(move |peer| drop(answer.send(job(peer)))));
        let Ok(result) = answered.recv_timeout(PATIENCE) else {
            self.socket.shutdown(Shutdown::Both)?;
            return Err(io::Error::other(format!("there was no answer in {PATIENCE:?}")));
        };
        result.map_err(io::Error::other)
    }
}

impl VhostDrive {
    /// Gives the backend at `path` all of the guest's RAM, which is these `extents` of `memory`.
    pub fn connect(path: &Path, memory: File, extents: Vec<Extent>) -> io::Result<Self> {
        // A blocking socket would wait for a backend whose backlog is full.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(false)?;

        let event = || EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK);
        let frontend = Frontend::from_stream(socket.try_clone()?, 1);
        let mut peer = Peer { frontend, kick: event()?, call: event()? };
        let kick = duplicate(&peer.kick)?;
        let call = duplicate(&peer.call)?;
        let (jobs, queue) = mpsc::channel();
        let session = Session { socket, jobs };
        Role::Device
            .spawn("vhost-user", move || queue.into_iter().for_each(|job| job(&mut peer)))?;

        let region = |extent: &Extent| VhostUserMemoryRegionInfo {
            guest_phys_addr: extent.guest_address,
            memory_size: extent.bytes,
            userspace_addr: extent.host_address,
            mmap_offset: extent.offset,
            mmap_handle: memory.as_raw_fd(),
        };
        let regions: Vec<_> = extents.iter().map(region).collect();
        let (features, config) = session.ask(move |Peer { frontend, .. }| {
            let _open = memory;
            frontend.set_owner()?;
            let features = frontend.get_features()?;
            let offered = frontend.get_protocol_features()?;
            frontend.set_protocol_features(offered & VhostUserProtocolFeatures::CONFIG)?;
            frontend.set_mem_table(&regions)?;
            let flags = VhostUserConfigFlags::empty();
            Ok((
                features,
                frontend.get_config(0, CONFIG_BYTES as u32, flags, &[0; CONFIG_BYTES])?.1,
            ))
        })?;
        Ok(Self { session, extents, features, config, kick, call })
    }

    fn host_address(&self, address: u64) -> io::Result<u64> {
        let found = self.extents.iter().find_map(|extent| {
            let offset = address.checked_sub(extent.guest_address)?;
            (offset < extent.bytes).then(|| extent.host_address + offset)
        });
        found.ok_or_else(|| io::Error::other("a virtqueue is outside guest RAM"))
    }
}

impl Backend for VhostDrive {
    fn features(&self) -> u64 {
        self.features
    }

    fn config(&self) -> &[u8] {
        &self.config
    }

    fn start(&mut self, features: u64, ring: Ring) -> io::Result<()> {
        let addresses = VringConfigData {
            queue_max_size: ring.size,
            queue_size: ring.size,
            desc_table_addr: self.host_address(ring.descriptors)?,
            avail_ring_addr: self.host_address(ring.available)?,
            used_ring_addr: self.host_address(ring.used)?,
            ..VringConfigData::default()
        };
        self.session.ask(move |Peer { frontend, kick, call }| {
            frontend.set_features(features | PROTOCOL_FEATURES)?;
            frontend.set_vring_num(0, ring.size)?;
            frontend.set_vring_base(0, 0)?;
            frontend.set_vring_addr(0, &addresses)?;
            frontend.set_vring_call(0, call)?;
            frontend.set_vring_kick(0, kick)?;
            frontend.set_vring_enable(0, true)?;
            // Messages are taken in order, so an answer to this means that the ring is running.
            frontend.get_features().map(drop)
        })
    }

    fn stop(&mut self) {
        // A backend that is lost fails the next start.
        let _ = self.session.ask(|peer| peer.frontend.get_vring_base(0));
    }

    fn notify(&self) {
        let _ = rustix::io::write(&self.kick, &1_u64.to_ne_bytes());
    }

    fn completions(&self) -> BorrowedFd<'_> {
        self.call.as_fd()
    }

    fn connection(&self) -> BorrowedFd<'_> {
        self.session.socket.as_fd()
    }
}

fn duplicate(event: &EventFd) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor stays open while `event` is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }.try_clone_to_owned()
}
