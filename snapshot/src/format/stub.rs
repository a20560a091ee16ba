//! Stubs: files of a store whose chunks are elsewhere.
//!
//! A stub has each section of the original at the same offset, with holes for those that hold chunks.
//! After them come a hash of every chunk, and the *origin*, which tells a [`Supplier`](super::Supplier) where the
//! original is. So nothing that a supplier gives is taken on trust.

use std::path::Path;
use std::sync::Arc;

use super::container::ORIGIN;
use super::delta::{DATA, HASHES};
use super::{Container, Delta, Tag};
use crate::Error;

/// Writes the stub of `original` to a new file. Every chunk is checked on the way.
pub fn write_stub(original: &Arc<Container>, origin: &str, path: &Path) -> Result<(), Error> {
    Container::create(path, |writer| {
        for tag in original.tags() {
            match tag {
                Tag(DATA, _) => writer.skip(tag, original.find(tag)?)?,
                _ => writer.put(tag, &original.get(tag)?)?,
            }
        }
        for Tag(_, number) in original.tags().filter(|tag| tag.0 == DATA) {
            let hashes = Delta::open(original, number, u64::MAX)?.hash_chunks()?;
            writer.put(Tag(HASHES, number), hashes.as_flattened())?;
        }
        writer.put(ORIGIN, origin.as_bytes())
    })
}
