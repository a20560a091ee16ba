//! An interface, on a link or on an uplink that is closed.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use coppice_uplink::{Flow, GATEWAY, GUEST};
use smoltcp::wire::TcpPacket;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_net::*;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::driver::{RING_SPAN, Ring, pattern};
use super::machine::MemoryDisk;
use crate::layout::VIRTIO_BASE;
use crate::virtio::uplink::fill_checksum;
use crate::{Config, Devices, Interface, Link, Offloads, Ram, UplinkConfig};

/// Like a TAP, it has one frame for each read or write.
impl Link for UnixDatagram {
    fn set_offloads(&self, _: Offloads) -> io::Result<()> {
        Ok(())
    }
}

struct Card {
    devices: Devices<MemoryDisk>,
    ram: Ram,
    rx: Ring,
    tx: Ring,
}

impl Card {
    fn new(interface: Interface, features: u64) -> Self {
        let ram = Ram::from_ranges(&[(GuestAddress(0), 2 * RING_SPAN as usize)]).unwrap();
        let config = Config { interfaces: vec![interface], ..Config::default() };
        let mut devices = Devices::new(config, ram.clone(), Arc::new(drop)).unwrap();
        devices.resume().unwrap();
        let [rx, tx] = [0, 1].map(|queue| Ring::new(&ram, queue * RING_SPAN, 256));
        let mut card = Self { devices, ram, rx: rx.clone(), tx: tx.clone() };
        for (half, bits) in [(0, features), (1, 1)] {
            card.write(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            card.write(VIRTIO_MMIO_DRIVER_FEATURES, bits);
        }
        for (queue, ring) in [(0, rx), (1, tx)] {
            card.write(VIRTIO_MMIO_QUEUE_SEL, queue);
            card.write(VIRTIO_MMIO_QUEUE_DESC_LOW, ring.descriptors);
            card.write(VIRTIO_MMIO_QUEUE_AVAIL_LOW, ring.available);
            card.write(VIRTIO_MMIO_QUEUE_USED_LOW, ring.used);
            card.write(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        card.write(VIRTIO_MMIO_STATUS, 15);
        card
    }

    fn closed(features: u64) -> Self {
        let open = Box::new(|| Err(io::ErrorKind::NotFound.into()));
        let uplink = Some(UplinkConfig { has_network: false, open, report: Box::new(drop) });
        Self::new(Interface { uplink, ..Interface::default() }, features)
    }

    /// With the other end of its link.
    fn linked() -> (Self, UnixDatagram) {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let interface = Interface { link: Some(Arc::new(ours)), ..Interface::default() };
        (Self::new(interface, 1 << VIRTIO_NET_F_MRG_RXBUF), theirs)
    }

    fn write(&mut self, register: u32, value: u64) {
        let address = VIRTIO_BASE + u64::from(register);
        self.devices.mmio_write(address, &value.to_le_bytes()[..4]).unwrap();
    }

    fn queue_datagram(&mut self) {
        let flow = Flow { from: (GUEST, 9).into(), to: (GATEWAY, 9).into() };
        self.rx.add(&[], &[200]);
        self.tx.add(&[&[&[0; 12 + 14][..], &flow.datagram(&[]).unwrap()].concat()], &[]);
    }

    /// The next frame, without its header.
    fn frame(&mut self) -> Option<Vec<u8>> {
        let mut piece = || self.rx.reap().map(|(len, bytes)| bytes[..len].to_vec());
        let first = piece()?;
        let rest = (1..first[10]).flat_map(|_| piece().unwrap());
        Some(first[12..].iter().copied().chain(rest).collect())
    }

    fn pages_written(&self) -> usize {
        let mut count = 0;
        self.ram.iter().for_each(|region| region.get_mmap().bitmap().drain(|_| count += 1));
        count
    }
}

#[test]
fn a_ring_full_of_refused_packets_is_answered_at_once_with_nobody_watching() {
    let mut card = Card::closed(0);
    (0..256).for_each(|_| card.queue_datagram());
    card.write(VIRTIO_MMIO_QUEUE_NOTIFY, 1);
    assert_eq!(std::iter::from_fn(|| card.rx.reap()).count(), 256);
    assert!(!card.devices.needs_watching());
}

#[test]
fn only_a_driver_that_has_asked_is_told_that_a_checksum_is_valid() {
    for (features, flags) in [(0, 0), (1 << VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_HDR_F_DATA_VALID)] {
        let mut card = Card::closed(features);
        card.queue_datagram();
        card.write(VIRTIO_MMIO_QUEUE_NOTIFY, 1);
        assert_eq!(card.rx.reap().unwrap().1[0], flags as u8);
    }
}

#[test]
fn a_segment_gets_its_checksum_for_any_other_driver() {
    let flow = Flow { from: (GATEWAY, 9).into(), to: (GUEST, 9).into() };
    let mut frame = [&[0; 14][..], &flow.reset(7).unwrap()].concat();
    TcpPacket::new_unchecked(&mut frame[34..]).set_checksum(0);
    fill_checksum(&mut frame);
    assert!(TcpPacket::new_unchecked(&frame[34..]).verify_checksum(&GATEWAY.into(), &GUEST.into()));
}

#[test]
fn a_frame_leaves_whole_however_the_driver_cuts_it() {
    let (mut card, link) = Card::linked();
    let sent = pattern(50_000);
    let mut heard = vec![0; 70_000];
    card.tx.add(&[&sent[..5], &[], &sent[5..9000], &sent[9000..]], &[]);
    card.write(VIRTIO_MMIO_QUEUE_NOTIFY, 1);
    let len = link.recv(&mut heard).unwrap();
    assert!(heard[..len] == sent);
}

#[test]
fn frames_of_any_size_arrive_whole_and_logged_with_many_buffers_or_few() {
    for ahead in [0, 5, 40] {
        let (mut card, link) = Card::linked();
        card.devices.watch().unwrap();
        (0..ahead).for_each(|_| card.rx.add(&[], &[4096]));
        for len in [60_000, 65_000, 4096 * 5, 60, 30_000, 4096, 20_000, 4097] {
            let sent = pattern(len);
            card.pages_written();
            link.send(&sent).unwrap();
            card.devices.serve_host().unwrap();
            assert!(ahead < 40 || card.pages_written() > len.div_ceil(4096));
            (0..len.div_ceil(4096)).for_each(|_| card.rx.add(&[], &[4096]));
            card.write(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
            assert!(card.frame().unwrap() == sent[12..], "{len} bytes, {ahead} buffers");
            assert_eq!(card.frame(), None);
        }
    }
}
