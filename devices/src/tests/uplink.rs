//! An interface whose uplink is closed.

use std::sync::Arc;

use coppice_uplink::{Flow, GATEWAY, GUEST, Policy};
use virtio_bindings::virtio_mmio::*;
use vm_memory::GuestAddress;

use super::driver::{RING_SPAN, Ring};
use super::machine::MemoryDisk;
use crate::layout::VIRTIO_BASE;
use crate::{Config, Devices, Interface, Ram, UplinkConfig};

#[test]
fn a_ring_full_of_refused_packets_is_answered_at_once_with_nobody_watching() {
    let ram = Ram::from_ranges(&[(GuestAddress(0), 2 * RING_SPAN as usize)]).unwrap();
    let open = Box::new(|| Err(std::io::ErrorKind::NotFound.into()));
    let uplink = Some(UplinkConfig { policy: Policy::default(), open, report: Box::new(drop) });
    let interfaces = vec![Interface { uplink, ..Interface::default() }];
    let config = Config::<MemoryDisk> { interfaces, ..Config::default() };
    let mut devices = Devices::new(config, ram.clone(), Arc::new(drop)).unwrap();
    devices.resume().unwrap();
    let mut write = |register: u32, value: u64| {
        devices.mmio_write(VIRTIO_BASE + u64::from(register), &value.to_le_bytes()[..4]).unwrap();
    };
    write(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
    write(VIRTIO_MMIO_DRIVER_FEATURES, 1);
    let [mut rx, mut tx] = [0, 1].map(|queue| {
        let ring = Ring::new(&ram, queue * RING_SPAN, 256);
        write(VIRTIO_MMIO_QUEUE_SEL, queue);
        write(VIRTIO_MMIO_QUEUE_DESC_LOW, ring.descriptors);
        write(VIRTIO_MMIO_QUEUE_AVAIL_LOW, ring.available);
        write(VIRTIO_MMIO_QUEUE_USED_LOW, ring.used);
        write(VIRTIO_MMIO_QUEUE_READY, 1);
        ring
    });
    write(VIRTIO_MMIO_STATUS, 15);

    let packet = Flow { from: (GUEST, 9).into(), to: (GATEWAY, 9).into() }.datagram(&[]).unwrap();
    for _ in 0..256 {
        rx.add(&[], &[200]);
        tx.add(&[&[&[0; 12 + 14][..], &packet].concat()], &[]);
    }
    write(VIRTIO_MMIO_QUEUE_NOTIFY, 1);
    assert_eq!(std::iter::from_fn(|| rx.reap()).count(), 256);
    assert!(!devices.needs_watching());
}
