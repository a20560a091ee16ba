//! The image's names, as its layers change them by the rules of the OCI image specification.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use crate::member::{Attributes, Special};
use crate::shown;

pub const ROOT: usize = 0;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// These three are Linux's limits.
const LONGEST_NAME: usize = 255;
const LONGEST_TARGET: usize = 4095;
const MAX_SYMLINKS: u32 = 40;
/// About what a node and its name take in memory, beyond their text.
const OVERHEAD: u64 = 256;

/// A file of any type, which has a name for each of its hard links.
pub struct Node {
    pub attributes: Attributes,
    pub body: Body,
}

/// A run of a file's blocks. None leaves its group, so none is longer than ext4 allows.
#[derive(Clone, Copy)]
pub struct Extent {
    pub in_file: u32,
    pub on_disk: u32,
    pub length: u32,
}

pub enum Body {
    File { size: u64, extents: Vec<Extent> },
    Folder(Folder),
    Symlink(Vec<u8>),
    Special(Special),
}

#[derive(Default)]
pub struct Folder {
    entries: BTreeMap<Vec<u8>, Entry>,
    /// The last layer that hid all that lower ones had put here.
    cleared: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    node: usize,
    /// The last layer that made it, or made something below it.
    layer: usize,
}

/// Why a path is followed.
#[derive(Clone, Copy, PartialEq)]
enum Aim {
    Find,
    /// Folders that are missing are made, and those on the way count as this layer's.
    Create,
    /// A whiteout speaks of the lower layers, so a link that its own has made leads nowhere.
    Hide,
}

/// What a member of a layer puts at its path, unless that is a whiteout's.
pub enum Change {
    Add(Node),
    Link(Vec<u8>),
}

/// Nodes that have lost their last name stay in the list, out of the root's reach.
pub struct Tree {
    nodes: Vec<Node>,
    /// The layer being applied, from 1.
    layer: usize,
    /// How much more memory names and attributes may take.
    room: u64,
}

impl Node {
    /// One that no member describes.
    fn folder() -> Self {
        let attributes = Attributes { mode: 0o755, ..Attributes::default() };
        Self { attributes, body: Body::Folder(Folder::default()) }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.body, Body::Folder(_))
    }

    /// The names and nodes in it, if it is a folder.
    pub fn children(&self) -> impl Iterator<Item = (&[u8], usize)> {
        let entries =
            if let Body::Folder(folder) = &self.body { Some(&folder.entries) } else { None };
        entries.into_iter().flatten().map(|(name, entry)| (&name[..], entry.node))
    }
}

impl Change {
    /// The memory that it takes at `path`.
    pub fn cost(&self, path: &[u8]) -> u64 {
        let text = |text: &[u8]| OVERHEAD + text.len() as u64;
        text(path)
            + match self {
                Self::Link(target) => target.len() as u64,
                Self::Add(Node { attributes, body }) => {
                    let extended = attributes.extended.iter();
                    extended.map(|(name, value)| text(name) + text(value)).sum::<u64>()
                        + if let Body::Symlink(target) = body { target.len() as u64 } else { 0 }
                }
            }
    }
}

/// The steps of a member's path. `..` is taken as text, and stops at the root.
pub fn steps(path: &[u8]) -> Vec<&[u8]> {
    let mut steps = Vec::new();
    for step in path.split(|&byte| byte == b'/') {
        match step {
            b"" | b"." => {}
            b".." => drop(steps.pop()),
            _ => steps.push(step),
        }
    }
    steps
}

impl Tree {
    pub fn new(room: u64) -> Self {
        Self { nodes: vec![Node::folder()], layer: 0, room }
    }

    /// For a caller that bounds what it adds.
    pub fn with_root(attributes: Attributes) -> Self {
        Self { nodes: vec![Node { attributes, ..Node::folder() }], layer: 0, room: u64::MAX }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// What would be left of the allowance for memory.
    pub fn room_after(&self, cost: u64) -> Result<u64> {
        self.room.checked_sub(cost).context("the image has too many files: ask for a larger disk")
    }

    /// Applies the next layer.
    pub fn apply(&mut self, layer: Vec<(Vec<u8>, Change)>) -> Result<()> {
        self.layer += 1;
        for (path, change) in layer {
            self.room = self.room_after(change.cost(&path))?;
            self.change(&steps(&path), change).with_context(|| shown(&path))?;
        }
        Ok(())
    }

    /// Creates a folder and those above it, where they are missing.
    pub fn make_folders(&mut self, path: &[u8]) -> Result<()> {
        self.walk(&steps(path), Aim::Create).map(drop)
    }

    fn change(&mut self, steps: &[&[u8]], change: Change) -> Result<()> {
        let Some((&name, above)) = steps.split_last() else {
            let Change::Add(Node { attributes, body: Body::Folder(_) }) = change else {
                bail!("the root must be a folder");
            };
            self.nodes[ROOT].attributes = attributes;
            return Ok(());
        };
        // AUFS left folders of its own in early layers.
        if above.iter().any(|step| step.starts_with(WHITEOUT)) {
            return Ok(());
        }
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            match self.walk(above, Aim::Hide)? {
                Some(folder) if name == OPAQUE => self.clear(folder),
                Some(folder) => self.hide(folder, hidden),
                None => {}
            }
            return Ok(());
        }
        let folder = self.walk(above, Aim::Create)?.context("what it is in is not a folder")?;
        let old = self.find(folder, name).map(|entry| entry.node);
        let node = match (change, old) {
            (Change::Link(target), _) => self.link_target(&target)?,
            (Change::Add(new), Some(old)) if new.is_folder() && self.nodes[old].is_folder() => {
                self.nodes[old].attributes = new.attributes;
                old
            }
            (Change::Add(new), _) => self.add(new)?,
        };
        self.name(folder, name, node)
    }

    fn link_target(&mut self, target: &[u8]) -> Result<usize> {
        let mut steps = steps(target);
        let name = steps.pop().unwrap_or_default();
        let found = self.walk(&steps, Aim::Find)?.and_then(|folder| self.find(folder, name));
        let found = found.map(|entry| entry.node).filter(|&node| !self.nodes[node].is_folder());
        found
            .with_context(|| format!("it links to {}, which is missing or a folder", shown(target)))
    }

    /// Follows steps to a folder, through symbolic links as the guest would.
    fn walk(&mut self, steps: &[&[u8]], aim: Aim) -> Result<Option<usize>> {
        let create = aim == Aim::Create;
        let mut ahead: Vec<Vec<u8>> = steps.iter().rev().map(|&step| step.into()).collect();
        let mut behind = Vec::new();
        let mut symlinks = 0;
        loop {
            let here = behind.last().copied().unwrap_or(ROOT);
            let Some(step) = ahead.pop() else { return Ok(Some(here)) };
            match &step[..] {
                b"" | b"." => continue,
                b".." => {
                    behind.pop();
                    continue;
                }
                _ => {}
            }
            let node = match self.find(here, &step) {
                Some(Entry { node, layer })
                    if aim == Aim::Hide && layer == self.layer && !self.nodes[node].is_folder() =>
                {
                    return Ok(None);
                }
                Some(entry) => entry.node,
                None if create => {
                    self.room = self.room_after(2 * OVERHEAD + step.len() as u64)?;
                    self.add(Node::folder())?
                }
                None => return Ok(None),
            };
            match &self.nodes[node].body {
                Body::Folder(_) => {
                    behind.push(node);
                    if create {
                        self.name(here, &step, node)?;
                    }
                }
                Body::Symlink(target) => {
                    symlinks += 1;
                    ensure!(symlinks <= MAX_SYMLINKS, "its path has a loop of symbolic links");
                    // It takes no memory, but unbounded it could take hours.
                    self.room = self.room_after(target.len() as u64)?;
                    if target.starts_with(b"/") {
                        behind.clear();
                    }
                    ahead.extend(target.rsplit(|&byte| byte == b'/').map(Vec::from));
                }
                _ if create => bail!("{} is not a folder", shown(&step)),
                _ => return Ok(None),
            }
        }
    }

    /// A whiteout hides only what lower layers made, wherever it stands in its own.
    fn hide(&mut self, folder: usize, name: &[u8]) {
        match self.find(folder, name) {
            Some(entry) if entry.layer == self.layer => self.clear(entry.node),
            _ => drop(self.folder(folder).map(|folder| folder.entries.remove(name))),
        }
    }

    /// Hides all that lower layers put in a folder, at any depth.
    fn clear(&mut self, folder: usize) {
        let layer = self.layer;
        let mut pending = vec![folder];
        while let Some(node) = pending.pop() {
            if let Some(folder) = self.folder(node).filter(|folder| folder.cleared != layer) {
                folder.cleared = layer;
                folder.entries.retain(|_, entry| entry.layer == layer);
                pending.extend(folder.entries.values().map(|entry| entry.node));
            }
        }
    }

    /// Adds a node that has no name yet.
    pub fn add(&mut self, node: Node) -> Result<usize> {
        if let Body::Symlink(target) = &node.body {
            let valid = (1..=LONGEST_TARGET).contains(&target.len()) && !target.contains(&0);
            ensure!(valid, "{} cannot be a symbolic link's target", shown(target));
        }
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// Gives a node a name in a folder.
    pub fn name(&mut self, folder: usize, name: &[u8], node: usize) -> Result<()> {
        let valid = name.len() <= LONGEST_NAME && !name.contains(&0);
        ensure!(valid, "a name is over {LONGEST_NAME} bytes, or holds a NUL");
        let entry = Entry { node, layer: self.layer };
        self.folder(folder).map(|folder| folder.entries.insert(name.into(), entry));
        Ok(())
    }

    fn find(&mut self, folder: usize, name: &[u8]) -> Option<Entry> {
        self.folder(folder)?.entries.get(name).copied()
    }

    fn folder(&mut self, node: usize) -> Option<&mut Folder> {
        if let Body::Folder(folder) = &mut self.nodes[node].body { Some(folder) } else { None }
    }
}
