//! The default image, as its file describes it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use coppice_client::folders;
use serde::{Deserialize, Serialize};

use crate::bench::{Bench, read};
use crate::monitor::Images;

/// Its name in our monitors.
pub const LINUX: &str = "linux";
/// The prompt of a shell that is booted on it.
pub const PROMPT: &str = "%%";

#[derive(Serialize, Deserialize)]
pub struct Image {
    pub kernel: PathBuf,
    pub initrd: Option<PathBuf>,
    pub rootfs: PathBuf,
    pub boot_args: Option<String>,
    pub vcpus: u32,
    pub memory_mib: u64,
    pub disk_mib: Option<u64>,
    pub warm: Vec<Vec<String>>,
}

impl Image {
    /// The default one.
    pub fn read() -> Result<Self> {
        let path = folders::home()?.join("images/default.json");
        serde_json::from_str(&read(&path)?)
            .with_context(|| format!("{} is not as tools/setup writes it", path.display()))
    }
}

pub fn images(bench: &Bench) -> Result<Images<'_>> {
    Images::shared(bench, LINUX, serde_json::to_value(Image::read()?)?)
}
