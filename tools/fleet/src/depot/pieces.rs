//! The cache of layers' bytes, and the threads that fill it by range requests.
//!
//! What a guest waits for comes first, then what is expected, and last the rest of the layers in use.
//! Nothing here is checked or synced: the monitor has a hash of every chunk.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use coppice_rootfs::Blob;
use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use super::blobs::Shelf;

const PIECE: u64 = 256 << 10;
pub const THREADS: usize = 24;
/// How many of those fetch what nobody has asked for.
const IDLE_THREADS: usize = 2;
/// Those leave a guest's start alone for this long.
const HEAD_START: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_millis(500);
/// A layer is fetched whole only if so many like it fit in the cache.
const WHOLE_LAYERS: u64 = 4;
const LAYERS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 14).unwrap();

#[derive(Clone)]
struct Piece {
    blob: Arc<Blob>,
    index: u64,
}

pub struct Pieces {
    shelf: Arc<Shelf>,
    folder: PathBuf,
    /// In pieces.
    capacity: usize,
    state: Mutex<State>,
    queued: Condvar,
    arrived: Condvar,
}

struct State {
    /// By the name of its file, as are the next two.
    cached: LruCache<String, ()>,
    under_way: HashSet<String>,
    needed_names: HashSet<String>,
    needed: VecDeque<Piece>,
    expected: VecDeque<Piece>,
    /// The next piece of each layer that is being fetched whole, and when that may begin.
    rest: VecDeque<(Instant, Piece)>,
    begun: LruCache<String, ()>,
    is_closed: bool,
}

impl Piece {
    fn name(&self) -> String {
        format!("{}.{}", self.blob.digest.hex(), self.index)
    }

    fn range(&self) -> Range<u64> {
        self.index * PIECE..self.blob.size.min((self.index + 1).saturating_mul(PIECE))
    }

    /// Those that have any of these bytes.
    fn covering(blob: &Arc<Blob>, range: Range<u64>) -> impl Iterator<Item = Self> {
        let end = range.end.min(blob.size);
        let indexes =
            if range.start < end { range.start / PIECE..end.div_ceil(PIECE) } else { 0..0 };
        indexes.map(|index| Self { blob: blob.clone(), index })
    }
}

impl Pieces {
    pub fn start(shelf: Arc<Shelf>, folder: PathBuf, bytes: u64) -> io::Result<Arc<Self>> {
        fs::create_dir_all(&folder)?;
        let capacity = ((bytes / PIECE) as usize).max(2 * THREADS);
        let state = State {
            cached: LruCache::unbounded(),
            under_way: HashSet::new(),
            needed_names: HashSet::new(),
            needed: VecDeque::new(),
            expected: VecDeque::new(),
            rest: VecDeque::new(),
            begun: LruCache::new(LAYERS_REMEMBERED),
            is_closed: false,
        };
        let this = Arc::new(Self {
            shelf,
            folder,
            capacity,
            state: state.into(),
            queued: Condvar::new(),
            arrived: Condvar::new(),
        });
        for file in fs::read_dir(&this.folder)? {
            this.add(&mut this.state.lock(), file?.file_name().to_string_lossy().into());
        }
        for number in 0..THREADS {
            let this = this.clone();
            thread::Builder::new()
                .name("fetch".into())
                .spawn(move || this.work(number < IDLE_THREADS))?;
        }
        Ok(this)
    }

    /// These bytes, unless they have not come within `patience`. With `afresh`, no cached copy will do.
    pub fn read(
        &self,
        blob: Blob,
        range: Range<u64>,
        afresh: bool,
        patience: Duration,
    ) -> Option<Vec<u8>> {
        let deadline = Instant::now() + patience;
        let blob = Arc::new(blob);
        let pieces: Vec<_> = Piece::covering(&blob, range.clone()).collect();
        let mut state = self.state.lock();
        self.begin_whole(&mut state, &blob);
        for piece in &pieces {
            let name = piece.name();
            if afresh {
                self.remove(&mut state, &name);
            }
            if !state.cached.contains(&name) && state.needed_names.insert(name) {
                state.needed.push_back(piece.clone());
                self.queued.notify_one();
            }
        }
        let is_missing =
            |state: &mut State| pieces.iter().any(|it| state.cached.get(&it.name()).is_none());
        if self.arrived.wait_while_until(&mut state, is_missing, deadline).timed_out() {
            return None;
        }
        drop(state);

        let mut bytes = Vec::new();
        for piece in pieces {
            let whole = piece.range();
            let start = whole.start.max(range.start);
            let done = bytes.len();
            bytes.resize(done + (whole.end.min(range.end) - start) as usize, 0);
            let file = File::open(self.folder.join(piece.name()));
            let read =
                file.and_then(|file| file.read_exact_at(&mut bytes[done..], start - whole.start));
            read.inspect_err(|_| self.remove(&mut self.state.lock(), &piece.name())).ok()?;
        }
        Some(bytes)
    }

    /// Fetches these ahead of need, as far as they would not push each other out of the cache.
    pub fn expect(&self, blob: Blob, ranges: impl Iterator<Item = Range<u64>>) {
        let blob = Arc::new(blob);
        let mut state = self.state.lock();
        self.begin_whole(&mut state, &blob);
        let room = (self.capacity / 2).saturating_sub(state.expected.len());
        let mut seen = HashSet::new();
        let pieces = ranges.flat_map(|range| Piece::covering(&blob, range));
        let pieces = pieces
            .filter(|piece| seen.insert(piece.index) && !state.cached.contains(&piece.name()));
        let pieces: Vec<_> = pieces.take(room).collect();
        state.expected.extend(pieces);
        self.queued.notify_all();
    }

    /// Ends the threads.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.queued.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    fn begin_whole(&self, state: &mut State, blob: &Arc<Blob>) {
        let fits = (1..=self.capacity as u64 * PIECE / WHOLE_LAYERS).contains(&blob.size);
        if fits && state.begun.put(blob.digest.hex().into(), ()).is_none() {
            state
                .rest
                .push_back((Instant::now() + HEAD_START, Piece { blob: blob.clone(), index: 0 }));
        }
    }

    fn work(&self, takes_rest: bool) {
        while let Some(piece) = self.next(takes_rest) {
            let name = piece.name();
            let fetched = self.shelf.read_range(&piece.blob, piece.range());
            let kept = fetched.and_then(|bytes| Ok(fs::write(self.folder.join(&name), bytes)?));
            if let Err(error) = &kept {
                tracing::warn!("cannot fetch a piece of {}: {error:#}", piece.blob.digest);
                thread::sleep(AFTER_FAILURE);
            }
            let mut state = self.state.lock();
            state.under_way.remove(&name);
            if kept.is_ok() {
                self.add(&mut state, name);
                self.arrived.notify_all();
            } else {
                // The next guest that needs it begins again.
                let _ = fs::remove_file(self.folder.join(&name));
                state.expected.retain(|other| other.blob != piece.blob);
                state.rest.retain(|(_, other)| other.blob != piece.blob);
                state.begun.pop(piece.blob.digest.hex());
            }
        }
    }

    fn next(&self, takes_rest: bool) -> Option<Piece> {
        let mut state = self.state.lock();
        while !state.is_closed {
            let needed = state.needed.pop_front().inspect(|piece| {
                state.needed_names.remove(&piece.name());
            });
            let asked_for = needed.or_else(|| state.expected.pop_front());
            let Some(piece) = asked_for.or_else(|| takes_rest.then(|| state.next_of_rest())?)
            else {
                if takes_rest {
                    self.queued.wait_for(&mut state, HEAD_START / 2);
                } else {
                    self.queued.wait(&mut state);
                }
                continue;
            };
            if !state.cached.contains(&piece.name()) && state.under_way.insert(piece.name()) {
                return Some(piece);
            }
        }
        None
    }

    fn add(&self, state: &mut State, name: String) {
        state.cached.put(name, ());
        while state.cached.len() > self.capacity
            && let Some((oldest, ())) = state.cached.pop_lru()
        {
            self.remove(state, &oldest);
        }
    }

    fn remove(&self, state: &mut State, name: &str) {
        state.cached.pop(name);
        if !state.under_way.contains(name) {
            // It may never have been there.
            let _ = fs::remove_file(self.folder.join(name));
        }
    }
}

impl State {
    fn next_of_rest(&mut self) -> Option<Piece> {
        let (_, next) = self.rest.front_mut().filter(|(start, _)| *start <= Instant::now())?;
        let piece = next.clone();
        next.index += 1;
        if next.range().is_empty() {
            self.rest.pop_front();
        }
        Some(piece)
    }
}
