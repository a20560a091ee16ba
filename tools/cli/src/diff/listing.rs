//! What a guest's init says of its files. `docs/calls.md` has the format.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use coppice_api::{ExecRequest, Outcome, routes};
use coppice_client::{Client, Event};
use coppice_protocol::INIT;

use crate::call;
use crate::output::escape;

/// Enough for fifty million files. It is kept in a temporary file.
const MAX_LISTING_BYTES: u64 = 8 << 30;
const LONGEST_RECORD: u64 = 1 << 20;
const LONGEST_COMPLAINT: usize = 1000;
/// How many bytes of hashes and paths to ask for in one call.
const HASHES_BYTES: usize = 4 << 20;
/// What a record of `files hash` has besides its path.
const HASH_BYTES: usize = 67;

/// What init says of one path.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// Its mode, owner, group and size.
    pub attributes: Vec<u8>,
    /// `h` and a hash if it changed since boot, `t` and its ctime if not, `-` for a directory.
    pub stamp: Vec<u8>,
    pub path: Vec<u8>,
}

impl Entry {
    /// The order of a listing, in which a folder's contents come straight after it.
    pub fn order(&self, other: &Self) -> Ordering {
        let is_slash = |&byte: &u8| byte == b'/';
        self.path.split(is_slash).cmp(other.path.split(is_slash))
    }
}

pub struct Listing<R> {
    records: R,
    next: Option<Entry>,
}

impl Listing<BufReader<File>> {
    pub fn fetch(client: Client, id: &str) -> Result<Self> {
        let mut file = tempfile::tempfile().context("cannot create a temporary file")?;
        let mut request = command("list");
        request.limits.get_or_insert_default().output_bytes = Some(MAX_LISTING_BYTES);
        let mut call = client.open(routes::EXEC.at([id]), &request)?;
        let mut size = 0;
        let mut complaint = Vec::new();
        loop {
            match call.receive()? {
                Event::Stdout(bytes) => {
                    size += bytes.len() as u64;
                    ensure!(size <= MAX_LISTING_BYTES, "the list is over 8 GiB");
                    file.write_all(&bytes).context("cannot write a temporary file")?;
                }
                Event::Stderr(bytes) => {
                    complaint.extend(bytes.iter().take(LONGEST_COMPLAINT - complaint.len()))
                }
                Event::End(reply) => break check(&reply, &complaint)?,
            }
        }
        file.rewind()?;
        Self::new(BufReader::new(file))
    }
}

impl<R: BufRead> Listing<R> {
    pub fn new(records: R) -> Result<Self> {
        let mut listing = Self { records, next: None };
        listing.next = listing.read()?;
        Ok(listing)
    }

    pub fn peek(&self) -> Option<&Entry> {
        self.next.as_ref()
    }

    pub fn take_if(&mut self, wanted: bool) -> Result<Option<Entry>> {
        let Some(entry) = self.next.take_if(|_| wanted) else { return Ok(None) };
        self.next = self.read()?;
        let is_sorted = self.next.as_ref().is_none_or(|next| entry.order(next).is_lt());
        ensure!(is_sorted, "the guest's list of files is out of order");
        Ok(Some(entry))
    }

    fn read(&mut self) -> Result<Option<Entry>> {
        let mut record = Vec::new();
        if self.records.by_ref().take(LONGEST_RECORD).read_until(0, &mut record)? == 0 {
            return Ok(None);
        }
        let [mode, uid, gid, size, stamp, path] = fields(&record)?;
        let attributes = [mode, uid, gid, size].join(&b' ');
        Ok(Some(Entry { attributes, stamp: stamp.into(), path: path.into() }))
    }
}

/// The hash of each of these files.
pub fn hashes(client: &mut Client, id: &str, paths: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
    let mut hashes = Vec::new();
    while hashes.len() < paths.len() {
        let mut input = Vec::new();
        let mut count = 0;
        for path in &paths[hashes.len()..] {
            input.extend(path.iter().chain(b"\0"));
            count += 1;
            if input.len() + count * HASH_BYTES > HASHES_BYTES {
                break;
            }
        }
        let ended = call::call(client, id, command("hash"), Some(&input))?;
        check(&ended.outcome, &ended.stderr)?;
        let mut records = ended.stdout.split_inclusive(|&byte| byte == 0);
        for _ in 0..count {
            let [hash, _] = fields(records.next().unwrap_or_default())?;
            hashes.push(hash.into());
        }
    }
    Ok(hashes)
}

fn command(verb: &str) -> ExecRequest {
    // The image's own user may not see every file, and its folder may be gone.
    ExecRequest {
        argv: Some([INIT, "files", verb].map(String::from).into()),
        user: Some("0".into()),
        cwd: Some("/".into()),
        ..ExecRequest::default()
    }
}

fn check(outcome: &Outcome, stderr: &[u8]) -> Result<()> {
    let status = outcome.exit_code;
    let stderr = escape(stderr[..stderr.len().min(LONGEST_COMPLAINT)].trim_ascii());
    let cause = outcome.guest_failure.as_deref().unwrap_or(&stderr);
    ensure!(status == 0, "init exited with {status}: {cause}");
    ensure!(!outcome.truncated, "some of init's answer was lost");
    Ok(())
}

/// Splits a record, which ends with a NUL, into `N` fields. Only the last may hold spaces.
fn fields<const N: usize>(record: &[u8]) -> Result<[&[u8]; N]> {
    let record = record.strip_suffix(b"\0").context("the guest's list of files is cut short")?;
    let fields: Vec<_> = record.splitn(N, |&byte| byte == b' ').collect();
    fields.try_into().ok().context("the guest's list of files has a malformed record")
}
