//! Sharing images and their golden snapshots with a jail.
//!
//! Each file is mounted by itself. So a jail sees nothing else of the folders that they are in,
//! needs no right to those, and keeps what it started with when the host's are replaced.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::root::{Detached, Root};

const IMAGES: &str = "/coppice/images";
/// The tenant's own, so that it can build a golden snapshot for a shape that the host has none of.
const GOLDEN: &str = "/coppice/golden";
pub const MONITOR_FLAGS: [&str; 4] = ["--images", IMAGES, "--golden", GOLDEN];

/// The fields of an image's description that name files.
const PARTS: [&str; 3] = ["kernel", "initrd", "rootfs"];
const MAX_DESCRIPTION: u64 = 1 << 20;

#[derive(Default)]
pub struct Images {
    /// By name, with each file named by its real path.
    descriptions: BTreeMap<String, Value>,
    /// By path in the jail: the path on the host, and the file.
    files: BTreeMap<PathBuf, (PathBuf, Detached)>,
}

impl Images {
    pub fn open(images: &Path, golden: Option<&Path>) -> Result<Self> {
        let mut this = Self::default();
        for path in list(images)? {
            if let Some(name) =
                path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"))
            {
                let description = this
                    .describe(&path)
                    .with_context(|| format!("cannot use the image {path:?}"))?;
                this.descriptions.insert(name.into(), description);
            }
        }
        for path in golden.map(list).transpose()?.unwrap_or_default() {
            let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
            if image_of_golden(name).is_some_and(|image| this.descriptions.contains_key(image)) {
                this.add(Path::new(GOLDEN).join(name), &path)?;
            }
        }
        Ok(this)
    }

    /// A golden snapshot knows its image's files by their real paths, so those are theirs in the
    /// jail too.
    fn describe(&mut self, path: &Path) -> Result<Value> {
        ensure!(path.is_file(), "it is not a file");
        let mut text = String::new();
        File::open(path)?.take(MAX_DESCRIPTION).read_to_string(&mut text)?;
        let mut fields: Map<_, _> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        for part in PARTS {
            let Some(Value::String(named)) = fields.get_mut(part) else { continue };
            let real = path.with_file_name("").join(&named).canonicalize();
            let real = real.with_context(|| format!("cannot find {named:?}"))?;
            *named = real.to_str().with_context(|| format!("{real:?} is not UTF-8"))?.into();
            self.add(real.clone(), &real)?;
        }
        Ok(fields.into())
    }

    fn add(&mut self, inside: PathBuf, outside: &Path) -> Result<()> {
        self.files.insert(inside, (outside.into(), Detached::open(outside)?));
        Ok(())
    }

    pub fn mount(&self, root: &Root) -> Result<()> {
        root.make_folders(Path::new(GOLDEN))?;
        root.mount_scratch(Path::new(IMAGES))?;
        for (name, description) in &self.descriptions {
            let mut file = root.replace(&Path::new(IMAGES).join(format!("{name}.json")), 0o444)?;
            file.write_all(description.to_string().as_bytes())?;
        }
        self.files.iter().try_for_each(|(inside, (_, file))| root.mount_read_only(file, inside))
    }

    /// To be called as the tenant, who would otherwise find out at its first sandbox.
    pub fn check_readable(&self) -> Result<()> {
        for (inside, (outside, _)) in &self.files {
            File::open(inside).with_context(|| {
                format!("the jail's user cannot read {outside:?}, which needs `chmod a+r`")
            })?;
        }
        Ok(())
    }
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    paths.with_context(|| format!("cannot list {folder:?}"))
}

/// They are named `IMAGE-SHAPE-CPU.VERSION.state` and `.memory`.
fn image_of_golden(file: &str) -> Option<&str> {
    file.strip_suffix(".state").or_else(|| file.strip_suffix(".memory"))?.rsplitn(3, '-').nth(2)
}
