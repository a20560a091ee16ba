use coppice_protocol::PORT;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;

use super::driver::*;
use super::machine::*;
use crate::Error;

fn opened() -> (Machine, Packet) {
    let mut machine = Machine::booted();
    let link = machine.connect(1000, PORT);
    (machine, link)
}

#[test]
fn a_round_trip_takes_one_packet_and_one_interrupt_each_way_and_one_notification() {
    for event_idx in [false, true] {
        let mut machine = Machine::with(drive(), event_idx).boot();
        let link = machine.connect(1000, PORT);
        machine.interrupts();
        machine.notifications = 0;
        for _ in 0..100 {
            machine.devices.channel_send(b"ping").unwrap();
            let packets = machine.receive();
            assert_eq!((ops(&packets), payload(&packets)), (vec![DATA], b"ping".to_vec()));
            machine.send(&link.data(b"pong"));
            assert_eq!(machine.devices.channel_received(), b"pong");
            machine.devices.channel_consume(4).unwrap();
        }
        assert_eq!((machine.interrupts().len(), machine.notifications), (200, 100));
    }
}

#[test]
fn a_large_send_follows_the_guests_credit_and_buffers() {
    for event_idx in [false, true] {
        let mut machine = Machine::with(drive(), event_idx).boot();
        let mut link = Packet { window: 100_000, ..Packet::between(1000, PORT) };
        machine.send(&link.op(REQUEST));
        let data = pattern(1_000_000);
        let mut arrived = Vec::new();
        machine.devices.channel_send(&data).unwrap();
        while arrived.len() < data.len() {
            arrived.extend(payload(&machine.receive()));
            assert_eq!(arrived.len() as u32, link.consumed + link.window);
            assert_eq!(machine.devices.channel_backlog(), data.len() - arrived.len());
            link.consumed = arrived.len() as u32;
            machine.send(&link.op(CREDIT_UPDATE));
        }
        assert!(arrived == data);
    }
}

#[test]
fn a_guest_that_keeps_to_its_credit_never_stalls() {
    for window in [4096, 256 << 10] {
        let (mut machine, link) = opened();
        let link = Packet { window, ..link };
        let data = pattern(2 << 20);
        let mut arrived = Vec::<u8>::new();
        let mut sent = 0;
        let mut limit = window as usize;
        while arrived.len() < data.len() {
            let end = limit.min(data.len()).min(sent + 50_000);
            if end > sent {
                machine.send(&link.data(&data[sent..end]));
                sent = end;
            }
            let unread = machine.devices.channel_received();
            let len = unread.len().min(30_000);
            assert_ne!(len, 0);
            arrived.extend(&unread[..len]);
            machine.devices.channel_consume(len).unwrap();
            for update in machine.receive() {
                limit = (update.consumed + update.window.min(window)) as usize;
            }
        }
        assert!(arrived == data);
    }
}

#[test]
fn a_credit_request_is_answered() {
    let (mut machine, link) = opened();
    machine.send(&link.data(b"abc"));
    machine.devices.channel_consume(usize::MAX).unwrap();
    machine.send(&link.op(CREDIT_REQUEST));
    assert_eq!(machine.receive(), [Packet { consumed: 3, ..link.op(CREDIT_UPDATE) }]);
}

#[test]
fn a_guest_that_overruns_its_credit_is_reset() {
    let (mut machine, link) = opened();
    (0..4).for_each(|_| machine.send(&link.data(&[1; 64 << 10])));
    assert!(machine.devices.channel_open());
    machine.send(&link.data(&[1]));
    assert_eq!(ops(&machine.receive()), [RESET]);
    assert_eq!(machine.devices.channel_received().len(), 256 << 10);
    assert!(matches!(machine.devices.channel_send(b"a"), Err(Error::ChannelClosed)));
}

#[test]
fn a_second_channel_is_refused_until_the_first_is_closed() {
    let (mut machine, link) = opened();
    let second = Packet::between(1001, PORT);
    machine.send(&second.op(REQUEST));
    machine.send(&second.data(b"intruder"));
    assert_eq!(machine.receive(), vec![Packet { window: 0, ..second.op(RESET) }; 2]);

    machine.send(&link.data(b"last words"));
    machine.send(&link.shutdown(3));
    assert_eq!((ops(&machine.receive()), machine.devices.channel_open()), (vec![RESET], false));
    assert_eq!(machine.devices.channel_received(), b"last words");

    machine.connect(1001, PORT);
    assert_eq!(machine.devices.channel_received(), b"");
    machine.write(VSOCK, VIRTIO_MMIO_STATUS, 0);
    assert!(!machine.devices.channel_open());
}

#[test]
fn the_channel_survives_a_restore_in_the_middle_of_a_frame_each_way() {
    let (mut machine, link) = opened();
    machine.audit = true;
    let data = pattern(RX_BUFFERS * 4096 + 5000);
    machine.host(|devices| devices.channel_send(&data)).unwrap();
    machine.send(&link.data(b"first half, "));
    assert_eq!(machine.devices.channel_backlog(), 5000);
    let snapshot = machine.snapshot();
    machine.send(&link.data(b"abandoned"));
    machine.send(&link.op(RESET));

    for mut machine in [machine, Machine::new()] {
        machine.restore(&snapshot);
        assert!(payload(&machine.receive()) == data);
        machine.send(&link.data(b"second half"));
        assert_eq!(machine.devices.channel_received(), b"first half, second half");
    }
}

#[test]
fn what_is_sent_during_a_pause_waits_for_its_end() {
    let (mut machine, _) = opened();
    machine.load(&machine.snapshot());
    machine.devices.channel_send(b"begin").unwrap();
    assert_eq!((machine.written(), machine.interrupts()), (vec![], vec![]));
    machine.devices.resume().unwrap();
    assert_eq!(payload(&machine.receive()), b"begin");
}

#[test]
fn sending_never_swallows_the_guests_notification() {
    let (mut machine, link) = opened();
    let reply = link.data(b"reply");
    machine.rings[TX].add(&[&[reply.header(), reply.data].concat()], &[]);
    machine.devices.channel_send(b"request").unwrap();
    assert_eq!(machine.devices.channel_received(), b"");
    machine.notify(TX).unwrap();
    assert_eq!(machine.devices.channel_received(), b"reply");
}

#[test]
fn a_guest_that_takes_no_replies_is_held_back_and_loses_none() {
    let mut machine = Machine::booted();
    let stalled = (0..10_000).find(|&port| {
        machine.rings[TX].add(&[&Packet::between(port, 80).op(REQUEST).header()], &[]);
        machine.notify(TX).unwrap();
        machine.rings[TX].reap().is_none()
    });
    machine.restore(&machine.snapshot());
    let refused = machine.receive().into_iter().map(|packet| (packet.op, packet.guest));
    assert!(refused.eq((0..=stalled.unwrap()).map(|port| (RESET, port))));
}

#[test]
fn a_tiny_receive_buffer_fails_the_device() {
    let (mut machine, _) = opened();
    machine.devices.channel_send(&pattern(RX_BUFFERS * 4096 + 1000)).unwrap();
    while machine.rings[RX].reap().is_some() {}
    machine.rings[RX].add(&[], &[44 + 63]);
    let error = machine.notify(RX).unwrap_err().to_string();
    assert!(error.contains("no room for 64 bytes"), "{error}");
}
