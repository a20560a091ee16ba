//! An inode, with the blocks that describe it: a folder's entries, and the tree of its extents.

use anyhow::{Result, ensure};

use super::geometry::INODE;
use super::{BLOCK, Blocks, Fields, xattr};
use crate::member::{Attributes, Special};
use crate::tree::{Body, Extent, Node};

/// The size of the fields after the first 128 bytes. Extended attributes follow them.
pub const EXTRA_FIELDS: u32 = 32;
const XATTRS_AT: usize = 128 + EXTRA_FIELDS as usize;
/// Where it has the root of its extent tree, a short link's target or a device's number.
const INLINE_AT: usize = 40;
const INLINE: usize = 60;
const USES_EXTENTS: u32 = 0x8_0000;
const MAX_LINKS: u32 = 65_000;
/// In the year 2446.
const LAST_SECOND: u64 = (1 << 34) - (1 << 31) - 1;
/// The size of the header and of each entry in a node of an extent tree.
const EXTENT: usize = 12;

#[derive(Clone, Copy)]
pub struct Inode<'a> {
    pub node: &'a Node,
    /// The first of its names.
    pub name: &'a [u8],
    pub names: u32,
    pub number: u32,
    pub parent: u32,
}

impl Inode<'_> {
    /// `numbers` has the inode of each of `nodes`.
    pub fn encode(
        &self,
        nodes: &[Node],
        numbers: &[u32],
        blocks: &mut Blocks,
    ) -> Result<[u8; INODE]> {
        let Node { attributes, body } = self.node;
        let mut bytes = [0; INODE];
        let mut links = self.names;
        ensure!(links <= MAX_LINKS, "it has over {MAX_LINKS} hard links");
        let (size, extents) = match body {
            Body::File { size, extents } => (*size, Some(extents.clone())),
            Body::Folder(_) => {
                let children = || self.node.children();
                links =
                    2 + children().filter(|&(_, child)| nodes[child].is_folder()).count() as u32;
                let own = [(&b"."[..], self.number, body), (b"..", self.parent, body)];
                let rest =
                    children().map(|(name, child)| (name, numbers[child], &nodes[child].body));
                let listing = listing(own.into_iter().chain(rest));
                (listing.len() as u64, Some(blocks.keep(&listing)?))
            }
            Body::Symlink(target) if target.len() < INLINE => {
                bytes.set(INLINE_AT, target);
                (target.len() as u64, None)
            }
            Body::Symlink(target) => (target.len() as u64, Some(blocks.keep(target)?)),
            Body::Special(Special::Pipe) => (0, None),
            &Body::Special(
                Special::CharacterDevice(major, minor) | Special::BlockDevice(major, minor),
            ) => {
                match major.max(minor) {
                    ..256 => bytes.set32(INLINE_AT, major << 8 | minor),
                    _ => bytes.set32(INLINE_AT + 4, minor >> 8 << 20 | major << 8 | minor & 0xff),
                }
                (0, None)
            }
        };

        let mut owned = Vec::new();
        if let Some(extents) = extents {
            owned = extents;
            bytes.set(INLINE_AT, &extent_tree(&mut owned, blocks)?);
            bytes.set32(32, USES_EXTENTS);
        }
        if let Some(block) = xattr::encode(&attributes.extended, &mut bytes[XATTRS_AT..])? {
            let kept = blocks.keep(&block)?;
            bytes.set32(104, kept[0].on_disk);
            owned.extend(kept);
        }
        let sectors = blocks.claim(&owned) * (BLOCK as u64 / 512);
        bytes.set32(28, sectors as u32);
        bytes.set16(116, (sectors >> 32) as u32);
        bytes.set32(4, size as u32);
        bytes.set32(108, (size >> 32) as u32);
        // A folder with too many folders in it to count says 1.
        bytes.set16(26, if links > MAX_LINKS { 1 } else { links });
        bytes.set16(128, EXTRA_FIELDS);
        set_attributes(&mut bytes, types(body).0, attributes);
        Ok(bytes)
    }
}

/// Its type, as a mode has it and as a folder's entry does.
fn types(body: &Body) -> (u32, u8) {
    match body {
        Body::File { .. } => (0o100_000, 1),
        Body::Folder(_) => (0o040_000, 2),
        Body::Special(Special::CharacterDevice(..)) => (0o020_000, 3),
        Body::Special(Special::BlockDevice(..)) => (0o060_000, 4),
        Body::Special(Special::Pipe) => (0o010_000, 5),
        Body::Symlink(_) => (0o120_000, 7),
    }
}

fn set_attributes(bytes: &mut [u8], kind: u32, attributes: &Attributes) {
    let &Attributes { mode, uid, gid, modified, .. } = attributes;
    // Linux gives every symbolic link all permissions.
    bytes.set16(0, kind | if kind == 0o120_000 { 0o777 } else { mode.into() });
    for (low, high, id) in [(2, 120, uid), (24, 122, gid)] {
        bytes.set16(low, id);
        bytes.set16(high, id >> 16);
    }
    // Each of the four times is 32 signed bits, and elsewhere two more under the nanoseconds.
    let seconds = modified.as_secs().min(LAST_SECOND);
    let era = ((seconds + (1 << 31)) >> 32) as u32;
    for (low, extra) in [(8, 140), (12, 132), (16, 136), (144, 148)] {
        bytes.set32(low, seconds as u32);
        bytes.set32(extra, modified.subsec_nanos() << 2 | era);
    }
}

/// A folder's blocks. An entry says how far the next one is, and none crosses a block's end.
fn listing<'a>(entries: impl Iterator<Item = (&'a [u8], u32, &'a Body)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut last = 0;
    let finish_block = |bytes: &mut Vec<u8>, last: usize| {
        let end = bytes.len().next_multiple_of(BLOCK);
        bytes.resize(end, 0);
        bytes.set16(last + 4, (end - last) as u32);
    };
    for (name, number, body) in entries {
        let length = (8 + name.len()).next_multiple_of(4);
        if bytes.len() % BLOCK + length > BLOCK {
            finish_block(&mut bytes, last);
        }
        last = bytes.len();
        bytes.resize(last + length, 0);
        bytes.set32(last, number);
        bytes.set16(last + 4, length as u32);
        bytes.set(last + 6, &[name.len() as u8, types(body).1]);
        bytes.set(last + 8, name);
    }
    finish_block(&mut bytes, last);
    bytes
}

/// Returns the root of the tree of `extents`, and adds the tree's own blocks to them.
fn extent_tree(extents: &mut Vec<Extent>, blocks: &mut Blocks) -> Result<[u8; INLINE]> {
    let leaf = |extent: &Extent| {
        let mut entry = [0; EXTENT];
        entry.set32(0, extent.in_file);
        entry.set16(4, extent.length);
        entry.set32(8, extent.on_disk);
        entry
    };
    let mut level: Vec<_> = extents.iter().map(leaf).collect();
    let mut depth = 0;
    while level.len() >= INLINE / EXTENT {
        let mut above = Vec::new();
        for entries in level.chunks(BLOCK / EXTENT - 1) {
            let kept = blocks.keep(&tree_node::<BLOCK>(entries, depth))?;
            let mut index = [0; EXTENT];
            index.set(0, &entries[0][..4]);
            index.set32(4, kept[0].on_disk);
            above.push(index);
            extents.extend(kept);
        }
        level = above;
        depth += 1;
    }
    Ok(tree_node(&level, depth))
}

fn tree_node<const SIZE: usize>(entries: &[[u8; EXTENT]], depth: u32) -> [u8; SIZE] {
    let mut node = [0; SIZE];
    node.set16(0, 0xf30a);
    node.set16(2, entries.len() as u32);
    node.set16(4, (SIZE / EXTENT - 1) as u32);
    node.set16(6, depth);
    node.set(EXTENT, entries.as_flattened());
    node
}
