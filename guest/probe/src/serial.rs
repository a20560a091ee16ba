//! The serial port. Every access is an exit, so this relies on two habits of emulated ones and
//! reads no status: they can always send, and they read as 0 when empty.

use core::{fmt, mem};

use crate::buffer::Line;
use crate::cpu;

const DATA: u16 = 0x3f8;
const INTERRUPT_ENABLE: u16 = DATA + 1;
const LINE_STATUS: u16 = DATA + 5;
/// A register that holds whatever was last written to it.
pub const SCRATCH: u16 = DATA + 7;
const IRQ: u32 = 4;

pub struct Serial {
    line: Line,
    may_have_input: bool,
}

impl Serial {
    pub fn new() -> Self {
        cpu::route(IRQ, cpu::SERIAL);
        cpu::port_write(INTERRUPT_ENABLE, 1);
        Self { line: Line::new(), may_have_input: false }
    }

    /// Whether the port has interrupted since it was last found empty.
    pub fn may_have_input(&mut self) -> bool {
        self.may_have_input |= cpu::serial_rang();
        self.may_have_input
    }

    /// The next line, if all of it has come.
    pub fn next_line(&mut self) -> Option<Line> {
        while self.may_have_input() {
            match cpu::port_read(DATA) {
                0 => self.may_have_input = false,
                b'\n' | b'\r' if self.line.is_empty() => {}
                b'\n' | b'\r' => return Some(mem::replace(&mut self.line, Line::new())),
                byte => _ = self.line.push(&[byte]),
            }
        }
        None
    }
}

pub fn has_input() -> bool {
    cpu::port_read(LINE_STATUS) & 1 != 0
}

pub fn write(bytes: &[u8]) {
    bytes.iter().for_each(|&byte| cpu::port_write(DATA, byte));
}

/// The port, for `write!`.
pub struct Writer;

impl fmt::Write for Writer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        write(text.as_bytes());
        Ok(())
    }
}
