//! A guest's RAM at one moment.

pub(crate) mod lazy;
mod lineage;

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::descriptors::Held;
use crate::format::{Delta, DeltaWriter, WINDOW, Window, Writer, patiently};
use crate::index::Index;
use crate::mapping::{Mapping, prefetch};
use crate::sparse::Sparse;
use crate::{Base, Error, Kept, PAGE_SIZE, Page, PageNumber, Pool, View, ZERO_PAGE, memfd};
use lazy::{External, Lazy, Level, Source, Waiters};
use lineage::Lineage;

/// Memory that would keep more files open to be paged in from is read whole.
const MAX_OPEN_FILES: usize = 64;
/// Changed pages are scattered and cold, so this many wait for memory together.
const BATCH: usize = 16;

/// The contents of RAM: a base, and the pages that differ from it. Clones are independent, and
/// take constant time.
#[derive(Clone)]
pub struct Memory {
    golden: Arc<Golden>,
    pub(crate) index: Index,
    pub(crate) lineage: Lineage,
}

struct Golden {
    base: Arc<Base>,
    view: View,
    lazy: Option<Lazy>,
    _held: Held,
}

impl Golden {
    fn new(base: Base, mapping: Mapping, lazy: Option<Lazy>) -> Self {
        let _held = Held::new(1 + u64::from(lazy.is_some()));
        let view = View::over(mapping, !base.is_in_memory());
        Self { base: Arc::new(base), view, lazy, _held }
    }
}

/// How stored memory is read.
pub enum Load {
    /// All of it, at once.
    Eagerly,
    /// As it is touched, and ahead of that the [working set](Memory::working_set) of earlier runs.
    Lazily(Vec<u32>),
}

impl Memory {
    /// RAM as `base` has it. Changes will be kept in `pool`.
    pub fn new(base: Base, pool: Arc<Pool>) -> Result<Self, Error> {
        if base.bytes() == 0 || !base.bytes().is_multiple_of(PAGE_SIZE as u64) {
            return Err(Error::invalid(base.path(), "its size is not a whole number of pages"));
        }
        let mapping = Mapping::read_only(base.file(), base.pages() as usize)
            .map_err(Error::file("map", base.path()))?;
        Ok(Self::over(Golden::new(base, mapping, None), pool))
    }

    /// `bytes` of RAM, a multiple of 64 KiB, on a base of its own: `delta` over `older` or zeros.
    pub fn load(
        delta: Delta,
        older: Option<&Self>,
        bytes: u64,
        how: Load,
        pool: Arc<Pool>,
    ) -> Result<Self, Error> {
        let mut levels = vec![Level::Stored(Arc::new(delta))];
        match older.map(|older| (older, older.lazy())) {
            None => {}
            Some((older, None)) => {
                levels.push(Level::Memory(older.clone(), older.base().extents().into()))
            }
            // Its source is taken over, so that its base is not filled too.
            Some((older, Some((lazy, _)))) => {
                levels.push(Level::Pages(older.index.clone()));
                levels.extend_from_slice(&lazy.source.0);
            }
        }
        let files = levels.iter().filter(|level| matches!(level, Level::Stored(_))).count();
        let how = if files > MAX_OPEN_FILES { Load::Eagerly } else { how };
        Self::from_source(Source(levels), bytes, how, pool)
    }

    /// `bytes` of RAM, a multiple of 64 KiB, that a handler supplies as it is touched.
    pub fn from_handler(handler: External, bytes: u64, pool: Arc<Pool>) -> Result<Self, Error> {
        let source = Source(vec![Level::External(Arc::new(handler))]);
        Self::from_source(source, bytes, Load::Lazily(Vec::new()), pool)
    }

    fn from_source(source: Source, bytes: u64, how: Load, pool: Arc<Pool>) -> Result<Self, Error> {
        let file = memfd("coppice-loaded", bytes)?;
        let pages = bytes as usize / PAGE_SIZE;
        let Load::Lazily(working_set) = how else {
            let mut buffer = Window::new();
            source.expect(0..pages as u32 / WINDOW);
            for window in (0..pages as u32 / WINDOW).filter(|&window| !source.is_blank(window)) {
                patiently(|| source.read(window, &mut buffer))?;
                if buffer.pages.iter().any(|page| *page != ZERO_PAGE) {
                    let offset = PageNumber(window * WINDOW).offset();
                    file.write_all_at(buffer.pages.as_flattened(), offset)
                        .map_err(Error::Allocate)?;
                }
            }
            return Self::new(Base::seal(file)?, pool);
        };
        let mapping = Mapping::writable(&file, pages).map_err(Error::Allocate)?;
        let lazy = Some(Lazy::new(source, &mapping, working_set)?);
        Ok(Self::over(Golden::new(Base::in_memory(file)?, mapping, lazy), pool))
    }

    fn over(golden: Golden, pool: Arc<Pool>) -> Self {
        pool.account_for(&golden.base);
        let index = Index::new(pool, golden.base.pages());
        Self { golden: Arc::new(golden), index, lineage: Lineage::default() }
    }

    /// The file under it. A mapping of it needs a [`Pager`](crate::Pager).
    pub fn base(&self) -> &Base {
        &self.golden.base
    }

    /// Whether both lie over the same base, so that they can be compared.
    pub fn shares_base(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.golden, &other.golden)
    }

    /// The contents of a page. Only lazy memory can fail to have them.
    pub fn page(&self, page: PageNumber) -> Result<&Page, Error> {
        if let Some(contents) = self.index.get(page) {
            return Ok(contents);
        }
        if let Some((lazy, mapping)) =
            self.lazy().filter(|(lazy, _)| !lazy.is_filled(page.0 / WINDOW))
        {
            if lazy.source.is_blank(page.0 / WINDOW) {
                return Ok(&ZERO_PAGE);
            }
            patiently(|| lazy.fill(mapping, page.0 / WINDOW))?;
        }
        Ok(self.golden.view.page(page))
    }

    /// Notes that the page is wanted, and says whether it is better read from the base's file than
    /// through [`Self::page`].
    pub fn visit_far(&self, page: PageNumber) -> bool {
        !self.is_lazy() && self.is_base(page) && self.golden.view.is_first_visit(page)
    }

    /// Unmaps what has been read of the base, so that it is only page cache again.
    pub(crate) fn release_base(&self) {
        if !self.is_lazy() {
            self.golden.view.release();
        }
    }

    /// Whether its base is filled as it is touched.
    pub fn is_lazy(&self) -> bool {
        self.golden.lazy.is_some()
    }

    /// Tells when guests wait for its pages, if those come from stubs.
    pub fn waiters(&self) -> Option<Waiters> {
        self.golden.lazy.as_ref()?.waiters.clone()
    }

    /// Whether the page is the base's own.
    pub fn is_base(&self, page: PageNumber) -> bool {
        self.index.get(page).is_none()
    }

    /// The pool that its changes are kept in.
    pub fn pool(&self) -> &Pool {
        self.index.pool()
    }

    /// Replaces ascending pages with ones that are in its [pool](Self::pool) already, where several
    /// threads can put pages at once.
    pub fn insert<'a>(&mut self, pages: impl Iterator<Item = (PageNumber, Kept<'a>)>) {
        self.lineage.push(&self.index);
        self.index.insert(pages);
    }

    /// Stores every page of `delta`.
    pub fn apply(&mut self, delta: &Delta) -> Result<(), Error> {
        self.lineage.push(&self.index);
        delta.apply(&mut self.index)
    }

    /// The pages that may differ from `other`, which [shares the base](Self::shares_base),
    /// ascending.
    pub fn diff(&self, other: &Self) -> Vec<PageNumber> {
        self.index.diff(&other.index)
    }

    /// Of lazy memory, the 64 KiB windows that guests have needed, in order.
    pub fn working_set(&self) -> Option<Vec<u32>> {
        self.lazy().map(|(lazy, _)| lazy.working_set())
    }

    /// Says of ascending pages whether each is certainly zeros, without reading it: that would
    /// fill a memfd's hole. For the same reason, no VM has touched such a page of a base in memory.
    pub fn blanks(&self) -> impl FnMut(PageNumber) -> bool {
        let mut extents = self.base().extents().into_iter().peekable();
        move |page| {
            while extents.next_if(|extent| extent.end <= page.0).is_some() {}
            let hole = extents.peek().is_none_or(|extent| page.0 < extent.start);
            hole && self.is_base(page)
                && self.lazy().is_none_or(|(lazy, _)| lazy.source.is_blank(page.0 / WINDOW))
        }
    }

    /// Visits, ascending, the pages that differ from `since`, which shares the base, or from zeros.
    fn for_each_change(&self, since: Option<&Self>, mut visit: impl Visitor) -> Result<(), Error> {
        let Some(since) = since else {
            return self.for_each_in(std::slice::from_ref(&(0..self.base().pages())), visit);
        };
        for batch in self.diff(since).chunks(BATCH) {
            let mut pairs = Vec::with_capacity(BATCH);
            for &page in batch {
                pairs.push((page, self.page(page)?, since.page(page)?));
            }
            for (_, new, old) in &pairs {
                prefetch(new.as_ptr());
                prefetch(old.as_ptr());
            }
            for (page, new, old) in pairs {
                if new != old {
                    visit(page, new)?;
                }
            }
        }
        Ok(())
    }

    /// Visits the pages of these ascending ranges that are not zeros.
    pub(crate) fn for_each_in(
        &self,
        ranges: &[Range<u32>],
        mut visit: impl Visitor,
    ) -> Result<(), Error> {
        let mut is_blank = self.blanks();
        for page in ranges.iter().cloned().flatten().map(PageNumber).filter(|&page| !is_blank(page))
        {
            let contents = self.page(page)?;
            if *contents != ZERO_PAGE {
                visit(page, contents)?;
            }
        }
        Ok(())
    }

    /// Writes delta `number`: what differs from `since`, or from zeros. Returns how many pages.
    pub fn write_delta(
        &self,
        since: Option<&Self>,
        writer: &mut Writer<'_>,
        number: u32,
    ) -> Result<usize, Error> {
        let mut delta = DeltaWriter::new(writer, number);
        self.for_each_change(since, |page, contents: &Page| delta.push(page, contents))?;
        delta.finish()
    }

    /// Writes the same to an empty file, each page at its own offset, with holes for the rest.
    pub(crate) fn write_sparse(
        &self,
        since: Option<&Self>,
        file: &mut Sparse<'_>,
    ) -> Result<(), Error> {
        self.for_each_change(since, |page, contents: &Page| file.push(page, contents))?;
        file.flush()
    }

    /// As [`Self::write_sparse`], for all that these ascending ranges hold.
    pub(crate) fn write_ranges(
        &self,
        ranges: &[Range<u32>],
        file: &mut Sparse<'_>,
    ) -> Result<(), Error> {
        self.for_each_in(ranges, |page, contents: &Page| file.push(page, contents))?;
        file.flush()
    }

    pub(crate) fn lazy(&self) -> Option<(&Lazy, &Mapping)> {
        self.golden.lazy.as_ref().map(|lazy| (lazy, &self.golden.view.mapping))
    }

    /// Its base, with none of its own pages.
    pub fn base_alone(&self) -> Self {
        self.with_index(self.index.emptied())
    }

    pub(crate) fn with_index(&self, index: Index) -> Self {
        Self { golden: self.golden.clone(), index, lineage: Lineage::default() }
    }
}

pub(crate) trait Visitor: FnMut(PageNumber, &Page) -> Result<(), Error> {}
impl<F: FnMut(PageNumber, &Page) -> Result<(), Error>> Visitor for F {}
