use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use super::driver::*;
use super::machine::*;
use crate::Devices;

/// A machine whose vsock is attached. Unix sockets act at once, so nothing here waits.
struct Attached {
    machine: Machine,
    events: OwnedFd,
    folder: TempDir,
}

impl Attached {
    fn new() -> Self {
        let mut machine = Machine::booted();
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("v");
        let listener = UnixListener::bind(&path).unwrap();
        let dial = Box::new(move |port| crate::dial_beside(&path, port));
        machine.devices.attach_vsock(listener, dial).unwrap();
        let events = machine.devices.watch().unwrap();
        Self { machine, events, folder }
    }

    /// Does as the monitor's event thread does, and fails if that would spin.
    fn settle(&mut self) {
        for _ in 0..100 {
            let mut events = [PollFd::new(&self.events, PollFlags::IN)];
            if poll(&mut events, Some(&Timespec::default())).unwrap() == 0 {
                return;
            }
            self.machine.host(Devices::serve_host).unwrap();
        }
        panic!("the descriptor stays readable");
    }

    fn receive(&mut self) -> Vec<Packet> {
        self.settle();
        self.machine.receive()
    }

    fn dial(&self, greeting: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(self.folder.path().join("v")).unwrap();
        stream.write_all(greeting).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream
    }

    /// Accepts the one request that the guest has got.
    fn answer(&mut self) -> Packet {
        let packets = self.receive();
        assert_eq!(ops(&packets), [REQUEST]);
        let link = Packet::between(packets[0].guest, packets[0].host);
        self.machine.send(&link.op(RESPONSE));
        link
    }

    fn open(&mut self) -> (UnixStream, Packet) {
        let mut stream = self.dial(b"CONNECT 52\n");
        let link = self.answer();
        assert_eq!(read(&mut stream), (format!("OK {}\n", link.host).into_bytes(), false));
        (stream, link)
    }

    fn listen(&self, port: u32) -> UnixListener {
        UnixListener::bind(self.folder.path().join(format!("v_{port}"))).unwrap()
    }
}

/// What there is to read, and whether the stream has ended.
fn read(stream: &mut UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let open =
        stream.read_to_end(&mut bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    (bytes, !open)
}

#[test]
fn data_sent_with_connect_reaches_the_guest_even_if_the_user_then_leaves() {
    let mut host = Attached::new();
    host.machine.audit = true;
    drop(host.dial(b"CONNECT 52\nhello"));
    assert_eq!(host.answer().guest, 52);
    let packets = host.receive();
    assert_eq!((ops(&packets), payload(&packets)), (vec![DATA, RESET], b"hello".to_vec()));
}

#[test]
fn connect_may_come_a_byte_at_a_time_in_any_case_with_crlf() {
    let mut host = Attached::new();
    let mut stream = host.dial(b"");
    for byte in b"connect 4294967295\r" {
        stream.write_all(&[*byte]).unwrap();
        assert_eq!(host.receive(), []);
    }
    stream.write_all(b"\n").unwrap();
    assert_eq!(host.answer().guest, u32::MAX);
}

#[test]
fn a_bad_greeting_or_a_refusal_just_closes_the_socket() {
    let mut host = Attached::new();
    for greeting in
        [&b"\n"[..], b"CONNECT\n", b"CONNECT 4294967296\n", b"GET 1\n", b"\xff 1\n", &[b'1'; 99]]
    {
        let mut stream = host.dial(greeting);
        assert_eq!((host.receive(), read(&mut stream)), (vec![], (vec![], true)));
    }
    let mut stream = host.dial(b"CONNECT 52\n");
    let request = host.receive().remove(0);
    host.machine.send(&request.op(RESET));
    assert_eq!((host.receive(), read(&mut stream)), (vec![], (vec![], true)));
}

#[test]
fn the_guest_reaches_a_listener_and_is_refused_by_a_missing_or_full_one() {
    let mut host = Attached::new();
    let listener = host.listen(80);
    rustix::net::listen(&listener, 0).unwrap();
    let link = host.machine.connect(1000, 80);
    for port in [80, 81] {
        host.machine.send(&Packet::between(1001, port).op(REQUEST));
        assert_eq!(ops(&host.receive()), [RESET]);
    }
    let mut stream = listener.accept().unwrap().0;
    stream.set_nonblocking(true).unwrap();
    host.machine.send(&link.data(b"question"));
    assert_eq!(read(&mut stream), (b"question".to_vec(), false));
    stream.write_all(b"answer").unwrap();
    assert_eq!(payload(&host.receive()), b"answer");
}

#[test]
fn either_side_can_half_close_and_still_get_its_answer() {
    let mut host = Attached::new();
    let (mut stream, link) = host.open();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(host.receive(), [link.shutdown(2)]);
    host.machine.send(&link.data(b"answer"));
    host.machine.send(&link.shutdown(3));
    assert_eq!(
        (ops(&host.receive()), read(&mut stream)),
        (vec![RESET], (b"answer".to_vec(), true))
    );

    let (mut stream, link) = host.open();
    host.machine.send(&link.shutdown(2));
    assert_eq!((host.receive(), read(&mut stream)), (vec![], (vec![], true)));
    stream.write_all(b"answer").unwrap();
    drop(stream);
    let packets = host.receive();
    assert_eq!((ops(&packets), payload(&packets)), (vec![DATA, RESET], b"answer".to_vec()));
}

#[test]
fn a_user_who_stops_reading_holds_up_nobody_and_loses_nothing() {
    let mut host = Attached::new();
    let (mut slow, link) = host.open();
    let (mut other, other_link) = host.open();
    let data = pattern(16 << 20);
    let mut sent = 0;
    let mut limit = 256 << 10;
    while sent < limit {
        let end = limit.min(sent + 50_000);
        host.machine.send(&link.data(&data[sent..end]));
        sent = end;
        for update in host.receive() {
            limit = (update.consumed + update.window) as usize;
        }
    }
    host.machine.send(&other_link.data(b"still here"));
    assert_eq!(read(&mut other).0, b"still here");

    // As Linux does when its close has waited long enough.
    host.machine.send(&link.op(RESET));
    let mut arrived = Vec::new();
    while let (bytes, ended) = read(&mut slow)
        && (!bytes.is_empty() || !ended)
    {
        assert!(!bytes.is_empty());
        arrived.extend(bytes);
        host.settle();
    }
    assert!(arrived == data[..sent]);
}

#[test]
fn a_guest_that_overruns_a_users_credit_is_reset() {
    let mut host = Attached::new();
    let (_stream, link) = host.open();
    assert!((0..200).any(|_| {
        host.machine.send(&link.data(&[0; 64 << 10]));
        ops(&host.receive()).contains(&RESET)
    }));
}

#[test]
fn a_users_data_waits_quietly_for_a_pause_for_buffers_and_for_credit() {
    let mut host = Attached::new();
    let (mut stream, link) = host.open();
    let link = Packet { window: 80_000, ..link };
    host.machine.send(&link.op(CREDIT_UPDATE));
    let data = pattern(100_000);
    host.machine.devices.pause();
    host.machine.interrupts();
    host.machine.written();
    stream.write_all(&data).unwrap();
    drop(stream);
    host.settle();
    assert_eq!((host.machine.written(), host.machine.interrupts()), (vec![], vec![]));

    host.machine.devices.resume().unwrap();
    assert!(payload(&host.receive()) == data[..80_000]);
    host.settle();
    host.machine.send(&Packet { consumed: 80_000, ..link.op(CREDIT_UPDATE) });
    let rest = host.receive();
    assert!(payload(&rest) == data[80_000..]);
    assert_eq!(rest.last().unwrap().op, RESET);
}

#[test]
fn busy_connections_take_turns() {
    let mut host = Attached::new();
    let mut streams = [host.open().0, host.open().0];
    for stream in &mut streams {
        stream.write_all(&[1; 20 * 4096]).unwrap();
    }
    let packets = host.receive();
    assert_eq!(packets.len(), 40);
    assert!(packets.windows(2).all(|pair| pair[0].host != pair[1].host));
}

#[test]
fn a_burst_of_users_is_served_in_full_though_it_takes_several_calls() {
    let mut host = Attached::new();
    let _streams: Vec<_> = (0..100).map(|_| host.dial(b"CONNECT 52\n")).collect();
    assert_eq!(ops(&host.receive()), [REQUEST; 100]);
}

#[test]
fn connections_are_bounded_and_all_their_hang_ups_arrive() {
    let mut host = Attached::new();
    let listener = host.listen(80);
    // The events of these hang-ups wait until the end, and are more than one call delivers.
    for guest in 0..512 {
        host.machine.connect(guest, 80);
        drop(listener.accept().unwrap());
    }
    host.machine.send(&Packet::between(512, 80).op(REQUEST));
    assert_eq!(ops(&host.machine.receive()), [RESET]);
    host.machine.devices.pause();
    host.settle();
    host.machine.devices.resume().unwrap();
    assert_eq!(ops(&host.receive()), [RESET; 512]);
    host.machine.connect(512, 80);
}

#[test]
fn each_restore_ends_users_connections_and_the_very_next_one_works() {
    let mut host = Attached::new();
    let channel = host.machine.connect(1000, coppice_protocol::PORT);
    let (mut stream, mut link) = host.open();
    for _ in 0..2 {
        let snapshot = host.machine.snapshot();
        let (mut abandoned, _) = host.open();
        host.machine.load(&snapshot);
        assert!(read(&mut stream).1 && read(&mut abandoned).1);
        // Saved again before the guest has heard.
        host.machine.load(&host.machine.snapshot());

        stream = host.dial(b"CONNECT 52\n");
        host.settle();
        host.machine.devices.resume().unwrap();
        let packets = host.receive();
        assert_eq!(ops(&packets), [RESET, REQUEST]);
        assert_eq!((packets[0].guest, packets[0].host), (52, link.host));
        assert_ne!(packets[1].host, link.host);

        // A packet that crossed the reset does not reach the new connection.
        host.machine.send(&link.data(b"stale"));
        link = Packet::between(52, packets[1].host);
        host.machine.send(&link.op(RESPONSE));
        host.machine.send(&link.data(b"fresh"));
        assert_eq!(read(&mut stream), (format!("OK {}\nfresh", link.host).into_bytes(), false));
        assert_eq!(ops(&host.receive()), [RESET]);
    }
    host.machine.send(&channel.data(b"unharmed"));
    assert_eq!(host.machine.devices.channel_received(), b"unharmed");
}
