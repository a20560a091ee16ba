//! One vsock stream to the host. Its queues and packet buffers all share a page.

use crate::buffer::Buffer;
use crate::cpu;
use crate::virtio::{DESCRIPTORS, Device, Kind, QUEUE_BYTES, Queue, Shared, WRITE};

/// The credit that the host gets: all that it may send fits in the inbox.
pub const INBOX: usize = 4096;

const HOST_CID: u64 = 2;
const LOCAL_PORT: u32 = 1024;

const TX_BUFFER: u64 = 4 * QUEUE_BYTES;
const RX_BUFFERS: u64 = 2048;
const RX_BYTES: u64 = 256;
const HEADER: u64 = 44;
const MAX_PAYLOAD: usize = (RX_BUFFERS - TX_BUFFER - HEADER) as usize;

// Offsets in a packet's header.
const SOURCE_CID: u64 = 0;
const DESTINATION_CID: u64 = 8;
const SOURCE_PORT: u64 = 16;
const DESTINATION_PORT: u64 = 20;
const LEN: u64 = 24;
const TYPE: u64 = 28;
const OP: u64 = 30;
const BUFFER_SIZE: u64 = 36;
const FORWARDED: u64 = 40;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;

static PAGE: Shared = Shared::new();

#[derive(Clone, Copy, PartialEq)]
enum State {
    Connecting,
    Open,
    Closed,
}

pub struct Stream {
    rx: Queue,
    tx: Queue,
    /// Ours, then the host's.
    ports: (u32, u32),
    state: State,
    sent: u32,
    /// How far `sent` may go.
    send_limit: u32,
    consumed: u32,
    /// `consumed`, as the host last heard it.
    reported: u32,
    inbox: Buffer<INBOX>,
}

impl Stream {
    /// Connects to the host's `port`, if there is a device and the host accepts.
    pub fn connect(port: u32) -> Option<Self> {
        let device = Device::find(Kind::Vsock)?;
        cpu::route(device.irq, cpu::WAKE);
        let [mut rx, tx, _events] = device.start(&PAGE);
        tx.silence();
        for index in 0..DESCRIPTORS {
            let buffer = PAGE.address(rx_buffer(index));
            rx.describe(index, buffer, RX_BYTES as u32, WRITE, 0);
            rx.offer(index);
        }
        rx.notify();
        PAGE.set(TX_BUFFER + SOURCE_CID, u64::from(device.config()));
        PAGE.set(TX_BUFFER + DESTINATION_CID, HOST_CID);
        PAGE.set(TX_BUFFER + TYPE, 1u16);
        PAGE.set(TX_BUFFER + BUFFER_SIZE, INBOX as u32);
        let mut stream = Self {
            rx,
            tx,
            ports: (LOCAL_PORT, port),
            state: State::Connecting,
            sent: 0,
            send_limit: 0,
            consumed: 0,
            reported: 0,
            inbox: Buffer::new(),
        };
        stream.packet(stream.ports, REQUEST, &[]);
        stream.wait_until(|stream| stream.state != State::Connecting);
        (stream.state == State::Open).then_some(stream)
    }

    /// What has been received and not yet consumed.
    pub fn inbox(&self) -> &[u8] {
        &self.inbox
    }

    /// Drops part of the inbox. The host always has credit for half an inbox.
    pub fn consume(&mut self, start: usize, len: usize) {
        self.inbox.remove(start..start + len);
        self.consumed = self.consumed.wrapping_add(len as u32);
        if self.consumed.wrapping_sub(self.reported) as usize >= INBOX / 2 {
            self.packet(self.ports, CREDIT_UPDATE, &[]);
        }
    }

    /// Sends all of `bytes`, waiting for credit, unless the stream closes.
    pub fn send(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            self.wait_until(|stream| stream.credit() > 0 || stream.state == State::Closed);
            if self.state == State::Closed {
                return;
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.credit()).min(MAX_PAYLOAD));
            self.packet(self.ports, DATA, now);
            self.sent = self.sent.wrapping_add(now.len() as u32);
            bytes = later;
        }
    }

    /// Takes in every packet that has arrived, and says whether there was one.
    pub fn receive(&mut self) -> bool {
        let mut count = 0;
        while let Some(index) = self.rx.take() {
            self.accept(rx_buffer(index));
            self.rx.offer(index);
            count += 1;
        }
        // A notification is an exit, and only a device that ran out of buffers needs one.
        if count >= DESCRIPTORS {
            self.rx.notify();
            self.receive();
        }
        count > 0
    }

    fn credit(&self) -> usize {
        usize::try_from(self.send_limit.wrapping_sub(self.sent).cast_signed()).unwrap_or(0)
    }

    fn wait_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            if !self.receive() {
                cpu::halt();
            }
        }
    }

    fn accept(&mut self, packet: u64) {
        let field = |offset| PAGE.get::<u32>(packet + offset);
        let ports = (field(DESTINATION_PORT), field(SOURCE_PORT));
        let op = PAGE.get::<u16>(packet + OP);
        if ports != self.ports {
            if op != RESET {
                self.packet(ports, RESET, &[]);
            }
            return;
        }
        self.send_limit = field(FORWARDED).wrapping_add(field(BUFFER_SIZE));
        match op {
            RESPONSE => self.state = State::Open,
            RESET | SHUTDOWN => self.state = State::Closed,
            CREDIT_REQUEST => self.packet(ports, CREDIT_UPDATE, &[]),
            DATA => {
                for offset in 0..u64::from(field(LEN)) {
                    let byte = [PAGE.get(packet + HEADER + offset)];
                    assert!(self.inbox.push(&byte).is_empty(), "credit overrun");
                }
            }
            _ => {}
        }
    }

    fn packet(&mut self, ports: (u32, u32), op: u16, payload: &[u8]) {
        let len = payload.len() as u32;
        PAGE.set(TX_BUFFER + SOURCE_PORT, ports.0);
        PAGE.set(TX_BUFFER + DESTINATION_PORT, ports.1);
        PAGE.set(TX_BUFFER + LEN, len);
        PAGE.set(TX_BUFFER + OP, op);
        PAGE.set(TX_BUFFER + FORWARDED, self.consumed);
        PAGE.write(TX_BUFFER + HEADER, payload);
        if ports == self.ports {
            self.reported = self.consumed;
        }
        let buffer = PAGE.address(TX_BUFFER);
        self.tx.describe(0, buffer, HEADER as u32 + len, 0, 0);
        self.tx.run();
    }
}

fn rx_buffer(index: u16) -> u64 {
    RX_BUFFERS + u64::from(index) * RX_BYTES
}
