//! The host's side of the devices: waiting for their input, and changing them while they run.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;

use super::Devices;
use crate::layout::{VIRTIO_BASE, VIRTIO_SIZE};
use crate::virtio::mmio::Transport;
use crate::virtio::net::TX_QUEUE;
use crate::virtio::uplink::Uplink;
use crate::virtio::{Device, Wake};
use crate::watch::{EDGES, Watch};
use crate::{
    BalloonConfig, BalloonReport, Counters, DeviceId, Dial, Disk, Error, Limited, RateLimit,
};

impl<D: Disk> Devices<D> {
    /// Whether anything but the guest can give the devices work, so that someone must
    /// [`watch`](Self::watch).
    pub fn needs_watching(&mut self) -> bool {
        self.watch.is_some() || self.virtio.iter_mut().any(|virtio| virtio.device.needs_watching())
    }

    /// Call [`serve_host`](Self::serve_host) whenever the returned descriptor is readable.
    pub fn watch(&mut self) -> Result<OwnedFd, Error> {
        let descriptor = self.watched()?.descriptor().map_err(Error::Watch)?;
        (0..self.virtio.len()).try_for_each(|index| self.set_alarm(index)).map(|()| descriptor)
    }

    /// Serves sockets, links and timers without blocking. The descriptor stays readable only if
    /// another call would make progress.
    pub fn serve_host(&mut self) -> Result<(), Error> {
        let input = self.watched()?.poll().map_err(Error::Watch)?;
        let now = Instant::now();
        let served = (0..self.virtio.len()).map(|index| {
            let transport = &mut self.virtio[index];
            if input[index] {
                transport.device.notice_input().map_err(Error::Watch)?;
            }
            if input[index] || transport.deadline.is_some_and(|deadline| deadline <= now) {
                self.serve(index, Wake::Host)
            } else {
                self.set_alarm(index)
            }
        });
        served.fold(Ok(()), Result::and)
    }

    /// Lets users reach the guest through `listener`, and the guest reach them through `dial`.
    pub fn attach_vsock(&mut self, listener: UnixListener, dial: Dial) -> Result<(), Error> {
        let index = self.find(&DeviceId::Vsock)?;
        let vsock = self.virtio[index].vsock_mut().ok_or(Error::Missing(DeviceId::Vsock))?;
        let sockets = vsock.users.attach(listener, dial).map_err(Error::Watch)?;
        // The registration outlives this copy of the descriptor.
        self.watched()?.add(sockets, index, EventFlags::IN).map_err(Error::Watch)
    }

    /// Has whoever [watches](Self::watch) send each link's frames, so that the guest can add more
    /// meanwhile. `connect` must have an eventfd signalled when the guest writes a value to an address.
    pub fn install_doorbells(
        &mut self,
        connect: impl Fn(BorrowedFd<'_>, u64, u32) -> io::Result<()>,
    ) -> Result<(), Error> {
        for index in 0..self.virtio.len() {
            if self.has_link(index) {
                let address =
                    VIRTIO_BASE + index as u64 * VIRTIO_SIZE + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY);
                let bell = self.watched()?.add_bell(index);
                bell.and_then(|bell| connect(bell, address, TX_QUEUE)).map_err(Error::Watch)?;
            }
        }
        Ok(())
    }

    /// Sends the frames that the guest has rung for. Call it before a [`pause`](Self::pause), or
    /// they would be lost with their timeline, or be sent again by every other.
    pub fn answer_doorbells(&mut self) -> Result<(), Error> {
        (0..self.virtio.len()).try_for_each(|index| {
            if self.has_link(index) { self.serve(index, Wake::Notified(TX_QUEUE)) } else { Ok(()) }
        })
    }

    fn has_link(&self, index: usize) -> bool {
        matches!(&self.virtio[index].device, Device::Net(net) if net.link().is_some())
    }

    /// Lets go of the links, so that others can have them.
    pub fn unplug(&mut self) {
        for transport in &mut self.virtio {
            if let Device::Net(net) = &mut transport.device {
                net.unplug();
            }
        }
    }

    /// Says whether the guest may connect anywhere through its uplink, if it has one. If it may,
    /// someone must already [`watch`](Self::watch).
    pub fn set_network(&mut self, has_network: bool) -> Result<(), Error> {
        for index in 0..self.virtio.len() {
            if let Some(uplink) = self.virtio[index].device.uplink() {
                uplink.set_network(has_network);
                self.serve(index, Wake::Host)?;
            }
        }
        Ok(())
    }

    /// Changes a limit. A bucket that stays the same keeps its level.
    pub fn set_limit(&mut self, limited: &Limited, limit: RateLimit) -> Result<(), Error> {
        let (device, nth) = match limited.clone() {
            Limited::Drive(id) => (DeviceId::Drive(id), 0),
            Limited::Receive(id) => (DeviceId::Interface(id), 0),
            Limited::Transmit(id) => (DeviceId::Interface(id), 1),
            Limited::Entropy => (DeviceId::Entropy, 0),
        };
        let index = self.find(&device)?;
        let limiter = self.virtio[index].device.limiters().nth(nth);
        limiter.ok_or(Error::Missing(device))?.set(limit);
        self.serve(index, Wake::Host)
    }

    /// The disk of a drive.
    pub fn disk(&mut self, id: &str) -> Result<&mut D, Error> {
        let drive = DeviceId::Drive(id.into());
        let index = self.find(&drive)?;
        match &mut self.virtio[index].device {
            Device::Block(block) => Ok(block.disk()),
            _ => Err(Error::Missing(drive)),
        }
    }

    /// Puts another disk in a drive, and tells the guest of its size.
    pub fn replace_disk(&mut self, id: &str, disk: D) -> Result<(), Error> {
        *self.disk(id)? = disk;
        self.announce(self.find(&DeviceId::Drive(id.into()))?)
    }

    /// Changes the balloon's target, or the interval of its statistics.
    pub fn set_balloon(&mut self, config: BalloonConfig) -> Result<(), Error> {
        let index = self.find(&DeviceId::Balloon)?;
        if let Device::Balloon(balloon) = &mut self.virtio[index].device {
            balloon.configure(config).map_err(Error::Balloon)?;
        }
        self.announce(index)
    }

    /// What the guest has last told the balloon.
    pub fn balloon_report(&self) -> Result<BalloonReport, Error> {
        let report = self.virtio.iter().find_map(|transport| match &transport.device {
            Device::Balloon(balloon) => Some(balloon.report.clone()),
            _ => None,
        });
        report.ok_or(Error::Missing(DeviceId::Balloon))
    }

    /// What each device has done since the last call.
    pub fn take_counters(&mut self) -> impl Iterator<Item = (DeviceId, Counters)> {
        let take = |virtio: &mut Transport<D>| std::mem::take(&mut virtio.counters);
        self.virtio.iter_mut().map(move |virtio| (virtio.device.name(), take(virtio)))
    }

    /// Lets a device work, unless they are paused, and sees to it that it gets its next turn.
    pub(super) fn serve(&mut self, index: usize, wake: Wake) -> Result<(), Error> {
        if self.paused {
            return Ok(());
        }
        self.virtio[index].serve(wake)?;
        if let Some(watch) = &self.watch
            && let Some((link, events)) =
                self.virtio[index].device.uplink().and_then(Uplink::take_interest)
        {
            watch.set(link, index, events).map_err(Error::Watch)?;
        }
        self.set_alarm(index)
    }

    /// It never makes a watch, which nobody would poll, and which a vCPU's thread may not.
    fn set_alarm(&mut self, index: usize) -> Result<(), Error> {
        match (self.virtio[index].deadline.filter(|_| !self.paused), &mut self.watch) {
            (Some(deadline), Some(watch)) => watch.wake_by(deadline).map_err(Error::Watch),
            _ => Ok(()),
        }
    }

    fn announce(&mut self, index: usize) -> Result<(), Error> {
        self.virtio[index].config_changed();
        self.serve(index, Wake::Host)
    }

    fn find(&self, device: &DeviceId) -> Result<usize, Error> {
        let index = self.virtio.iter().position(|transport| transport.device.name() == *device);
        index.ok_or_else(|| Error::Missing(device.clone()))
    }

    /// Made at first need, since most machines have none.
    fn watched(&mut self) -> Result<&mut Watch, Error> {
        let watch = match self.watch.take() {
            Some(watch) => watch,
            None => self.new_watch().map_err(Error::Watch)?,
        };
        Ok(self.watch.insert(watch))
    }

    fn new_watch(&self) -> io::Result<Watch> {
        let watch = Watch::new()?;
        for (index, transport) in self.virtio.iter().enumerate() {
            transport.device.input().map_or(Ok(()), |input| watch.add(input, index, EDGES))?;
            if let Device::Remote(remote) = &transport.device {
                watch.add(
                    remote.drive.backend.connection(),
                    index,
                    EventFlags::RDHUP | EventFlags::ET,
                )?;
            }
        }
        Ok(watch)
    }
}
