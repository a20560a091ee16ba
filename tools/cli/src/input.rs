//! Our stdin, on its way to a call.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use coppice_client::Input;

use crate::output::notice;

const PIECE: usize = 64 << 10;
/// How much is read while the call does not take it, so that its writer can finish meanwhile.
const READ_AHEAD: usize = 20 << 20;
const HEAD_START: Duration = Duration::from_secs(2);

pub struct Stdin {
    pieces: Receiver<io::Result<Vec<u8>>>,
    /// Hears of each piece that has been passed on, by its size.
    taken: mpsc::Sender<usize>,
    /// Closes when stdin has ended.
    ended: Receiver<()>,
}

impl Stdin {
    pub fn read_ahead() -> io::Result<Self> {
        let (sender, pieces) = mpsc::channel();
        let (taken, sizes) = mpsc::channel::<usize>();
        let (reading, ended) = mpsc::channel::<()>();
        thread::Builder::new().spawn(move || {
            let _reading = reading;
            let mut buffer = vec![0; PIECE];
            let mut waiting = 0;
            loop {
                waiting -= sizes.try_iter().sum::<usize>();
                while waiting >= READ_AHEAD {
                    waiting -= sizes.recv().ok()?;
                }
                match io::stdin().read(&mut buffer) {
                    Ok(0) => return Some(()),
                    Ok(len) => {
                        waiting += len;
                        sender.send(Ok(buffer[..len].to_vec())).ok()?;
                    }
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) => return sender.send(Err(error)).ok(),
                }
            }
        })?;
        Ok(Self { pieces, taken, ended })
    }

    /// Waits a moment for its end.
    pub fn give_head_start(&self) {
        let _ = self.ended.recv_timeout(HEAD_START);
    }

    /// Passes it on in the background, for as long as the call lasts.
    pub fn feed(self, mut input: Input) -> io::Result<()> {
        let feed = move || {
            for piece in self.pieces {
                match piece {
                    Ok(bytes) => {
                        input.write_all(&bytes)?;
                        let _ = self.taken.send(bytes.len());
                    }
                    Err(error) => {
                        notice(format_args!("cannot read stdin: {error}"));
                        return input.abort();
                    }
                }
            }
            input.close()
        };
        thread::Builder::new().spawn(feed).map(drop)
    }
}
