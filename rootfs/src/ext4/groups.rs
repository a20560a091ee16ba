//! Writes each block group's bitmaps, descriptors and superblock.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::{FallocateFlags, fallocate};
use sha2::{Digest as _, Sha256};

use super::blocks::{Blocks, CANNOT_WRITE, offset};
use super::geometry::{
    BLOCKS_PER_GROUP, DESCRIPTOR, DESCRIPTORS_PER_BLOCK, Group, INODE, INODES_PER_GROUP,
};
use super::inode::EXTRA_FIELDS;
use super::{BLOCK, FIRST_INODE, Fields, Purpose, journal};
use crate::blob::Digest;

/// Blocks and inodes that stay free, so that init can make its mount points on any disk.
const SPARE: u32 = 1024;

/// `ext_attr` and `dir_index`. Our folders are plain lists, and the guest indexes those that it makes.
const COMPATIBLE: u32 = 0x8 | 0x20;
const HAS_JOURNAL: u32 = 0x4;
/// `filetype`, `meta_bg`, `extent` and `flex_bg`.
const INCOMPATIBLE: u32 = 0x2 | 0x10 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink` and `extra_isize`.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;
/// So that the guest's kernel does not zero it again, in the background.
const INODE_TABLE_ZEROED: u32 = 0x4;

/// Finishes a disk whose first `inodes` are in use, with so many `folders` in each group.
pub fn write(
    blocks: &Blocks,
    inodes: u32,
    folders: &[u32],
    key: &Digest,
    purpose: Purpose,
) -> Result<()> {
    let count = (blocks.position() + SPARE).div_ceil(BLOCKS_PER_GROUP);
    let mut count = count.max((inodes + SPARE).div_ceil(INODES_PER_GROUP));
    if let Purpose::Volume { bytes } = purpose {
        count = count.max(bytes.div_ceil(offset(BLOCKS_PER_GROUP)) as u32);
    }
    let groups = || (0..count).map(Group);
    let write = |bytes: &[u8], at| blocks.disk.write_all_at(bytes, at).context(CANNOT_WRITE);
    blocks.disk.set_len(offset(Group(count).start())).context(CANNOT_WRITE)?;

    let mut used = blocks.claimed.clone();
    used.extend(groups().map(|group| group.start()..group.data().start));
    used.sort_unstable_by_key(|run| run.start);
    let mut bitmaps = vec![0; count as usize * BLOCK];
    used.iter().for_each(|run| set_bits(&mut bitmaps, run.clone()));
    for (run, next) in used.iter().zip(&used[1..]).filter(|(run, next)| run.end < next.start) {
        // Where the host cannot make holes, removed files linger in free blocks.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(blocks.disk, hole, offset(run.end), offset(next.start - run.end));
    }

    let seed = Sha256::digest(key.hex());
    let (uuid, hash_seed) = seed.split_at(16);
    let mut descriptors = Vec::new();
    let mut all_free = 0;
    for (group, bitmap) in groups().zip(bitmaps.chunks(BLOCK)) {
        let taken = inodes.saturating_sub(group.0 * INODES_PER_GROUP).min(INODES_PER_GROUP);
        let mut inode_bitmap = [0; BLOCK];
        set_bits(&mut inode_bitmap, 0..taken);
        set_bits(&mut inode_bitmap, INODES_PER_GROUP..BLOCKS_PER_GROUP);
        write(bitmap, offset(group.block_bitmap()))?;
        write(&inode_bitmap, offset(group.inode_bitmap()))?;
        let free = bitmap.iter().map(|byte| byte.count_zeros()).sum();
        let folders = folders.get(group.0 as usize).copied().unwrap_or(0);
        descriptors.extend(descriptor(group, free, INODES_PER_GROUP - taken, folders, uuid));
        all_free += free;
    }

    let mut superblock = superblock(count, all_free, inodes, uuid, hash_seed);
    if matches!(purpose, Purpose::Volume { .. }) {
        superblock.set32(92, COMPATIBLE | HAS_JOURNAL);
        superblock.set32(224, journal::INODE);
    }
    for group in groups() {
        if group.has_superblock() {
            superblock.set16(90, group.0.min(u16::MAX.into()));
            write(&superblock, offset(group.start()).max(1024))?;
        }
        let shared = descriptors.chunks(BLOCK).nth((group.0 / DESCRIPTORS_PER_BLOCK) as usize);
        if let Some(shared) = shared.filter(|_| group.has_descriptors()) {
            write(shared, offset(group.block_bitmap() - 1))?;
        }
    }
    Ok(())
}

fn set_bits(bitmap: &mut [u8], bits: Range<u32>) {
    bits.for_each(|bit| bitmap[bit as usize / 8] |= 1 << (bit % 8));
}

fn descriptor(
    group: Group,
    free_blocks: u32,
    free_inodes: u32,
    folders: u32,
    uuid: &[u8],
) -> [u8; DESCRIPTOR] {
    let mut bytes = [0; DESCRIPTOR];
    bytes.set32(0, group.block_bitmap());
    bytes.set32(4, group.inode_bitmap());
    bytes.set32(8, group.inode_table());
    bytes.set16(12, free_blocks);
    bytes.set16(14, free_inodes);
    bytes.set16(16, folders);
    bytes.set16(18, INODE_TABLE_ZEROED);
    bytes.set16(28, free_inodes); // Those that were never used.
    let checksum = crc16(&[uuid, &group.0.to_le_bytes(), &bytes[..30]].concat());
    bytes.set16(30, checksum);
    bytes
}

fn crc16(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xa001);
    bytes.iter().fold(0xffff, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

fn superblock(groups: u32, free: u32, inodes: u32, uuid: &[u8], hash_seed: &[u8]) -> [u8; 1024] {
    let mut bytes = [0; 1024];
    bytes.set32(0, groups * INODES_PER_GROUP);
    bytes.set32(4, groups * BLOCKS_PER_GROUP);
    bytes.set32(12, free);
    bytes.set32(16, groups * INODES_PER_GROUP - inodes);
    bytes.set32(24, (BLOCK / 1024).ilog2());
    bytes.set32(28, (BLOCK / 1024).ilog2()); // A cluster is a block.
    bytes.set32(32, BLOCKS_PER_GROUP);
    bytes.set32(36, BLOCKS_PER_GROUP);
    bytes.set32(40, INODES_PER_GROUP);
    bytes.set16(54, 0xffff); // No number of mounts calls for a check.
    bytes.set16(56, 0xef53); // The magic number.
    bytes.set16(58, 1); // It is clean.
    bytes.set16(60, 1); // Go on after an error.
    bytes.set32(76, 1); // The revision with features.
    bytes.set32(84, FIRST_INODE);
    bytes.set16(88, INODE as u32);
    bytes.set32(92, COMPATIBLE);
    bytes.set32(96, INCOMPATIBLE);
    bytes.set32(100, READ_ONLY_COMPATIBLE);
    bytes.set(104, uuid);
    bytes.set(120, b"coppice"); // The label.
    bytes.set(236, hash_seed);
    bytes.set(252, &[1]); // Indexes hash with half MD4,
    bytes.set32(352, 1); // of signed bytes.
    bytes.set32(256, 0x4 | 0x8); // Mount with `user_xattr` and `acl`.
    bytes.set16(348, EXTRA_FIELDS);
    bytes.set16(350, EXTRA_FIELDS);
    bytes.set(372, &[4]); // The guest adds groups 16 at a time.
    bytes
}
