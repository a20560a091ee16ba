//! As much of an i8042 and its keyboard as it takes for a guest to hear Ctrl-Alt-Del.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

// The controller's commands.
const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const SELF_TEST: u8 = 0xaa;
const READ_OUTPUTS: u8 = 0xd0;
/// These take a byte for the output lines, or for a mouse that is not there.
const WRITE_ELSEWHERE: std::ops::RangeInclusive<u8> = 0xd1..=0xd4;
/// Sends a byte back as if from the mouse. A driver that finds it unmarked knows there is none.
const MOUSE_LOOP: u8 = 0xd3;

// The keyboard's commands.
const IDENTIFY: u8 = 0xf2;
const RESET: u8 = 0xff;
const ACK: u8 = 0xfa;

const CONTROL_INTERRUPT: u8 = 1;
const STATUS_HAS_DATA: u8 = 1;
const STATUS_IDLE: u8 = 1 << 2 | 1 << 4;

/// In scan code set 2: the three keys go down, then up.
const CTRL_ALT_DEL: [u8; 11] = [0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];
const CAPACITY: usize = 64;

/// It is its own saved state, and any value of that is harmless.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keyboard {
    control: u8,
    /// The command that the next data byte belongs to.
    command: Option<u8>,
    output: VecDeque<u8>,
    /// The first byte of the output is new, and the guest has had no interrupt for it.
    unannounced: bool,
}

impl Keyboard {
    pub fn status(&self) -> u8 {
        STATUS_IDLE | if self.output.is_empty() { 0 } else { STATUS_HAS_DATA }
    }

    pub fn read_data(&mut self) -> u8 {
        let byte = self.output.pop_front();
        self.unannounced = !self.output.is_empty();
        byte.unwrap_or(0)
    }

    pub fn write_command(&mut self, command: u8) {
        self.command = None;
        match command {
            READ_CONTROL => self.output = [self.control].into(),
            SELF_TEST => self.output = [0x55].into(),
            READ_OUTPUTS => self.output = [0b11].into(),
            WRITE_CONTROL => self.command = Some(command),
            _ if WRITE_ELSEWHERE.contains(&command) => self.command = Some(command),
            _ => {}
        }
    }

    pub fn write_data(&mut self, byte: u8) {
        match self.command.take() {
            Some(WRITE_CONTROL) => self.control = byte,
            Some(MOUSE_LOOP) => self.output = [byte].into(),
            Some(_) => {}
            None => {
                self.output.clear();
                self.send(match byte {
                    IDENTIFY => &[ACK, 0xab, 0x83],
                    RESET => &[ACK, 0xaa],
                    _ => &[ACK],
                });
            }
        }
    }

    /// Returns whether there was room for the keys.
    pub fn press_ctrl_alt_del(&mut self) -> bool {
        let fits = self.output.len() + CTRL_ALT_DEL.len() <= CAPACITY;
        if fits {
            self.send(&CTRL_ALT_DEL);
        }
        fits
    }

    /// Whether to interrupt the guest now.
    pub fn take_interrupt(&mut self) -> bool {
        self.control & CONTROL_INTERRUPT != 0 && std::mem::take(&mut self.unannounced)
    }

    fn send(&mut self, bytes: &[u8]) {
        self.unannounced |= self.output.is_empty();
        self.output.extend(bytes);
    }
}
