//! Writes an ext4 file system, as `Documentation/filesystems/ext4` in Linux describes it.
//!
//! With `meta_bg`, each group of 128 MiB starts with its own metadata, whatever the disk's size. So
//! contents can be placed before that size is known, and the guest can grow the disk to any other.
//! Only a volume has a journal: a snapshot holds disk and memory together, so a guest never sees a
//! crash.

mod blocks;
mod geometry;
mod groups;
mod inode;
mod journal;
mod xattr;

use anyhow::{Context, Result};

pub use blocks::Blocks;

use crate::blob::Digest;
use crate::shown;
use crate::tree::{ROOT, Tree};
use geometry::{INODE, INODES_PER_GROUP};
use inode::Inode;

const BLOCK: usize = 4096;
const ROOT_INODE: u32 = 2;
/// Those before it are the file system's own.
const FIRST_INODE: u32 = 11;

/// What a disk is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Root,
    Mount,
    /// It has at least so many bytes, and may be taken from a guest that could not flush it.
    Volume {
        bytes: u64,
    },
}

/// Writes all that is not the files' contents.
pub fn write(mut tree: Tree, mut blocks: Blocks, key: &Digest, purpose: Purpose) -> Result<()> {
    let mut journal = None;
    match purpose {
        // A checker wants it. If the image has a file of that name, the image wins.
        Purpose::Root => drop(tree.make_folders(b"lost+found")),
        Purpose::Mount => {}
        Purpose::Volume { .. } => journal = Some(journal::write(&mut blocks)?),
    }
    let (mut inodes, numbers) = number(&tree);
    inodes[journal::INODE as usize - 1] = journal.as_ref().map(|node| Inode {
        node,
        name: b"the journal",
        number: journal::INODE,
        parent: ROOT_INODE,
        names: 1,
    });
    let mut folders = Vec::new();
    for (group, inodes) in (0..).zip(inodes.chunks(INODES_PER_GROUP as usize)) {
        let mut table = vec![0; inodes.len() * INODE];
        for (inode, bytes) in inodes.iter().zip(table.as_chunks_mut().0) {
            let Some(inode) = inode else { continue };
            let encoded = inode.encode(tree.nodes(), &numbers, &mut blocks);
            *bytes = encoded.with_context(|| shown(inode.name))?;
        }
        blocks.write_inodes(group, &table)?;
        folders.push(inodes.iter().flatten().filter(|inode| inode.node.is_folder()).count() as u32);
    }
    groups::write(&blocks, inodes.len() as u32, &folders, key, purpose)
}

/// The inodes in order, with each folder's children together, and each node's number. A node that
/// no name leads to gets none.
fn number(tree: &Tree) -> (Vec<Option<Inode<'_>>>, Vec<u32>) {
    let nodes = tree.nodes();
    let mut inodes = vec![None; FIRST_INODE as usize - 1];
    let mut numbers = vec![0; nodes.len()];
    let root =
        Inode { node: &nodes[ROOT], name: b"/", number: ROOT_INODE, parent: ROOT_INODE, names: 1 };
    inodes[ROOT_INODE as usize - 1] = Some(root);
    numbers[ROOT] = ROOT_INODE;
    let mut next = 0;
    while let Some(&folder) = inodes.get(next) {
        next += 1;
        let Some(Inode { node, number: parent, .. }) = folder else { continue };
        for (name, child) in node.children() {
            if numbers[child] == 0 {
                let number = inodes.len() as u32 + 1;
                inodes.push(Some(Inode { node: &nodes[child], name, number, parent, names: 0 }));
                numbers[child] = number;
            }
            if let Some(inode) = &mut inodes[numbers[child] as usize - 1] {
                inode.names += 1;
            }
        }
    }
    (inodes, numbers)
}

/// Sets the little-endian fields of a structure, by their offsets.
trait Fields {
    fn set(&mut self, at: usize, bytes: &[u8]);

    /// Takes the low half of `value`.
    fn set16(&mut self, at: usize, value: u32) {
        self.set(at, &value.to_le_bytes()[..2]);
    }

    fn set32(&mut self, at: usize, value: u32) {
        self.set(at, &value.to_le_bytes());
    }
}

impl Fields for [u8] {
    fn set(&mut self, at: usize, bytes: &[u8]) {
        self[at..at + bytes.len()].copy_from_slice(bytes);
    }
}
