//! An empty journal, as `Documentation/filesystems/ext4/journal.rst` describes it.

use anyhow::Result;

use super::{BLOCK, Blocks, Fields};
use crate::member::Attributes;
use crate::tree::{Body, Node};

pub const INODE: u32 = 8;
/// 16 MiB. A snapshot holds each of these blocks that its guest has written.
const BLOCKS: u32 = 4096;

/// Stores it, and returns its file.
pub fn write(blocks: &mut Blocks) -> Result<Node> {
    let mut contents = vec![0; BLOCKS as usize * BLOCK];
    for (at, value) in [
        (0, 0xc03b_3998), // The magic number.
        (4, 4),           // This block is a superblock of version 2.
        (12, BLOCK as u32),
        (16, BLOCKS),
        (20, 1), // The log starts at the next block,
        (24, 1), // with the first transaction.
        (64, 1), // One file system uses it.
    ] {
        contents.set(at, &u32::to_be_bytes(value));
    }
    let body = Body::File { size: contents.len() as u64, extents: blocks.keep(&contents)? };
    Ok(Node { attributes: Attributes { mode: 0o600, ..Attributes::default() }, body })
}
