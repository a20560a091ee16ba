//! Writing pages to a file with holes between them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{Error, Page, PageNumber};

/// Writes ascending pages at their own offsets, neighbours together.
pub(crate) struct Sparse<'a> {
    file: &'a File,
    path: &'a Path,
    offset: u64,
    run: Vec<u8>,
}

impl<'a> Sparse<'a> {
    pub fn new(file: &'a File, path: &'a Path) -> Self {
        Self { file, path, offset: 0, run: Vec::new() }
    }

    pub fn push(&mut self, page: PageNumber, contents: &Page) -> Result<(), Error> {
        if self.run.len() >= 1 << 20 || self.offset + self.run.len() as u64 != page.offset() {
            self.flush()?;
            self.offset = page.offset();
        }
        self.run.extend_from_slice(contents);
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.file.write_all_at(&self.run, self.offset).map_err(Error::file("write", self.path))?;
        self.run.clear();
        Ok(())
    }
}
