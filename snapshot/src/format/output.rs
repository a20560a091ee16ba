//! Writing a large file so that its sync has little left to do.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, SyncSender};

use coppice_confine::monitor::Role;

/// Pieces of this size, at multiples of it, take the fewest and largest pages of the kernel's cache.
const PIECE: usize = 2 << 20;

/// A new file, written in order.
pub struct Output<'a> {
    file: BufWriter<&'a File>,
    /// Tells a thread to start the disk on what has been written. The thread ends with this.
    writeback: Option<SyncSender<()>>,
}

impl<'a> Output<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file: BufWriter::with_capacity(PIECE, file), writeback: None }
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let room = PIECE - self.file.buffer().len();
        let Some((fitting, rest)) = bytes.split_at_checked(room) else {
            return self.file.write_all(bytes);
        };
        self.file.write_all(fitting)?;
        self.file.flush()?;
        self.start_writeback()?;
        self.file.write_all(rest)
    }

    /// Leaves a hole.
    pub fn skip(&mut self, bytes: u64) -> io::Result<()> {
        self.file.seek(SeekFrom::Current(bytes.cast_signed())).map(drop)
    }

    /// Ends it, and replaces its first bytes.
    pub fn finish(mut self, header: &[u8]) -> io::Result<()> {
        self.file.flush()?;
        self.file.get_ref().write_all_at(header, 0)
    }

    /// On another thread, since even starting it takes about as long as encoding the next piece.
    fn start_writeback(&mut self) -> io::Result<()> {
        if self.writeback.is_none() {
            let file = self.file.get_ref().try_clone()?;
            let (sender, requests) = mpsc::sync_channel(1);
            Role::Control.spawn("writeback", move || {
                for () in requests {
                    // SAFETY: it touches no memory of ours. The disk's errors are left for the sync.
                    unsafe {
                        libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
                    };
                }
            })?;
            self.writeback = Some(sender);
        }
        // A request that is still waiting covers this piece too.
        let _ = self.writeback.as_ref().map(|writeback| writeback.try_send(()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn bytes_are_in_place_however_they_fall_on_the_pieces() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut output = Output::new(file.as_file());
        let mut wanted = Vec::new();
        for (byte, len) in (1..).zip([4, PIECE - 4, 0, PIECE, 7, 2 * PIECE + 1, PIECE - 1, 2]) {
            output.append(&vec![byte; len]).unwrap();
            wanted.extend(vec![byte; len]);
        }
        output.skip(3).unwrap();
        output.append(b"end").unwrap();
        output.finish(b"head").unwrap();
        wanted.extend(b"\0\0\0end");
        wanted[..4].copy_from_slice(b"head");
        assert!(fs::read(file.path()).unwrap() == wanted);
    }
}
