//! What a guest's init says of its files, an entry at a time. `docs/calls.md` has the format.

use std::cmp::Ordering;
use std::collections::VecDeque;

use coppice_api::{Error, ErrorKind, Result};

/// Enough for fifty million files.
const MAX_LISTING_BYTES: u64 = 8 << 30;
const LONGEST_RECORD: usize = 1 << 20;

/// What init says of one path.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// Its mode, owner, group and size.
    pub attributes: Vec<u8>,
    /// `h` and a hash if it changed since boot, `t` and its ctime if not, `-` for a folder.
    pub stamp: Vec<u8>,
    pub path: Vec<u8>,
}

impl Entry {
    /// The order of a listing, in which a folder's contents come straight after it.
    pub fn order(&self, other: &Self) -> Ordering {
        let is_slash = |&byte: &u8| byte == b'/';
        self.path.split(is_slash).cmp(other.path.split(is_slash))
    }

    pub fn is_folder(&self) -> bool {
        self.stamp == b"-"
    }
}

pub trait Source {
    /// More of a listing, or `None` once at its end.
    fn read(&mut self) -> Result<Option<Vec<u8>>>;
}

pub struct Listing<S> {
    pub source: S,
    unread: VecDeque<u8>,
    received: u64,
    next: Option<Entry>,
}

impl<S: Source> Listing<S> {
    pub fn new(source: S) -> Result<Self> {
        let mut listing = Self { source, unread: VecDeque::new(), received: 0, next: None };
        listing.next = listing.read()?;
        Ok(listing)
    }

    pub fn peek(&self) -> Option<&Entry> {
        self.next.as_ref()
    }

    pub fn take_if(&mut self, wanted: bool) -> Result<Option<Entry>> {
        let Some(entry) = self.next.take_if(|_| wanted) else { return Ok(None) };
        self.next = self.read()?;
        if self.next.as_ref().is_some_and(|next| entry.order(next).is_ge()) {
            return Err(damaged("is out of order"));
        }
        Ok(Some(entry))
    }

    fn read(&mut self) -> Result<Option<Entry>> {
        let mut searched = 0;
        let len = loop {
            if let Some(len) = self.unread.range(searched..).position(|&byte| byte == 0) {
                break searched + len;
            }
            searched = self.unread.len();
            if searched > LONGEST_RECORD || self.received > MAX_LISTING_BYTES {
                return Err(damaged("is too long"));
            }
            match self.source.read()? {
                Some(bytes) => {
                    self.received += bytes.len() as u64;
                    self.unread.extend(bytes);
                }
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(damaged("is cut short")),
            }
        };
        let record: Vec<_> = self.unread.drain(..=len).take(len).collect();
        let [mode, uid, gid, size, stamp, path] = fields(&record)?;
        let attributes = [mode, uid, gid, size].join(&b' ');
        Ok(Some(Entry { attributes, stamp: stamp.into(), path: path.into() }))
    }
}

/// Splits a record into `N` fields. Only the last may hold spaces.
pub fn fields<const N: usize>(record: &[u8]) -> Result<[&[u8]; N]> {
    let fields: Vec<_> = record.splitn(N, |&byte| byte == b' ').collect();
    fields.try_into().map_err(|_| damaged("has a malformed record"))
}

fn damaged(how: &str) -> Error {
    ErrorKind::GuestFailed.because(format_args!("the guest's list of files {how}"))
}
