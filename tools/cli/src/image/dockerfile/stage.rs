//! What a Dockerfile comes to, once its variables are replaced and its context is read.

use std::fmt::{self, Debug};
use std::fs::File;
use std::rc::Rc;

use coppice_api::SnapshotId;
use sha2::{Digest, Sha256};

use super::words::Variables;
use crate::image::library::Description;

/// The owner of what comes from the context.
pub const ROOT: &str = "0:0";

/// An image and the steps after it. Those of a stage that it starts from are among its own.
#[derive(Clone)]
pub struct Stage {
    pub base: Base,
    /// The key of the base, booted.
    pub first_key: String,
    pub steps: Vec<Rc<Step>>,
    /// The image that it makes, but for its disk.
    pub image: Description,
    /// Its `ARG`s, which a stage that starts from it has too.
    pub arguments: Variables,
}

#[derive(Clone)]
pub enum Base {
    /// It is booted with no warm-up.
    Image(Box<Description>),
    Snapshot(SnapshotId),
}

pub struct Step {
    /// Its line's number and text.
    pub label: String,
    /// Covers it, and all that came before.
    pub key: String,
    pub action: Action,
}

/// Its `Debug` form is what its key is made of.
#[derive(Debug)]
pub enum Action {
    Run(Run),
    Copy(Vec<Install>),
}

#[derive(Debug)]
pub struct Run {
    pub program: Program,
    pub env: Variables,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
}

#[derive(Debug)]
pub enum Program {
    Argv(Vec<String>),
    /// With a `#!` line.
    Script(String),
}

#[derive(Debug)]
pub struct Install {
    pub files: Files,
    /// Absolute. With a slash at its end it is a folder.
    pub destination: String,
    /// By default the files' own.
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

#[derive(Debug)]
pub enum Files {
    /// So that only the destination is made.
    None,
    /// Of the context.
    Bundle(Bundle),
    /// What the pattern matches in a client's tar archive, which may be compressed.
    Upload {
        archive: Bundle,
        pattern: String,
    },
    Of {
        stage: Rc<Stage>,
        patterns: Vec<String>,
        exclude: Vec<String>,
    },
}

/// An archive for init's `build install`, in a temporary file.
pub struct Bundle {
    pub file: File,
    pub digest: String,
}

#[derive(Debug)]
pub struct Mount {
    pub target: String,
    pub is_writable: bool,
    pub contents: Contents,
}

#[derive(Debug)]
pub enum Contents {
    /// A folder that starts empty or, with an id, as the last build left it.
    Folder {
        cache: Option<String>,
        owner: String,
        mode: u32,
    },
    Bound(Files),
}

impl Stage {
    pub fn new(base: Description, first_key: String) -> Self {
        Self::on(Base::Image(base.clone().into()), base, first_key)
    }

    /// It makes no image.
    pub fn on_snapshot(base: SnapshotId, first_key: String) -> Self {
        Self::on(Base::Snapshot(base), Description::default(), first_key)
    }

    fn on(base: Base, image: Description, first_key: String) -> Self {
        Self { base, image, first_key, steps: Vec::new(), arguments: Variables::new() }
    }

    /// That of its last state.
    pub fn key(&self) -> &str {
        self.steps.last().map_or(&self.first_key, |step| &step.key)
    }

    pub fn push(&mut self, label: String, action: Action) {
        let key = key(&(self.key(), &action));
        self.steps.push(Rc::new(Step { label, key, action }));
    }
}

impl Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())
    }
}

impl Debug for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.digest)
    }
}

/// Another release may make other keys, and then merely finds nothing cached.
pub fn key(facts: &impl Debug) -> String {
    format!("{:x}", Sha256::digest(format!("{facts:?}")))
}
