//! A persistent radix tree from page number to stored page.
//!
//! A clone shares every node, and a write copies only the path to its page. So a lookup ignores
//! how many snapshots came before, and a difference never enters a subtree that both sides share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::pool::{Entry, Kept, Pool};
use crate::{Error, Page, PageNumber};

/// Scattered writes copy a leaf each, so narrow nodes keep a checkpoint near the cost of its pages.
const BITS: u32 = 5;
const FAN_OUT: usize = 1 << BITS;

type Link = Option<Arc<Node>>;

#[derive(Clone)]
enum Node {
    Branch(Branch),
    Leaf(Leaf),
}

/// What a node takes of the heap, with its reference counts and the allocator's header.
const NODE_BYTES: u64 = size_of::<Node>() as u64 + 32;

/// What the indexes of the smallest pool may take.
const LEAST_ROOM: u64 = 1 << 20;

/// A node's pool, which counts it for as long as this lives.
struct Counted(Arc<Pool>);

#[derive(Clone)]
struct Branch {
    _pool: Counted,
    children: [Link; FAN_OUT],
}

/// Holds each of its entries once.
struct Leaf {
    pool: Counted,
    entries: [Entry; FAN_OUT],
}

impl Counted {
    fn new(pool: &Arc<Pool>) -> Self {
        pool.index_nodes.fetch_add(1, Relaxed);
        Self(pool.clone())
    }
}

impl Clone for Counted {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.index_nodes.fetch_sub(1, Relaxed);
    }
}

impl Clone for Leaf {
    fn clone(&self) -> Self {
        self.pool.0.hold(&self.entries);
        Self { pool: self.pool.clone(), entries: self.entries }
    }
}

impl Drop for Leaf {
    fn drop(&mut self) {
        self.pool.0.release(&self.entries);
    }
}

/// The pages of a memory or disk that are not its base's.
#[derive(Clone)]
pub(crate) struct Index {
    pool: Arc<Pool>,
    root: Link,
    /// The levels of branches above the leaves.
    height: u32,
    len: usize,
}

/// Remembers an index without keeping its pages.
pub(crate) struct WeakIndex {
    root: Weak<Node>,
    len: usize,
}

impl WeakIndex {
    pub(crate) fn exists(&self) -> bool {
        self.root.strong_count() > 0
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.root.ptr_eq(&other.root)
    }
}

fn digit(page: PageNumber, level: u32) -> usize {
    (page.0 >> (level * BITS)) as usize % FAN_OUT
}

impl Index {
    /// An empty index for page numbers below `pages`.
    pub(crate) fn new(pool: Arc<Pool>, pages: u32) -> Self {
        let height = pages.saturating_sub(1).checked_ilog2().unwrap_or(0) / BITS;
        Self { pool, root: None, height, len: 0 }
    }

    pub(crate) fn emptied(&self) -> Self {
        Self { root: None, len: 0, ..self.clone() }
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Fails once the indexes of its pool take more memory than the pages there may. Zeros take no
    /// room in a pool, so nothing else would stop them.
    pub(crate) fn check_room(&self) -> Result<(), Error> {
        let bytes = self.pool.capacity().max(LEAST_ROOM);
        if self.pool.index_nodes.load(Relaxed) * NODE_BYTES > bytes {
            return Err(Error::Full { pool: self.pool.name(), bytes });
        }
        Ok(())
    }

    /// How many pages are not the base's.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The page, unless it is the base's.
    pub(crate) fn get(&self, page: PageNumber) -> Option<&Page> {
        // SAFETY: a leaf of ours holds the entry, and cannot change while `self` is borrowed.
        unsafe { self.pool.page(self.entry(page)) }
    }

    fn entry(&self, page: PageNumber) -> Entry {
        let mut link = &self.root;
        let mut level = self.height;
        loop {
            match link.as_deref() {
                None => return Entry::BASE,
                Some(Node::Leaf(leaf)) => return leaf.entries[digit(page, 0)],
                Some(Node::Branch(branch)) => link = &branch.children[digit(page, level)],
            }
            level -= 1;
        }
    }

    /// Replaces the page with a copy of `contents`.
    pub(crate) fn set(&mut self, page: PageNumber, contents: &Page) -> Result<(), Error> {
        self.set_run(page, std::slice::from_ref(contents))
    }

    /// The same for neighbouring pages, all or none.
    pub(crate) fn set_run(&mut self, first: PageNumber, contents: &[Page]) -> Result<(), Error> {
        let pool = self.pool.clone();
        let kept = pool.keep(&contents.iter().collect::<Vec<_>>())?;
        self.insert((first.0..).map(PageNumber).zip(kept));
        Ok(())
    }

    /// Replaces ascending pages.
    pub(crate) fn insert<'a>(&mut self, pages: impl Iterator<Item = (PageNumber, Kept<'a>)>) {
        let mut pages: Vec<_> =
            pages.map(|(page, kept)| (page, kept.into_entry(&self.pool))).collect();
        assert!(pages.is_sorted_by(|a, b| a.0 < b.0), "a page is listed twice");
        pages.retain(|&(page, entry)| entry != Entry::ZERO || self.entry(page) != Entry::ZERO);
        if !pages.is_empty() {
            self.len += put(&self.pool, &mut self.root, self.height, &pages);
        }
    }

    /// The pages that are not the base's, ascending.
    pub(crate) fn pages(&self) -> Vec<PageNumber> {
        self.diff_root(None)
    }

    /// The pages that are not the same stored page in both, ascending.
    pub(crate) fn diff(&self, other: &Self) -> Vec<PageNumber> {
        self.diff_root(other.root.as_deref())
    }

    /// `other`, an index of the same memory, if anything still keeps that.
    pub(crate) fn upgrade(&self, other: &WeakIndex) -> Option<Self> {
        Some(Self { root: Some(other.root.upgrade()?), len: other.len, ..self.emptied() })
    }

    pub(crate) fn downgrade(&self) -> WeakIndex {
        WeakIndex { root: self.root.as_ref().map_or_else(Weak::new, Arc::downgrade), len: self.len }
    }

    fn diff_root(&self, other: Option<&Node>) -> Vec<PageNumber> {
        let mut pages = Vec::new();
        diff(self.root.as_deref(), other, 0, &mut pages);
        pages
    }
}

/// Copies each shared node on the way once. Returns how many of the pages had been the base's.
fn put(pool: &Arc<Pool>, link: &mut Link, level: u32, pages: &[(PageNumber, Entry)]) -> usize {
    let empty = || match level {
        0 => Node::Leaf(Leaf { pool: Counted::new(pool), entries: [Entry::BASE; FAN_OUT] }),
        _ => Node::Branch(Branch { _pool: Counted::new(pool), children: Default::default() }),
    };
    match Arc::make_mut(link.get_or_insert_with(|| Arc::new(empty()))) {
        Node::Branch(Branch { children, .. }) => pages
            .chunk_by(|a, b| digit(a.0, level) == digit(b.0, level))
            .map(|run| put(pool, &mut children[digit(run[0].0, level)], level - 1, run))
            .sum(),
        Node::Leaf(leaf) => {
            let replaced = &mut [Entry::BASE; FAN_OUT][..pages.len()];
            for (old, &(page, entry)) in replaced.iter_mut().zip(pages) {
                *old = std::mem::replace(&mut leaf.entries[digit(page, 0)], entry);
            }
            pool.release(replaced);
            replaced.iter().filter(|&&old| old == Entry::BASE).count()
        }
    }
}

/// `prefix` is the digits of the path so far.
fn diff(a: Option<&Node>, b: Option<&Node>, prefix: u32, pages: &mut Vec<PageNumber>) {
    fn child(node: Option<&Node>, digit: usize) -> Option<&Node> {
        match node? {
            Node::Branch(branch) => branch.children[digit].as_deref(),
            Node::Leaf(_) => None,
        }
    }
    fn entries(node: Option<&Node>) -> &[Entry; FAN_OUT] {
        match node {
            Some(Node::Leaf(leaf)) => &leaf.entries,
            _ => &[Entry::BASE; FAN_OUT],
        }
    }

    if a.map(std::ptr::from_ref) == b.map(std::ptr::from_ref) {
        return;
    }
    let first = prefix << BITS;
    if let Some(Node::Branch(_)) = a.or(b) {
        return (0..FAN_OUT).for_each(|n| diff(child(a, n), child(b, n), first | n as u32, pages));
    }
    let pairs = entries(a).iter().zip(entries(b)).rev();
    let mut differing = pairs.fold(0_u32, |bits, (a, b)| bits << 1 | u32::from(a != b));
    while differing != 0 {
        pages.push(PageNumber(first | differing.trailing_zeros()));
        differing &= differing - 1;
    }
}
