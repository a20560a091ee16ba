//! A file or FIFO that takes whole lines, and never makes its writer wait.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub struct LineWriter {
    file: File,
    /// The end of a line that did not fit. It goes first, so that no reader sees a torn one.
    unsent: Vec<u8>,
}

impl LineWriter {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: open(path, libc::O_NONBLOCK)?, unsent: Vec::new() })
    }

    /// Returns false if there is no room, and the line is dropped.
    pub fn write_line(&mut self, line: &str) -> bool {
        let accepted = self.drain();
        if accepted {
            self.unsent = [line.as_bytes(), b"\n"].concat();
            self.drain();
        }
        accepted
    }

    fn drain(&mut self) -> bool {
        while !self.unsent.is_empty() {
            let Ok(len @ 1..) = self.file.write(&self.unsent) else { return false };
            self.unsent.drain(..len);
        }
        true
    }
}

/// Opens a file to add to. It is opened for reading too, so that a FIFO needs no reader yet.
pub fn open(path: &Path, flags: i32) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).append(true).create(true).custom_flags(flags | libc::O_NOCTTY).open(path)
}
