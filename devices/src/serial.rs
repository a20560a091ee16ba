//! The console: a 16550A UART.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, Write};
use std::mem;

use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;
use vm_superio::{SerialState, Trigger};

use crate::layout::SERIAL_IRQ;
use crate::{Fault, Interrupt};

const INTERRUPT_ID: u8 = 2;
const NO_INTERRUPT: u8 = 1;
const INPUT_INTERRUPT: u8 = 1 << 2;
const ENABLE_INPUT_INTERRUPT: u8 = 1;
const MODEM_CONTROL_LOOPBACK: u8 = 1 << 4;

type Output = Box<dyn Write + Send>;

pub(crate) struct Serial(vm_superio::Serial<Line, NoEvents, Output>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    divisor_low: u8,
    divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    #[serde(with = "serde_bytes")]
    input: Vec<u8>,
}

/// The UART's interrupt line. `from_state` repeats pending interrupts, which a restored interrupt
/// controller already has, so a restored UART is built with its line disconnected.
struct Line {
    interrupt: Interrupt,
    connected: Cell<bool>,
}

impl Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        if self.connected.get() {
            (self.interrupt)(SERIAL_IRQ);
        }
        Ok(())
    }
}

impl Serial {
    pub fn new(output: Output, interrupt: Interrupt) -> Self {
        let connected = Cell::new(true);
        Self(vm_superio::Serial::new(Line { interrupt, connected }, output))
    }

    pub fn read(&mut self, register: u8) -> u8 {
        let value = self.0.read(register);
        // The library announces input once, and a real UART for as long as there is any. Linux
        // takes 256 bytes at a time, and would leave the rest waiting.
        if register == INTERRUPT_ID && value & NO_INTERRUPT != 0 && self.has_input_to_announce() {
            return value & !NO_INTERRUPT | INPUT_INTERRUPT;
        }
        value
    }

    fn has_input_to_announce(&self) -> bool {
        let uart = self.0.state();
        !uart.in_buffer.is_empty() && uart.interrupt_enable & ENABLE_INPUT_INTERRUPT != 0
    }

    pub fn write(&mut self, register: u8, value: u8) {
        // Output that the host cannot take is lost, as on a line with nobody at its other end.
        let _ = self.0.write(register, value);
    }

    pub fn input(&mut self, bytes: &[u8]) -> usize {
        self.0.enqueue_raw_bytes(bytes).unwrap_or(0)
    }

    pub fn room(&self) -> usize {
        match self.0.state().modem_control & MODEM_CONTROL_LOOPBACK {
            0 => self.0.fifo_capacity(),
            _ => 0,
        }
    }

    pub fn save(&self) -> State {
        let uart = self.0.state();
        State {
            divisor_low: uart.baud_divisor_low,
            divisor_high: uart.baud_divisor_high,
            interrupt_enable: uart.interrupt_enable,
            interrupt_identification: uart.interrupt_identification,
            line_control: uart.line_control,
            line_status: uart.line_status,
            modem_control: uart.modem_control,
            modem_status: uart.modem_status,
            scratch: uart.scratch,
            input: uart.in_buffer,
        }
    }

    /// Changes nothing if it fails.
    pub fn restore(&mut self, state: &State) -> Result<(), Fault> {
        let state = SerialState {
            baud_divisor_low: state.divisor_low,
            baud_divisor_high: state.divisor_high,
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification,
            line_control: state.line_control,
            line_status: state.line_status,
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
            in_buffer: state.input.clone(),
        };
        let line = Line {
            interrupt: self.0.interrupt_evt().interrupt.clone(),
            connected: Cell::new(false),
        };
        let nowhere: Output = Box::new(io::sink());
        let mut uart = vm_superio::Serial::from_state(&state, line, NoEvents, nowhere)
            .map_err(|_| Fault::Invalid("it has more input than its FIFO holds"))?;
        uart.interrupt_evt().connected.set(true);
        mem::swap(uart.writer_mut(), self.0.writer_mut());
        self.0 = uart;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_is_announced_until_the_last_byte_is_read() {
        let mut serial = Serial::new(Box::new(io::sink()), std::sync::Arc::new(|_| ()));
        serial.write(1, ENABLE_INPUT_INTERRUPT);
        serial.input(b"ab");
        for byte in b"ab" {
            assert_eq!(serial.read(INTERRUPT_ID) & 0xf, INPUT_INTERRUPT);
            assert_eq!(serial.read(0), *byte);
        }
        assert_eq!(serial.read(INTERRUPT_ID) & 0xf, NO_INTERRUPT);
    }
}
