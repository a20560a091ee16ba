//! The serial port's output, on its way to the owner.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::owner::{Notice, Owner};

const PANIC: &str = "Kernel panic - not syncing: ";
/// No line is looked at beyond this many bytes.
const LONGEST_LINE: usize = 1024;
const LONGEST_MESSAGE: usize = 200;

/// Clones are the same console.
#[derive(Clone)]
pub struct Console {
    owner: Arc<dyn Owner>,
    timeline: Arc<Mutex<Timeline>>,
}

#[derive(Default)]
struct Timeline {
    line: Vec<u8>,
    panic_message: Option<String>,
}

impl Console {
    pub fn new(owner: Arc<dyn Owner>) -> Self {
        Self { owner, timeline: Arc::default() }
    }

    pub fn begin_timeline(&self) {
        *self.timeline.lock() = Timeline::default();
    }

    /// What Linux said when it panicked, if it did in this timeline.
    pub fn panic_message(&self) -> Option<String> {
        let mut timeline = self.timeline.lock();
        timeline.end_line();
        timeline.panic_message.clone()
    }
}

impl Timeline {
    fn end_line(&mut self) {
        if let Some((_, message)) = String::from_utf8_lossy(&self.line).split_once(PANIC) {
            let printable = message.chars().filter(|c| !c.is_control());
            self.panic_message.get_or_insert(printable.take(LONGEST_MESSAGE).collect());
        }
        self.line.clear();
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut timeline = self.timeline.lock();
        for &byte in bytes {
            match byte {
                b'\n' => timeline.end_line(),
                _ if timeline.line.len() < LONGEST_LINE => timeline.line.push(byte),
                _ => {}
            }
        }
        drop(timeline);
        self.owner.notify(Notice::Console(bytes.into()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
