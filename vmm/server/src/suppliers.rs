//! The connections on which a fleet's node offers to fetch the pages of stubs.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::Want;
use coppice_api::frames::{HEAD, Kind, decode_head};
use coppice_vmm::Supplier;
use parking_lot::{Condvar, Mutex};

/// How long to wait for a connection that is free.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_KEPT: usize = 64;
const RANGES_PER_FRAME: usize = 16 << 10;

#[derive(Debug, Default)]
pub struct Suppliers {
    /// The latest is used first, so those of a node that has gone are not tried while others do.
    idle: Mutex<Vec<Arc<UnixStream>>>,
    added: Condvar,
}

impl Suppliers {
    pub fn add(&self, stream: Arc<UnixStream>) {
        let mut idle = self.idle.lock();
        if idle.len() == MOST_KEPT {
            idle.remove(0);
        }
        idle.push(stream);
        self.added.notify_one();
    }

    /// Sends `want`, and reads the answer with `answer`. A connection that fails is dropped.
    fn ask<T>(&self, want: &Want, answer: impl FnOnce(&UnixStream) -> io::Result<T>) -> Option<T> {
        let mut idle = self.idle.lock();
        self.added.wait_while_for(&mut idle, |idle| idle.is_empty(), PATIENCE);
        let stream = idle.pop()?;
        drop(idle);
        (&*stream).write_all(&Kind::Stdout.frame(&serde_json::to_vec(want).ok()?)).ok()?;
        let answer = answer(&stream).ok()?;
        self.add(stream);
        Some(answer)
    }
}

impl Supplier for Suppliers {
    fn read(&self, origin: &str, range: Range<u64>, afresh: bool) -> Option<Vec<u8>> {
        let want = Want::Read { origin: origin.into(), range: [range.start, range.end], afresh };
        let bytes = self.ask(&want, |mut stream| {
            let mut head = [0; HEAD];
            stream.read_exact(&mut head)?;
            match decode_head(head) {
                (Some(Kind::Stdin), len) if len as u64 <= range.end - range.start => {
                    let mut bytes = vec![0; len];
                    stream.read_exact(&mut bytes).map(|()| bytes)
                }
                _ => Err(io::ErrorKind::InvalidData.into()),
            }
        });
        bytes.filter(|bytes| !bytes.is_empty())
    }

    fn expect(&self, origin: &str, ranges: Vec<Range<u64>>) {
        for ranges in ranges.chunks(RANGES_PER_FRAME) {
            let ranges = ranges.iter().map(|range| [range.start, range.end]).collect();
            self.ask(&Want::Soon { origin: origin.into(), ranges }, |_| Ok(()));
        }
    }
}
