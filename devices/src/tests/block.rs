use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::*;

use super::driver::{NEXT, WRITE, descriptor, pattern};
use super::machine::*;
use crate::{Bucket, Drive, RateLimit};

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;
const SECTORS: u64 = DISK_SIZE as u64 / 512;

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [kind.into(), sector].map(u64::to_le_bytes).concat()
}

fn range(sector: u64, count: u32, flags: u32) -> Vec<u8> {
    [sector, u64::from(count) | u64::from(flags) << 32].map(u64::to_le_bytes).concat()
}

fn status(machine: &mut Machine, kind: u32, sector: u64, data: &[u8], room: usize) -> u8 {
    machine.call(REQUESTS, &[&header(kind, sector), data], &[room, 1]).1[room]
}

#[test]
fn data_comes_back_however_the_driver_cuts_it_and_its_pages_are_logged() {
    for (indirect, event_idx) in [(false, false), (false, true), (true, true)] {
        let mut machine = Machine::with(drive(), event_idx).boot();
        machine.audit = true;
        machine.rings[REQUESTS].indirect = indirect;
        let data = pattern(300 << 10);
        let request = [header(VIRTIO_BLK_T_OUT, 3), data.clone()].concat();
        let parts = [&request[..5], &request[5..1000], &[], &request[1000..]];
        assert_eq!(machine.call(REQUESTS, &parts, &[1]), (1, vec![OK]));
        assert!(machine.disk().bytes[3 * 512..][..data.len()] == data);

        let read = machine.call(REQUESTS, &[&header(VIRTIO_BLK_T_IN, 3)], &[7, data.len() - 6]);
        assert!(read == (data.len() + 1, [data, vec![OK]].concat()));
    }
}

#[test]
fn only_whole_sectors_within_the_disk_can_be_reached() {
    let machine = &mut Machine::booted();
    assert_eq!(u64::from(machine.read(BLOCK, VIRTIO_MMIO_CONFIG)), SECTORS);
    assert_eq!(status(machine, VIRTIO_BLK_T_IN, SECTORS - 1, &[], 512), OK);
    for (sector, len) in
        [(SECTORS, 512), (SECTORS - 1, 1024), (u64::MAX, 512), (1 << 55, 512), (0, 100)]
    {
        assert_eq!(status(machine, VIRTIO_BLK_T_IN, sector, &[], len), IO_ERROR);
        assert_eq!(status(machine, VIRTIO_BLK_T_OUT, sector, &vec![1; len], 0), IO_ERROR);
    }
    assert_eq!(status(machine, VIRTIO_BLK_T_DISCARD, 0, &range(SECTORS, 1, 0), 0), IO_ERROR);
    machine.disk().bytes.clear();
    assert_eq!(status(machine, VIRTIO_BLK_T_IN, 0, &[], 512), IO_ERROR);
}

#[test]
fn discard_and_write_zeroes_clear_exactly_their_range() {
    for (kind, flags) in [(VIRTIO_BLK_T_DISCARD, 0), (VIRTIO_BLK_T_WRITE_ZEROES, 1)] {
        let machine = &mut Machine::booted();
        machine.disk().bytes.fill(7);
        assert_eq!(status(machine, kind, 0, &range(0, 1, flags + 1), 0), UNSUPPORTED);
        assert_eq!(status(machine, kind, 0, &range(1, 2, flags), 0), OK);
        assert_eq!(machine.disk().bytes[..2048], [[7; 512], [0; 512], [0; 512], [7; 512]].concat());
    }
}

#[test]
fn requests_beyond_the_advertised_limits_are_refused() {
    let machine = &mut Machine::booted();
    machine.disk().bytes = vec![0; 64 << 20];
    let sectors = machine.read(BLOCK, VIRTIO_MMIO_CONFIG + 48);
    for (count, expected) in [(sectors, OK), (sectors + 1, IO_ERROR)] {
        assert_eq!(status(machine, VIRTIO_BLK_T_WRITE_ZEROES, 0, &range(0, count, 0), 0), expected);
    }

    let [size, segments] = [8, 12].map(|field| machine.read(BLOCK, VIRTIO_MMIO_CONFIG + field));
    for (extra, expected) in [(0, OK), (512, IO_ERROR)] {
        let ring = &mut machine.rings[REQUESTS];
        let request = ring.place(&header(VIRTIO_BLK_T_IN, 0));
        let reply = ring.place(&[9, 0]);
        ring.describe(0, descriptor(request, 16, NEXT, 1));
        for index in 1..=8 {
            ring.describe(
                index,
                descriptor(0, size * segments / 8 + extra, WRITE | NEXT, index + 1),
            );
        }
        ring.describe(9, descriptor(reply, 1, WRITE, 0));
        ring.publish(0);
        machine.notify(REQUESTS).unwrap();
        assert_eq!(machine.rings[REQUESTS].load(reply), u16::from(expected));
    }
}

#[test]
fn a_read_only_drive_says_so_and_never_changes() {
    let machine = &mut Machine::with(Drive { read_only: true, ..drive() }, true);
    assert_ne!(machine.read(BLOCK, VIRTIO_MMIO_DEVICE_FEATURES) & 1 << VIRTIO_BLK_F_RO, 0);
    machine.set_up(BLOCK);
    machine.driver_ok(BLOCK).unwrap();
    machine.disk().bytes.fill(7);
    assert_eq!(status(machine, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0), IO_ERROR);
    assert_eq!(status(machine, VIRTIO_BLK_T_DISCARD, 0, &range(0, 1, 0), 0), IO_ERROR);
    assert_eq!(status(machine, VIRTIO_BLK_T_WRITE_ZEROES, 0, &range(0, 1, 0), 0), IO_ERROR);
    assert_eq!(machine.call(REQUESTS, &[&header(VIRTIO_BLK_T_IN, 0)], &[513]).1[..512], [7; 512]);
}

#[test]
fn a_flush_reaches_the_disk_only_if_it_is_offered() {
    for (flush, expected) in [(true, (OK, 1)), (false, (UNSUPPORTED, 0))] {
        let mut machine = Machine::with(Drive { flush, ..drive() }, true);
        let features = machine.read(BLOCK, VIRTIO_MMIO_DEVICE_FEATURES);
        assert_eq!(features & 1 << VIRTIO_BLK_F_FLUSH != 0, flush);
        let machine = &mut machine.boot();
        assert_eq!(
            (status(machine, VIRTIO_BLK_T_FLUSH, 0, &[], 0), machine.disk().flushes),
            expected
        );
    }
}

#[test]
fn a_failing_disk_fails_the_request_and_not_the_device() {
    let machine = &mut Machine::booted();
    for (failing, expected) in [(true, IO_ERROR), (false, OK)] {
        machine.disk().failing = failing;
        assert_eq!(status(machine, VIRTIO_BLK_T_IN, 0, &[], 512), expected);
        assert_eq!(status(machine, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0), expected);
        assert_eq!(status(machine, VIRTIO_BLK_T_DISCARD, 0, &range(0, 1, 0), 0), expected);
        assert_eq!(status(machine, VIRTIO_BLK_T_FLUSH, 0, &[], 0), expected);
    }
    assert_eq!(status(machine, 99, 0, &[], 0), UNSUPPORTED);
}

#[test]
fn the_serial_number_is_the_id_padded_or_cut_to_twenty_bytes() {
    for (id, serial) in
        [("root", "root".to_owned() + &"\0".repeat(16)), (&"x".repeat(30), "x".repeat(20))]
    {
        let mut machine = Machine::with(Drive { id: id.into(), ..drive() }, true).boot();
        let reply = machine.call(REQUESTS, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[20, 1]);
        assert_eq!(reply, (21, [serial.as_bytes(), &[OK]].concat()));
    }
}

#[test]
fn a_write_is_flushed_for_a_driver_that_declines_to_flush() {
    for declines in [false, true] {
        let machine = &mut Machine::with(Drive { flush: true, ..drive() }, false);
        machine.declined = u32::from(declines) << VIRTIO_BLK_F_FLUSH;
        machine.set_up(BLOCK);
        machine.driver_ok(BLOCK).unwrap();
        assert_eq!(status(machine, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0), OK);
        assert_eq!(status(machine, VIRTIO_BLK_T_WRITE_ZEROES, 0, &range(0, 1, 0), 0), OK);
        assert_eq!(machine.disk().flushes, if declines { 2 } else { 0 });
    }
}

#[test]
fn a_failed_read_claims_to_have_written_nothing() {
    let reply = Machine::booted().call(REQUESTS, &[&header(VIRTIO_BLK_T_IN, SECTORS)], &[512, 1]);
    assert_eq!((reply.0, reply.1[512]), (0, IO_ERROR));
}

#[test]
fn zeroes_count_against_the_limit_on_bandwidth_and_discards_do_not() {
    let bandwidth = Some(Bucket { size: 4096, one_time_burst: 0, refill_ms: 1 << 40 });
    let limit = RateLimit { bandwidth, ops: None };
    for (kind, goes_on) in [(VIRTIO_BLK_T_DISCARD, true), (VIRTIO_BLK_T_WRITE_ZEROES, false)] {
        let machine = &mut Machine::with(Drive { limit, ..drive() }, true).boot();
        assert_eq!(status(machine, kind, 0, &range(0, 16, 0), 0), OK);
        machine.rings[REQUESTS].add(&[&header(VIRTIO_BLK_T_IN, 0)], &[513]);
        machine.notify(REQUESTS).unwrap();
        assert_eq!(machine.rings[REQUESTS].reap().is_some(), goes_on);
    }
}
