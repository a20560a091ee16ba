//! What a worker knows of its guest's memory at the last capture or revert: which pages are the
//! base's, so that it need not ask for those.

use std::cell::RefCell;
use std::fs::File;

use coppice_api::{Result, host};
use coppice_snapshot::{Page, PageNumber, View};

use super::control::Control;
use crate::ram::{Bitmap, Source};
use crate::worker::protocol::Answer;

pub struct Baseline {
    /// A lazy base is not kept: to read a hole of that would put zeros there, for siblings too.
    base: Option<(File, View)>,
    /// Every page that is not the base's, and perhaps more.
    own: Bitmap,
    pages: u32,
}

/// All of that memory.
pub struct Fetcher<'a> {
    pub baseline: &'a Baseline,
    pub control: RefCell<&'a mut Control>,
}

impl Baseline {
    pub fn new(pages: u32) -> Self {
        Self { base: None, own: Bitmap::new(pages), pages }
    }

    pub fn set_base(&mut self, file: File) -> Result<()> {
        let view = View::of(&file, self.pages).map_err(host("map the guest's base"))?;
        self.base = Some((file, view));
        Ok(())
    }

    pub fn forget_base(&mut self) {
        self.base = None;
    }

    pub fn base(&self) -> Option<&File> {
        self.base.as_ref().map(|(file, _)| file)
    }

    pub fn set_own(&mut self, pages: impl IntoIterator<Item = PageNumber>, is_own: bool) {
        for page in pages {
            self.own.set(page, is_own);
        }
    }

    /// Unmaps what has been read of the base.
    pub fn release(&self) {
        self.base.iter().for_each(|(_, view)| view.release());
    }
}

impl Source for Fetcher<'_> {
    fn find(&self, page: PageNumber) -> Result<Option<&Page>> {
        let base = self.baseline.base.as_ref().filter(|_| self.is_base(page));
        Ok(base.map(|(_, view)| view.page(page)))
    }

    fn quicker_file(&self, page: PageNumber) -> Option<&File> {
        let (file, view) = self.baseline.base.as_ref()?;
        view.is_first_visit(page).then_some(file)
    }

    fn is_base(&self, page: PageNumber) -> bool {
        !self.baseline.own.get(page)
    }

    fn fetch(
        &self,
        pages: &[PageNumber],
        meanwhile: impl FnOnce() -> Result<()>,
        take: impl FnMut(&[Page]),
    ) -> Result<()> {
        let mut control = self.control.borrow_mut();
        if !pages.is_empty() {
            let wants = Answer::<()>::Wants(pages.into());
            control.wire.send(&wants, &[]).map_err(host("ask for pages"))?;
        }
        meanwhile()?;
        control.receive_pages(pages.len(), take).map_err(host("receive pages"))
    }
}
