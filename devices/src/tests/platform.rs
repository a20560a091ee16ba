use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::*;
use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestAddress};

use super::machine::*;
use super::malformed::seeded;
use crate::layout::*;
use crate::{Config, Devices, Power, WriteLog};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_write_log_gives_each_written_page_once_and_in_order(
        pages in prop::sample::select(vec![0, 1, 64, 65, 4096, 4097, 300_000usize]),
        writes in prop::collection::vec((0..1100usize, 0..4096usize, 0..20_000usize), 0..20),
    ) {
        let log = WriteLog::new(pages * 4096);
        let mut expected = BTreeSet::new();
        for (permille, within, len) in writes {
            let offset = pages * permille / 1000 * 4096 + within;
            log.mark_dirty(offset, len);
            expected.extend((offset..offset + len).map(|byte| byte / 4096).filter(|&page| page < pages));
            prop_assert_eq!(log.dirty_at(offset), expected.contains(&(offset / 4096)));
        }
        let mut drained = Vec::new();
        log.drain(|page| drained.push(page));
        log.drain(|page| drained.push(page));
        prop_assert_eq!(drained, Vec::from_iter(expected));
    }
}

#[test]
fn the_write_log_loses_no_page_that_is_marked_during_a_drain() {
    const PAGES: usize = 200_000;
    let log = WriteLog::new(PAGES * 4096);
    let mut seen = 0;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| log.mark_dirty(0, PAGES * 4096));
        while !writer.is_finished() {
            log.drain(|_| seen += 1);
        }
    });
    log.drain(|_| seen += 1);
    assert_eq!(seen, PAGES);
}

#[test]
fn only_the_right_values_reset_or_power_off() {
    let devices = &mut Machine::new().devices;
    assert_eq!(devices.port_write(RESET_PORT, &[RESET_VALUE]), Some(Power::Reset));
    assert_eq!(devices.port_write(SLEEP_PORT, &[1 << 5 | SLEEP_TYPE_OFF << 2]), Some(Power::Off));
    assert_eq!(devices.port_write(RESET_PORT, &[0xaa]), None);
    assert_eq!(devices.port_write(SLEEP_PORT, &[SLEEP_TYPE_OFF << 2, 1 << 5 | 3 << 2, 0x80]), None);
    let [i8042, sleep, unclaimed] = [RESET_PORT, SLEEP_PORT, 0x2f8].map(|port| {
        let mut byte = [0x55];
        devices.port_read(port, &mut byte);
        byte[0]
    });
    assert_eq!((i8042 & 2, sleep, unclaimed), (0, 0, 0xff));
}

#[test]
fn the_console_keeps_its_input_and_output_across_a_silent_restore() {
    let mut machine = Machine::new();
    machine.devices.port_write(SERIAL_PORT, b"one ");
    machine.devices.port_write(SERIAL_PORT + 1, &[1]);
    let room = machine.devices.console_room();
    assert_eq!(machine.devices.console_input(&[b'a'; 100]), room);
    assert_eq!((machine.devices.console_input(b"b"), machine.interrupts()), (0, vec![SERIAL_IRQ]));

    machine.load(&machine.snapshot());
    let mut typed = vec![0; room];
    machine.devices.port_read(SERIAL_PORT, &mut typed);
    assert_eq!(typed, vec![b'a'; room]);
    assert_eq!((machine.devices.console_room(), machine.devices.console_input(b"c")), (0, 0));

    machine.devices.resume().unwrap();
    assert_eq!((machine.devices.console_input(b"c"), machine.interrupts()), (1, vec![SERIAL_IRQ]));
    machine.devices.port_write(SERIAL_PORT, b"two");
    assert_eq!(*machine.console.0.lock().unwrap(), b"one two");
}

#[test]
fn a_console_in_loopback_offers_no_room() {
    let devices = &mut Machine::new().devices;
    devices.port_write(SERIAL_PORT + 4, &[1 << 4]);
    assert_eq!((devices.console_room(), devices.console_input(b"a")), (0, 0));
}

#[test]
fn each_generation_is_new_logged_and_announced() {
    let mut machine = Machine::new();
    machine.devices.pause();
    machine.written();
    let [first, second] = [(); 2].map(|()| {
        machine.devices.new_generation().unwrap();
        assert_eq!(machine.written(), [(0, GENERATION_ID_ADDRESS as usize / 4096)]);
        assert_eq!(machine.interrupts(), [GENERATION_ID_IRQ]);
        machine.ram.read_obj::<u128>(GuestAddress(GENERATION_ID_ADDRESS)).unwrap()
    });
    assert_ne!(first, second);
}

#[test]
fn entropy_is_bounded_logged_and_never_replayed() {
    let mut machine = Machine::booted();
    machine.audit = true;
    let snapshot = machine.snapshot();
    let (len, first) = machine.call(ENTROPY, &[], &[32, 100_000]);
    assert_eq!(len, 4096);
    assert!(first[len..].iter().all(|&byte| byte == 0xee));
    machine.restore(&snapshot);
    let (len, second) = machine.call(ENTROPY, &[], &[32]);
    assert_eq!(len, 32);
    assert_ne!(first[..32], second);
}

#[test]
fn an_impossible_configuration_is_refused_with_its_cause() {
    let refusal = |drives, cid| {
        let drives = (0..drives).map(|_| drive()).collect();
        let config = Config {
            drives,
            vsock_cid: Some(cid),
            rng: Some(Default::default()),
            ..Config::default()
        };
        Devices::new(config, Machine::new().ram, Arc::new(|_| ()))
            .err()
            .map(|error| error.to_string())
    };
    assert_eq!(refusal(MAX_VIRTIO - 2, 3), None);
    assert!(refusal(MAX_VIRTIO - 1, 3).unwrap().starts_with("19 virtio devices"));
    assert!(refusal(0, 2).unwrap().contains("CID 2 is reserved"));
}

#[test]
fn ctrl_alt_del_arrives_a_byte_an_interrupt_and_waits_out_a_pause_and_a_restore() {
    let machine = &mut Machine::new();
    machine.devices.port_write(RESET_PORT, &[0x60]);
    machine.devices.port_write(KEYBOARD_PORT, &[1]);
    machine.devices.pause();
    machine.devices.press_ctrl_alt_del().unwrap();
    assert!(machine.interrupts().is_empty());
    let snapshot = machine.snapshot();
    let machine = &mut Machine::new();
    machine.restore(&snapshot);
    let mut keys = Vec::<u8>::new();
    while machine.interrupts() == [KEYBOARD_IRQ] {
        let mut key = [0];
        machine.devices.port_read(KEYBOARD_PORT, &mut key);
        keys.extend(key);
    }
    assert_eq!((&keys[..4], keys.len()), (&[0x14, 0x11, 0xe0, 0x71][..], 11));
    let refusal = (0..10).find_map(|_| machine.devices.press_ctrl_alt_del().err()).unwrap();
    assert!(refusal.to_string().contains("does not read its keyboard"));
}
