//! Where a VM gets a snapshot's pages from.

use std::fs::File;

use coppice_api::Result;
use coppice_snapshot::{Memory, Page, PageNumber};

/// A snapshot's memory, which need not all be in this process.
pub trait Source {
    /// The page, if it can be read in place.
    fn find(&self, page: PageNumber) -> Result<Option<&Page>>;

    /// The file that has such a page too, if that is quicker to read.
    fn quicker_file(&self, page: PageNumber) -> Option<&File>;

    /// Whether the page is known to be the base's own.
    fn is_base(&self, page: PageNumber) -> bool;

    /// Asks for any pages, does something `meanwhile`, and then has `take` take them in batches.
    fn fetch(
        &self,
        pages: &[PageNumber],
        meanwhile: impl FnOnce() -> Result<()>,
        take: impl FnMut(&[Page]),
    ) -> Result<()>;
}

impl Source for Memory {
    fn find(&self, page: PageNumber) -> Result<Option<&Page>> {
        Ok(Some(self.page(page)?))
    }

    fn quicker_file(&self, page: PageNumber) -> Option<&File> {
        self.visit_far(page).then(|| self.base().file())
    }

    fn is_base(&self, page: PageNumber) -> bool {
        Memory::is_base(self, page)
    }

    fn fetch(
        &self,
        pages: &[PageNumber],
        meanwhile: impl FnOnce() -> Result<()>,
        mut take: impl FnMut(&[Page]),
    ) -> Result<()> {
        meanwhile()?;
        for &page in pages {
            take(std::slice::from_ref(self.page(page)?));
        }
        Ok(())
    }
}
