//! A guest's RAM at one moment.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::index::Index;
use crate::mapping::Mapping;
use crate::{Base, Error, PAGE_SIZE, Page, PageNumber, Pool, ZERO_PAGE};

/// The contents of RAM: a base, and the pages that differ from it. Clones are independent, and
/// take constant time.
#[derive(Clone)]
pub struct Memory {
    golden: Arc<Golden>,
    pub(crate) index: Index,
}

struct Golden {
    base: Base,
    mapping: Mapping,
}

impl Memory {
    /// RAM as `base` has it. Changes will be kept in `pool`.
    pub fn new(base: Base, pool: Arc<Pool>) -> Result<Self, Error> {
        if base.bytes() == 0 || !base.bytes().is_multiple_of(PAGE_SIZE as u64) {
            return Err(Error::invalid(base.path(), "its size is not a whole number of pages"));
        }
        let mapping = Mapping::read_only(base.file(), base.pages() as usize)
            .map_err(Error::file("map", base.path()))?;
        let index = Index::new(pool, base.pages());
        Ok(Self { golden: Arc::new(Golden { base, mapping }), index })
    }

    /// The file under it.
    pub fn base(&self) -> &Base {
        &self.golden.base
    }

    /// Whether both lie over the same base, so that they can be compared.
    pub fn shares_base(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.golden, &other.golden)
    }

    /// The contents of a page.
    pub fn page(&self, page: PageNumber) -> &Page {
        // SAFETY: the mapping lives as long as `self`, and a base is never written.
        self.index.get(page).unwrap_or_else(|| unsafe { &*self.golden.mapping.page(page.0) })
    }

    /// Whether the page is the base's own.
    pub fn is_base(&self, page: PageNumber) -> bool {
        self.index.get(page).is_none()
    }

    /// Stores `contents` as the page, unless it is that already. Returns whether it changed.
    pub fn update(&mut self, page: PageNumber, contents: &Page) -> Result<bool, Error> {
        let changed = self.page(page) != contents;
        if changed {
            self.index.set(page, contents)?;
        }
        Ok(changed)
    }

    /// The pages that may differ from `other`, which [shares the base](Self::shares_base),
    /// ascending.
    pub fn diff(&self, other: &Self) -> Vec<PageNumber> {
        self.index.diff(&other.index)
    }

    /// Writes all of it to an empty file, with holes for zeros.
    pub fn write_to(&self, file: &File) -> io::Result<()> {
        file.set_len(self.base().bytes())?;
        self.write_ranges(file, std::slice::from_ref(&(0..self.base().pages())))
    }

    /// Writes these ascending ranges of pages, each at its own offset, leaving out zeros.
    pub(crate) fn write_ranges(&self, file: &File, ranges: &[Range<u32>]) -> io::Result<()> {
        const BATCH: usize = 256 * PAGE_SIZE;
        let extents = self.base().extents();
        let mut extents = extents.iter().peekable();
        let (mut batch, mut offset) = (Vec::with_capacity(BATCH), 0);
        for page in ranges.iter().cloned().flatten().map(PageNumber) {
            while extents.next_if(|extent| extent.end <= page.0).is_some() {}
            let hole = extents.peek().is_none_or(|extent| page.0 < extent.start);
            if (hole && self.is_base(page)) || *self.page(page) == ZERO_PAGE {
                continue;
            }
            if batch.len() == BATCH || offset + batch.len() as u64 != page.offset() {
                file.write_all_at(&batch, offset)?;
                batch.clear();
                offset = page.offset();
            }
            batch.extend_from_slice(self.page(page));
        }
        file.write_all_at(&batch, offset)
    }
}
