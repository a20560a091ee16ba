//! Extended attributes: in the inode if they all fit, and otherwise in one block.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{BLOCK, Fields};

const MAGIC: u32 = 0xea02_0000;
const BLOCK_HEADER: usize = 32;
const ENTRY: usize = 16;

/// The order is that in which the kernel searches a block.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Attribute<'a> {
    namespace: u8,
    name_length: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

/// Fills the end of an inode, or else returns a block.
pub fn encode(
    extended: &BTreeMap<Vec<u8>, Vec<u8>>,
    in_inode: &mut [u8],
) -> Result<Option<[u8; BLOCK]>> {
    let all = extended.iter().filter_map(|(name, value)| Attribute::new(name, value).transpose());
    let mut all = all.collect::<Result<Vec<_>>>()?;
    all.sort_unstable();
    if all.is_empty() {
        return Ok(None);
    }
    if pack(&all, &mut in_inode[4..], 0).is_some() {
        in_inode.set32(0, MAGIC);
        return Ok(None);
    }
    let mut block = [0; BLOCK];
    let hash = pack(&all, &mut block, BLOCK_HEADER);
    block.set32(0, MAGIC);
    block.set32(4, 1); // One inode refers to it,
    block.set32(8, 1); // and it is one block long.
    block.set32(12, hash.context("its extended attributes do not fit in 4 KiB")?);
    Ok(Some(block))
}

/// Puts entries upwards from `at` and values downwards from the end, and returns their hash. If
/// they do not fit, it writes nothing.
fn pack(all: &[Attribute], room: &mut [u8], mut at: usize) -> Option<u32> {
    let padded = |bytes: &[u8]| bytes.len().next_multiple_of(4);
    let needed: usize = all.iter().map(|one| ENTRY + padded(one.name) + padded(&one.value)).sum();
    // Four zeros end the entries.
    let mut values = Some(room.len()).filter(|&room| at + needed + 4 <= room)?;
    let mut hash_of_all = 0u32;
    for Attribute { namespace, name_length, name, value } in all {
        values -= padded(value);
        room.set(values, value);
        let hash = name.iter().fold(0u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
        let words = room[values..values + padded(value)].as_chunks().0.iter();
        let hash = words.fold(hash, |hash, &word| hash.rotate_left(16) ^ u32::from_le_bytes(word));
        room.set(at, &[*name_length, *namespace]);
        room.set16(at + 2, if value.is_empty() { 0 } else { values as u32 });
        room.set32(at + 8, value.len() as u32);
        room.set32(at + 12, hash);
        room.set(at + ENTRY, name);
        at += ENTRY + padded(name);
        hash_of_all = hash_of_all.rotate_left(16) ^ hash;
    }
    Some(hash_of_all)
}

impl<'a> Attribute<'a> {
    /// `None` for one that Linux cannot have, such as those that macOS adds.
    fn new(name: &'a [u8], value: &[u8]) -> Result<Option<Self>> {
        let under = |prefix: &[u8], namespace| Some((namespace, name.strip_prefix(prefix)?));
        let acl = |namespace| {
            let value = acl(value).context("its ACL is malformed")?;
            Ok(Some(Self { namespace, name_length: 0, name: b"", value }))
        };
        match name {
            b"system.posix_acl_access" => return acl(2),
            b"system.posix_acl_default" => return acl(3),
            _ if name.len() > 255 || name.contains(&0) => return Ok(None),
            _ => {}
        }
        let found = under(b"user.", 1).or(under(b"trusted.", 4)).or(under(b"security.", 6));
        Ok(found.filter(|(_, name)| !name.is_empty()).map(|(namespace, name)| Self {
            namespace,
            name_length: name.len() as u8,
            name,
            value: value.into(),
        }))
    }
}

/// On the disk an ACL has another version, and only the entries for a named user or group have an id.
fn acl(value: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = value.strip_prefix(&2u32.to_le_bytes())?.as_chunks::<8>() else {
        return None;
    };
    let mut stored = 1u32.to_le_bytes().to_vec();
    for entry in entries {
        stored.extend(match entry {
            [0x02 | 0x08, 0, ..] => &entry[..],
            [0x01 | 0x04 | 0x10 | 0x20, 0, ..] => &entry[..4],
            _ => return None,
        });
    }
    Some(stored)
}
