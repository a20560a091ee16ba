//! Whatever the guest or a saved state holds, the devices neither panic nor hang.

use ciborium::Value;
use coppice_protocol::PORT;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_QUEUE_NOTIFY, VIRTIO_MMIO_STATUS};

use super::driver::*;
use super::machine::*;
use crate::{Drive, State};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

#[derive(Clone, Debug)]
enum Step {
    Chain(usize, Vec<[u8; 16]>, u16),
    Index(usize, u16),
    Register(usize, u32, u32),
    Block(u32, u64, Vec<u8>, usize),
    /// A packet, with one byte of its header perhaps overwritten.
    Packet(Packet, usize, u8),
    Send(usize),
    Consume(usize),
}

fn number() -> impl Strategy<Value = u32> {
    prop_oneof![0..8u32, 0..70u32, 0..5000u32, any::<u32>(), Just(u32::MAX)]
}

fn step() -> impl Strategy<Value = Step> {
    let address = prop_oneof![
        4 => (0..4u64, 0..0x5000u64).prop_map(|(ring, at)| HIGH_RAM + ring * RING_SPAN + at),
        1 => any::<u64>(),
    ];
    let descriptor = (address, number(), 0..8u16, 0..4u16)
        .prop_map(|(address, len, flags, next)| descriptor(address, len, flags, next));
    let bytes = || prop::collection::vec(any::<u8>(), 0..20);
    let ports = (1000..1002u32, select(vec![PORT, 80]));
    let packet = (ports, 0..9u16, number(), number(), number(), bytes()).prop_map(
        |((guest, host), op, flags, window, consumed, data)| Packet {
            guest,
            host,
            op,
            flags,
            window,
            consumed,
            data,
        },
    );
    prop_oneof![
        2 => (0..4usize, prop::collection::vec(descriptor, 1..4), select(vec![0, 0, 0, 1, 64]))
            .prop_map(|(ring, chain, head)| Step::Chain(ring, chain, head)),
        1 => (0..4usize, number()).prop_map(|(ring, index)| Step::Index(ring, index as u16)),
        2 => (0..3usize, 0..0x48u32, number())
            .prop_map(|(device, word, value)| Step::Register(device, word * 4, value)),
        3 => (0..15u32, number(), bytes(), select(vec![0, 1, 21, 513]))
            .prop_map(|(kind, sector, data, room)| Step::Block(kind, sector.into(), data, room)),
        8 => (packet, 0..200usize, any::<u8>()).prop_map(|(packet, at, byte)| Step::Packet(packet, at, byte)),
        2 => (0..100_000usize).prop_map(Step::Send),
        1 => (0..50usize).prop_map(Step::Consume),
    ]
}

/// Takes a step, and checks that an error has stopped the device that it is about.
fn take(machine: &mut Machine, step: Step) {
    let notify = |machine: &mut Machine, ring: usize| (QUEUES[ring].0, machine.notify(ring));
    let (device, result) = match step {
        Step::Chain(ring, chain, head) => {
            (0..).zip(chain).for_each(|(index, entry)| machine.rings[ring].describe(index, entry));
            machine.rings[ring].publish(head);
            notify(machine, ring)
        }
        Step::Index(ring, index) => {
            machine.rings[ring].store(machine.rings[ring].available + 2, index);
            let (device, queue) = QUEUES[ring];
            (device, machine.try_write(device, VIRTIO_MMIO_QUEUE_NOTIFY, queue))
        }
        Step::Register(device, register, value) => {
            machine.read(device, register);
            (device, machine.try_write(device, register, value))
        }
        Step::Block(kind, sector, data, room) => {
            machine.rings[REQUESTS].add(&[&super::block::header(kind, sector), &data], &[room]);
            notify(machine, REQUESTS)
        }
        Step::Packet(packet, at, byte) => {
            let mut header = packet.header();
            header.iter_mut().skip(at).take(1).for_each(|old| *old = byte);
            machine.rings[TX].add(&[&header, &packet.data], &[]);
            notify(machine, TX)
        }
        Step::Send(_) if !machine.devices.channel_open() => return,
        Step::Send(len) => (VSOCK, machine.devices.channel_send(&vec![1; len])),
        Step::Consume(len) => (VSOCK, machine.devices.channel_consume(len)),
    };
    if result.is_err() {
        assert_ne!(machine.read(device, VIRTIO_MMIO_STATUS) & NEEDS_RESET, 0);
    }
}

/// A machine with something in every part of its state.
fn busy(event_idx: bool) -> Machine {
    let mut machine = Machine::with(drive(), event_idx).boot();
    let link = machine.connect(1000, PORT);
    machine.send(&link.data(b"half a frame"));
    machine.devices.console_input(b"typed");
    machine
}

/// Calls `each` on every value within `value`, with the name of its field.
fn visit(value: &mut Value, name: &str, each: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, "", each)),
        Value::Map(fields) => {
            for (name, field) in fields {
                visit(field, name.as_text().unwrap(), each);
            }
        }
        _ => {}
    }
    each(name, value);
}

fn edited(state: &State, mut each: impl FnMut(&str, &mut Value)) -> Option<State> {
    let mut value = Value::serialized(state).unwrap();
    visit(&mut value, "", &mut each);
    value.deserialized().ok()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_machine_survives_any_guest_and_can_always_be_saved_and_rolled_back(
        event_idx: bool,
        steps in prop::collection::vec(step(), 1..40),
    ) {
        let mut machine = busy(event_idx);
        let healthy = machine.snapshot();
        steps.into_iter().for_each(|step| take(&mut machine, step));
        machine.load(&machine.snapshot());

        machine.restore(&healthy);
        machine.devices.channel_send(b"ping").unwrap();
        prop_assert_eq!(payload(&machine.receive()), b"ping");
        prop_assert_eq!(machine.call(ENTROPY, &[], &[8]).0, 8);
    }

    #[test]
    fn a_damaged_state_is_refused_whole_or_is_safe_to_run(
        edits in prop::collection::vec((any::<Index>(), number()), 1..4),
        steps in prop::collection::vec(step(), 1..10),
    ) {
        let mut machine = busy(true);
        let before = machine.devices.save();
        let mut count = 0;
        edited(&before, |_, _| count += 1);
        let mut state = before.clone();
        for (target, number) in edits {
            let mut position = 0..;
            let damaged = edited(&state, |_, value| match value {
                _ if position.next() != Some(target.index(count)) => {}
                Value::Integer(integer) => *integer = number.into(),
                Value::Bool(flag) => *flag = !*flag,
                Value::Bytes(bytes) => bytes.resize(number as usize % 400_000, 0),
                Value::Array(items) => items.truncate(number as usize % 3),
                other => *other = Value::Null,
            });
            state = damaged.unwrap_or(state);
        }
        let accepted = machine.devices.restore(&state).is_ok();
        prop_assert_eq!(machine.devices.save(), if accepted { state } else { before });
        let _ = machine.devices.resume();
        steps.into_iter().for_each(|step| take(&mut machine, step));
    }
}

#[test]
fn a_refused_state_names_the_device_and_the_cause_and_changes_nothing() {
    let state = busy(true).devices.save();
    let ports = Value::Map(vec![("host".into(), 1.into()), ("guest".into(), 1.into())]);
    for (field, bad, message) in [
        ("input", Value::Bytes(vec![0; 65]), "the serial port: it has more input"),
        ("virtio", Value::Array(vec![]), "a different number"),
        ("device", "rng".into(), "drive \"root\": the saved machine has another kind"),
        ("queues", Value::Array(vec![]), "the wrong number of virtqueues"),
        ("used", (u64::MAX - 3).into(), "a virtqueue is outside guest RAM"),
        ("size", 0.into(), "bad virtqueue"),
        ("cid", 4.into(), "vsock: the saved guest has a different CID"),
        ("from_guest", Value::Bytes(vec![0; 300_000]), "more than the guest's credit"),
        ("resets", Value::Array(vec![ports; 5000]), "too many connections"),
    ] {
        let damaged = edited(&state, |name, value| {
            if name == field {
                *value = bad.clone();
            }
        });
        let devices = &mut Machine::new().devices;
        let before = devices.save();
        let error = devices.restore(&damaged.unwrap()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert_eq!(devices.save(), before);
    }

    let mut read_only = Machine::with(Drive { read_only: true, ..drive() }, true);
    assert!(read_only.devices.restore(&state).unwrap_err().to_string().contains("features"));
}

/// Stored snapshots have these names. A new field needs a default; none can be renamed.
#[test]
fn the_saved_state_keeps_its_field_names() {
    let mut names = std::collections::BTreeSet::new();
    edited(&busy(true).devices.save(), |name, _| {
        names.insert(name.to_owned());
    });
    let stored = "announced answered asked available channel cid command config_changed config_generation \
        consumed control credit descriptors \
        device device_features_select divisor_high divisor_low driver_features \
        driver_features_select from_guest guest_consumed guest_port guest_window has_processes input \
        interrupt_enable interrupt_identification interrupt_status keyboard line_control line_status link \
        modem_control modem_status next next_host_port output queue_select queues ready registers resets \
        scratch sent serial size status to_guest unannounced used virtio vsock";
    assert_eq!(Vec::from_iter(names).join(" ").trim(), stored);
}
