//! From an image's layers to its disk.

use std::fs::File;
use std::io::{self, BufReader, Read};

use anyhow::{Context, Result, ensure};

use crate::blob::{Blob, Blobs, Digest, Hashed};
use crate::ext4::{self, Blocks, Purpose};
use crate::image::{Image, Layer};
use crate::member::{Kind, Member, padding};
use crate::shown;
use crate::stream::{counted, decompress, limited, skip, too_big};
use crate::tree::{Body, Change, Node, Tree};

/// Part of a disk's name. It must change whenever an image would come out as other bytes.
const FORMAT: &str = "2";
/// Names and attributes may take a byte of memory for this many of the limit, and at most 4 GiB.
const BYTES_PER_BYTE_OF_NAMES: u64 = 64;

/// A layer whose contents are in the disk, and whose names are not yet in the tree.
struct Unpacked {
    changes: Vec<(Vec<u8>, Change)>,
    bytes: u64,
}

impl Image {
    /// The size of its layers, as they are fetched.
    pub fn bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.blob.size).fold(0, u64::saturating_add)
    }

    /// Stands for its disk: images with the same key come out as the same bytes.
    pub fn disk_key(&self) -> Digest {
        let layers: String = self.layers.iter().map(|layer| layer.diff_id.hex()).collect();
        Blob::of(format!("{FORMAT} {layers} {}", self.cwd).as_bytes()).digest
    }

    /// Fills an empty file with its disk, unless its layers unpack to over `limit` bytes. `progress`
    /// hears how far that has come towards [`bytes`](Self::bytes).
    pub fn write_disk(
        &self,
        blobs: &mut impl Blobs,
        disk: &File,
        limit: u64,
        progress: impl Fn(u64),
    ) -> Result<()> {
        // Compressed bytes can go on for ever and unpack to nothing.
        ensure!(self.bytes() <= limit, too_big(limit));
        let mut blocks = Blocks::new(disk, limit);
        let mut tree = Tree::new((limit / BYTES_PER_BYTE_OF_NAMES).min(4 << 30));
        let mut fetched = 0;
        let mut unpacked = 0;
        for (number, Layer { blob, diff_id }) in (1..).zip(&self.layers) {
            let start = blocks.position();
            let layer = blobs.get(blob, |from| {
                blocks.rewind(start)?;
                let from = counted(from, |total| {
                    progress(fetched + total);
                    Ok(())
                });
                unpack(limited(decompress(from)?, unpacked, limit), diff_id, &mut blocks, &tree)
            });
            unpacked += layer
                .and_then(|layer| tree.apply(layer.changes).map(|()| layer.bytes))
                .with_context(|| format!("layer {number} of {}", self.layers.len()))?;
            fetched += blob.size;
        }
        let cwd = self.cwd.as_bytes();
        tree.make_folders(cwd).with_context(|| format!("the working folder {}", shown(cwd)))?;
        ext4::write(tree, blocks, &self.disk_key(), Purpose::Root)
    }
}

fn unpack(from: impl Read, diff_id: &Digest, blocks: &mut Blocks, tree: &Tree) -> Result<Unpacked> {
    let mut hashed = Hashed::new(from);
    let mut from = BufReader::with_capacity(64 << 10, &mut hashed);
    let mut changes = Vec::new();
    let mut cost = 0;
    while let Some(Member { path, kind, attributes, stored }) = Member::read(&mut from)? {
        let mut contents = from.by_ref().take(stored);
        let add = |body| Change::Add(Node { attributes, body });
        let change = match kind {
            Kind::File { size, pieces } => {
                let extents = blocks.store(size, &pieces, &mut contents);
                add(Body::File { size, extents: extents.with_context(|| shown(&path))? })
            }
            Kind::Folder => add(Body::Folder(Default::default())),
            Kind::Symlink(target) => add(Body::Symlink(target)),
            Kind::Special(special) => add(Body::Special(special)),
            Kind::HardLink(target) => Change::Link(target),
        };
        let rest = contents.limit().saturating_add(padding(stored));
        // Some builders leave out the padding of the last member.
        skip(&mut from, rest)?;
        cost += change.cost(&path);
        tree.room_after(cost)?;
        changes.push((path, change));
    }
    io::copy(&mut from, &mut io::sink())?;
    let Blob { digest, size } = hashed.blob();
    ensure!(digest == *diff_id, "it is damaged: it does not match its diff_id, {diff_id}");
    Ok(Unpacked { changes, bytes: size })
}
