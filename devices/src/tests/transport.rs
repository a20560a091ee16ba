use std::sync::{Arc, Mutex};

use virtio_bindings::virtio_blk::VIRTIO_BLK_T_FLUSH;
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;

use super::block::header;
use super::driver::{CID, INDIRECT, NEXT, WRITE, descriptor};
use super::machine::*;
use crate::layout::VIRTIO_FIRST_IRQ;

const RNG_IRQ: u32 = VIRTIO_FIRST_IRQ + RNG as u32;

#[test]
fn devices_appear_in_order_with_nothing_after_them() {
    let mut machine = Machine::new();
    assert_eq!(
        [0, 1, 2, 3].map(|device| machine.read(device, VIRTIO_MMIO_DEVICE_ID)),
        [2, 19, 4, 0]
    );
    assert_eq!(machine.read(BLOCK, VIRTIO_MMIO_MAGIC_VALUE), 0x7472_6976);
    assert_eq!(machine.read(BLOCK, VIRTIO_MMIO_VERSION), 2);
    assert_eq!(machine.read(VSOCK, VIRTIO_MMIO_CONFIG), CID);
    assert_eq!(machine.read(VSOCK, VIRTIO_MMIO_CONFIG + 8), 0);
    for (queue, size) in [(2, 256), (3, 0)] {
        machine.write(VSOCK, VIRTIO_MMIO_QUEUE_SEL, queue);
        assert_eq!(machine.read(VSOCK, VIRTIO_MMIO_QUEUE_NUM_MAX), size);
    }
}

#[test]
fn features_that_were_not_offered_are_not_accepted() {
    let mut machine = Machine::new();
    machine.write(RNG, VIRTIO_MMIO_DRIVER_FEATURES, 1);
    machine.write(RNG, VIRTIO_MMIO_STATUS, 11);
    assert_eq!(machine.read(RNG, VIRTIO_MMIO_STATUS), 3);
    assert!(machine.driver_ok(RNG).unwrap_err().to_string().contains("features"));
}

#[test]
fn a_bad_queue_fails_the_device_as_it_starts() {
    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_NUM, 0),
        (VIRTIO_MMIO_QUEUE_NUM, 3),
        (VIRTIO_MMIO_QUEUE_NUM, 512),
        (VIRTIO_MMIO_QUEUE_NUM, 0x1_0040),
        (VIRTIO_MMIO_QUEUE_READY, 0),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 8),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, u32::MAX),
        (VIRTIO_MMIO_QUEUE_USED_LOW, (4 << 20) - 8),
    ] {
        let mut machine = Machine::new();
        machine.set_up(BLOCK);
        machine.write(BLOCK, register, value);
        let error = machine.driver_ok(BLOCK).unwrap_err().to_string();
        assert!(
            error.starts_with("drive \"root\" failed") && error.contains("virtqueue"),
            "{error}"
        );
        assert_ne!(machine.read(BLOCK, VIRTIO_MMIO_STATUS) & NEEDS_RESET, 0);
    }
}

#[test]
fn a_bad_chain_stops_only_its_device_and_only_until_a_reset() {
    let table = HIGH_RAM + (3 << 20);
    for (first, cause) in [
        (descriptor(0, 8, WRITE | NEXT, 0), "loops"),
        (descriptor(0, 8, WRITE | NEXT, RING_SIZE), "leads nowhere"),
        (descriptor(table, 16, INDIRECT, 0), "leads nowhere"),
        (descriptor(0, 8, WRITE | NEXT, 1), "follows a writable one"),
        (descriptor((1 << 20) - 4, 8, WRITE, 0), "outside guest RAM"),
        (descriptor(u64::MAX, 8, WRITE, 0), "outside guest RAM"),
    ] {
        let mut machine = Machine::booted();
        machine.rings[ENTROPY].describe(0, first);
        machine.rings[ENTROPY].publish(0);
        let error = machine.notify(ENTROPY).unwrap_err().to_string();
        assert!(error.starts_with("rng failed") && error.contains(cause), "{error}");

        machine.restore(&machine.snapshot());
        machine.rings[ENTROPY].describe(0, descriptor(0, 8, WRITE, 0));
        machine.driver_ok(RNG).unwrap();
        machine.write(RNG, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        assert_eq!(machine.rings[ENTROPY].reap(), None);
        assert_eq!(machine.call(REQUESTS, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]).1, [0]);

        machine.set_up(RNG);
        machine.driver_ok(RNG).unwrap();
        assert_eq!(machine.call(ENTROPY, &[], &[8]).0, 8);
    }
}

#[test]
fn a_batch_raises_one_interrupt_and_only_if_the_driver_wants_it() {
    for event_idx in [false, true] {
        let mut machine = Machine::with(drive(), event_idx).boot();
        (0..3).for_each(|_| machine.rings[ENTROPY].add(&[], &[8]));
        machine.notify(ENTROPY).unwrap();
        machine.write(RNG, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        assert_eq!(machine.interrupts(), [RNG_IRQ]);
        assert_eq!(machine.read(RNG, VIRTIO_MMIO_INTERRUPT_STATUS), 1);
        machine.write(RNG, VIRTIO_MMIO_INTERRUPT_ACK, 1);

        let ring = &mut machine.rings[ENTROPY];
        if event_idx {
            ring.interrupt_after(4)
        } else {
            ring.store(ring.available, 1)
        }
        ring.add(&[], &[8]);
        machine.notify(ENTROPY).unwrap();
        assert!(machine.interrupts().is_empty());
        assert_eq!(machine.read(RNG, VIRTIO_MMIO_INTERRUPT_STATUS), 0);
        assert_eq!(std::iter::from_fn(|| machine.rings[ENTROPY].reap()).count(), 4);
    }
}

#[test]
fn notifications_and_interrupts_go_on_as_the_indices_wrap() {
    let mut machine = Machine::booted();
    for _ in 0..70_000 {
        assert_eq!(machine.call(ENTROPY, &[], &[1]).0, 1);
    }
    assert_eq!(machine.interrupts().len(), 70_000);
}

#[test]
fn a_notification_ends_while_another_vcpu_refills_the_ring_and_nothing_is_lost() {
    for event_idx in [false, true] {
        let mut machine = Machine::with(drive(), event_idx).boot();
        let ring = Arc::new(Mutex::new(machine.rings[REQUESTS].clone()));
        let other = ring.clone();
        let refill = move || other.lock().unwrap().add(&[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]);
        refill();
        machine.disk().meanwhile = Some(Box::new(refill));
        for served in 1..=10 {
            assert!(ring.lock().unwrap().needs_notify(event_idx));
            machine.write(BLOCK, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
            assert_eq!(machine.disk().flushes, served);
        }
    }
}

/// G5.
#[test]
fn a_chain_that_is_rewritten_while_it_is_served_keeps_its_first_buffers() {
    let mut machine = Machine::booted();
    let ring = machine.rings[REQUESTS].clone();
    let rewrite = move || ring.describe(1, descriptor(u64::MAX, u32::MAX, WRITE | NEXT, 1));
    machine.disk().meanwhile = Some(Box::new(rewrite));
    assert_eq!(machine.call(REQUESTS, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), (1, vec![0]));
}

#[test]
fn a_request_that_meets_a_pause_or_a_snapshot_is_served_on_resuming() {
    let mut machine = Machine::booted();
    machine.call(ENTROPY, &[], &[8]);
    machine.devices.pause();
    machine.rings[ENTROPY].add(&[], &[16]);
    machine.interrupts();
    machine.written();
    machine.notify(ENTROPY).unwrap();
    assert_eq!((machine.written(), machine.interrupts()), (vec![], vec![]));

    let mut fork = Machine::new();
    fork.restore(&machine.snapshot());
    machine.devices.resume().unwrap();
    for machine in [&mut machine, &mut fork] {
        assert_eq!(machine.rings[ENTROPY].reap().unwrap().0, 16);
        assert_eq!(machine.interrupts(), [RNG_IRQ]);
    }
}

#[test]
fn resuming_idle_devices_dirties_nothing() {
    for event_idx in [false, true] {
        let mut machine = Machine::with(drive(), event_idx).boot();
        machine.call(ENTROPY, &[], &[8]);
        machine.connect(1000, coppice_protocol::PORT);
        machine.restore(&machine.snapshot());
        assert_eq!((machine.written(), machine.interrupts()), (vec![], vec![]));
    }
}

#[test]
fn a_restore_works_before_the_driver_is_ready_and_across_a_reset() {
    let mut machine = Machine::new();
    let untouched = machine.snapshot();
    machine.set_up(RNG);
    let half_way = machine.snapshot();
    machine.driver_ok(RNG).unwrap();
    machine.call(ENTROPY, &[], &[8]);
    let running = machine.snapshot();

    machine.write(RNG, VIRTIO_MMIO_STATUS, 0);
    assert_eq!(machine.devices.save(), untouched.state);
    machine.restore(&running);
    assert_eq!(machine.call(ENTROPY, &[], &[8]).0, 8);

    machine.restore(&half_way);
    machine.rings[ENTROPY].add(&[], &[16]);
    machine.notify(ENTROPY).unwrap();
    assert_eq!(machine.rings[ENTROPY].reap(), None);
    machine.driver_ok(RNG).unwrap();
    assert_eq!(machine.rings[ENTROPY].reap().unwrap().0, 16);
}

#[test]
fn a_queue_that_its_driver_stops_is_served_no_more() {
    let machine = &mut Machine::booted();
    assert!(machine.try_write(BLOCK, VIRTIO_MMIO_QUEUE_READY, 0).is_err());
    assert_eq!(machine.read(BLOCK, VIRTIO_MMIO_QUEUE_READY), 0);
    machine.rings[REQUESTS].add(&[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]);
    machine.write(BLOCK, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    assert_eq!(machine.rings[REQUESTS].reap(), None);
}

#[test]
fn a_change_of_configuration_has_a_new_generation() {
    let machine = &mut Machine::booted();
    let before = machine.read(BLOCK, VIRTIO_MMIO_CONFIG_GENERATION);
    machine.devices.replace_disk("root", drive().disk).unwrap();
    assert_ne!(machine.read(BLOCK, VIRTIO_MMIO_CONFIG_GENERATION), before);
}
