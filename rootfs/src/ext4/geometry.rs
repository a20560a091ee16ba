//! Where things lie in a block group.

use std::ops::Range;

use super::BLOCK;

pub const BLOCKS_PER_GROUP: u32 = 8 * BLOCK as u32;
/// One for each 16 KiB, as `mke2fs` has it.
pub const INODES_PER_GROUP: u32 = 8192;
pub const DESCRIPTOR: usize = 32;
pub const DESCRIPTORS_PER_BLOCK: u32 = (BLOCK / DESCRIPTOR) as u32;
pub const INODE: usize = 256;

/// In order: perhaps a superblock, perhaps descriptors, two bitmaps, the inodes, and data.
#[derive(Clone, Copy)]
pub struct Group(pub u32);

impl Group {
    pub fn start(self) -> u32 {
        self.0 * BLOCKS_PER_GROUP
    }

    pub fn has_superblock(self) -> bool {
        self.0 == 0 || [3, 5, 7].into_iter().any(|base: u32| base.pow(self.0.ilog(base)) == self.0)
    }

    /// The first, second and last of the groups that share a block of descriptors have a copy.
    pub fn has_descriptors(self) -> bool {
        [0, 1, DESCRIPTORS_PER_BLOCK - 1].contains(&(self.0 % DESCRIPTORS_PER_BLOCK))
    }

    pub fn block_bitmap(self) -> u32 {
        self.start() + u32::from(self.has_superblock()) + u32::from(self.has_descriptors())
    }

    pub fn inode_bitmap(self) -> u32 {
        self.block_bitmap() + 1
    }

    pub fn inode_table(self) -> u32 {
        self.block_bitmap() + 2
    }

    pub fn data(self) -> Range<u32> {
        let table = INODES_PER_GROUP / (BLOCK / INODE) as u32;
        self.inode_table() + table..self.start() + BLOCKS_PER_GROUP
    }
}
