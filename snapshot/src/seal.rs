//! Telling a state file's own memory file from any other, without reading it all.
//!
//! The memory file gets a mark, in 16 bytes of RAM that every restore overwrites. It follows from
//! what has changed, so two saves of one paused guest agree, and the last of some merged diffs
//! brings it along. The checksums of a few pages catch a diff that was left out, or never merged.

use serde::{Deserialize, Serialize};

use crate::{Error, Memory, PAGE_SIZE, PageNumber};

const MARK_BYTES: usize = 16;
/// How many pages are sampled of those that changed, and again of all that are not holes.
const SAMPLES: usize = 12;

/// What a state file knows of its memory file.
#[derive(Serialize, Deserialize)]
pub struct Seal {
    /// The page that starts with the mark.
    page: PageNumber,
    mark: [u8; MARK_BYTES],
    /// Some pages, each with its CRC-32.
    samples: Vec<(PageNumber, u32)>,
}

impl Seal {
    /// Marks `memory` at the start of `page`, which in its base must tell that from other bases.
    pub fn apply(memory: &mut Memory, page: PageNumber) -> Result<Self, Error> {
        let changed = memory.index.pages();
        let checksum = |page| memory.page(page).map(|contents| (page, crc32fast::hash(contents)));
        let mut hash = blake3::Hasher::new();
        hash.update(memory.base_alone().page(page)?);
        for &changed in &changed {
            hash.update(&changed.0.to_le_bytes());
            hash.update(&checksum(changed)?.1.to_le_bytes());
        }
        let mut mark = [0; MARK_BYTES];
        hash.finalize_xof().fill(&mut mark);

        let stored = memory.base().extents().into_iter().flatten().map(PageNumber);
        let sampled = spread(changed.into_iter()).chain(spread(stored));
        let samples = sampled.filter(|&it| it != page).map(checksum).collect::<Result<_, _>>()?;

        let mut marked = *memory.page(page)?;
        marked[..MARK_BYTES].copy_from_slice(&mark);
        memory.index.set(page, &marked)?;
        Ok(Self { page, mark, samples })
    }

    /// Whether `memory`, fresh from its file or its handler, is the one that was sealed.
    pub fn fits(&self, memory: &Memory) -> Result<bool, Error> {
        if self.page.offset() >= memory.base().bytes() {
            return Ok(false);
        }
        if memory.lazy().is_some() {
            // A handler is asked only for the page that the restore needs anyway.
            return Ok(memory.page(self.page)?.starts_with(&self.mark));
        }
        let mut contents = [0; PAGE_SIZE];
        memory.base().read_page(self.page, &mut contents)?;
        if !contents.starts_with(&self.mark) {
            return Ok(false);
        }
        for &(page, checksum) in &self.samples {
            memory.base().read_page(page, &mut contents)?;
            if crc32fast::hash(&contents) != checksum {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Up to [`SAMPLES`] of these, evenly spaced.
fn spread(pages: impl Iterator<Item = PageNumber> + Clone) -> impl Iterator<Item = PageNumber> {
    let step = pages.clone().count().div_ceil(SAMPLES).max(1);
    pages.step_by(step)
}
