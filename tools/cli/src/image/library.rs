//! The home's folder of images: `NAME.json`, and in `disks/NAME` the disks made for that name.
//!
//! A disk is never changed or replaced, since snapshots may lie over it. It goes only on request.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_api::reference::{LONGEST_NAME, fits_in_name};
use coppice_client::{Error, folders};
use coppice_registry::Staged;
use coppice_rootfs::read_document;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::output::with_progress;

/// It has the kernel and init that the others boot with.
pub const DEFAULT: &str = "default";
/// Starts the name of an image that exists only while a build boots it.
pub const SCRATCH: &str = "coppice-build.";
pub const DISKS: &str = "disks";
const MAX_DESCRIPTION: usize = 1 << 20;

/// An image's file, which `docs/formats.md` specifies.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub rootfs: Option<PathBuf>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub disk_mib: Option<u64>,
    pub env: Option<BTreeMap<String, Option<String>>>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub warm: Option<Vec<Value>>,
    pub source: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

impl Description {
    /// What a container of it would run.
    pub fn command(&self) -> Vec<String> {
        [&self.entrypoint, &self.cmd].into_iter().flatten().flatten().cloned().collect()
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut fields: Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        fields.retain(|_, value| !value.is_null());
        let text = serde_json::to_string_pretty(&fields)? + "\n";
        ensure!(text.len() <= MAX_DESCRIPTION, "its settings come to over 1 MiB");
        Ok(text.into())
    }
}

/// Accepts the name of an image that the user may make or remove.
pub fn name(text: &str) -> Result<String, String> {
    let valid = text.len() <= LONGEST_NAME
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(fits_in_name)
        && !["sb-", "sn-", SCRATCH].iter().any(|reserved| text.starts_with(reserved));
    match text {
        DEFAULT => Err("that is Coppice's own image, whose kernel the others boot with".into()),
        _ if valid => Ok(text.into()),
        _ => Err(format!(
            "use up to {LONGEST_NAME} letters, digits, '_', '.' and '-', starting with a letter or \
             digit, and not with \"sb-\", \"sn-\" or {SCRATCH:?}"
        )),
    }
}

pub fn random_key() -> String {
    format!("{:016x}", RandomState::new().hash_one(0))
}

#[derive(Clone)]
pub struct Library {
    pub folder: PathBuf,
    golden: PathBuf,
}

impl Library {
    pub fn of_home() -> Result<Self> {
        Ok(Self {
            folder: folders::home()?.join("images"),
            golden: folders::cache()?.join("golden"),
        })
    }

    /// The folder, which is created if need be.
    pub fn create(&self) -> Result<&Path> {
        create(&self.folder).map(|()| &*self.folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.json"))
    }

    /// Sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let name = |path: &PathBuf| Some(path.file_name()?.to_str()?.strip_suffix(".json")?.into());
        let mut names: Vec<_> = list(&self.folder)?.iter().filter_map(name).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub fn read(&self, name: &str) -> Result<Description> {
        let path = self.path(name);
        ensure!(path.is_file(), "there is no image {name:?}");
        let read = || {
            let text = read_document(File::open(&path)?)?;
            anyhow::Ok(serde_json::from_slice(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text))?)
        };
        read().with_context(|| format!("cannot read {path:?}"))
    }

    /// As `GET /v1/images` has it, and with the `bytes` that its disk takes on the host.
    pub fn describe(&self, name: &str) -> Value {
        let measured = self.read(name).and_then(|image| {
            let disk = image.rootfs.as_ref().map(|path| {
                self.folder.join(path).metadata().with_context(|| format!("its disk {path:?}"))
            });
            Ok((disk.transpose()?, image))
        });
        match measured {
            Ok((disk, image)) => json!({
                "name": name,
                "vcpus": image.vcpus.unwrap_or(1),
                "memory_mib": image.memory_mib.unwrap_or(512),
                "disk_mib": image.disk_mib.or(disk.as_ref().map(|disk| disk.len().div_ceil(1 << 20))),
                "bytes": disk.map(|disk| disk.blocks() * 512),
                "command": image.command(),
                "source": image.source,
                "error": null,
            }),
            Err(error) => json!({"name": name, "error": format!("{error:#}")}),
        }
    }

    /// Adds or replaces an image, whole and durably.
    pub fn write(&self, name: &str, text: &[u8]) -> Result<()> {
        let mut staged = self.stage()?;
        let written = staged.file.write_all(text).and_then(|()| staged.publish(&self.path(name)));
        written.with_context(|| format!("cannot write {:?}", self.path(name)))
    }

    /// A new file, which may be published anywhere below the folder.
    pub fn stage(&self) -> Result<Staged> {
        Staged::new(self.create()?).with_context(|| format!("cannot write in {:?}", self.folder))
    }

    /// Makes room for a disk of this image, and returns what its `rootfs` would be.
    pub fn place_disk(&self, name: &str, key: &str) -> Result<PathBuf> {
        let folder = Path::new(DISKS).join(name);
        create(&self.folder.join(&folder))?;
        File::open(self.folder.join(DISKS))?.sync_all()?;
        Ok(folder.join(format!("{key}.ext4")))
    }

    /// The `rootfs` of the disk with this key, under any name.
    pub fn find_disk(&self, key: &str) -> Result<Option<PathBuf>> {
        let found =
            self.disks(None)?.into_iter().find(|path| path.file_stem() == Some(key.as_ref()));
        Ok(found.and_then(|path| Some(path.strip_prefix(&self.folder).ok()?.into())))
    }

    /// The disks that were made for one name, or for any.
    pub fn disks(&self, name: Option<&str>) -> Result<Vec<PathBuf>> {
        let is_wanted =
            |folder: &PathBuf| folder.is_dir() && name.is_none_or(|name| folder.ends_with(name));
        let folders = list(&self.folder.join(DISKS))?.into_iter().filter(is_wanted);
        let mut disks = folders.map(|folder| list(&folder)).collect::<Result<Vec<_>>>()?.concat();
        disks.retain(|path| path.extension() == Some("ext4".as_ref()));
        Ok(disks)
    }

    /// Also removes its folder, if it was the last there.
    pub fn remove_disk(path: &Path) -> io::Result<()> {
        let removed = fs::remove_file(path);
        let _ = path.parent().map(fs::remove_dir);
        removed
    }

    /// Keeps every disk from being removed until the file is dropped.
    pub fn hold(&self) -> Result<File> {
        self.lock(File::lock_shared)
    }

    /// Waits until nobody has a [hold](Self::hold), and lets nobody take one.
    pub fn take_over(&self) -> Result<File> {
        self.lock(File::lock)
    }

    fn lock(&self, how: fn(&File) -> io::Result<()>) -> Result<File> {
        let locked = File::open(self.create()?).and_then(|folder| {
            with_progress("waiting for another image command", || how(&folder)).map(|()| folder)
        });
        locked.with_context(|| format!("cannot lock {:?}", self.folder))
    }

    /// Adds the likely cause to a monitor's failure to find one of these images.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref::<Error>() {
            Some(refusal) if refusal.is(coppice_api::ErrorKind::NotFound) => error.context(
                format!("the monitor must have its images in {:?}, as we do", self.folder),
            ),
            _ => error,
        }
    }

    /// The files of golden snapshots, and the locks that monitors hold while they make them.
    pub fn golden_files(&self, of_image: impl Fn(&str) -> bool) -> Vec<PathBuf> {
        let mut files = list(&self.golden).unwrap_or_default();
        // They are named `IMAGE-SHAPE-CPU.` and more.
        files.retain(|path| {
            let image = path.file_name().and_then(|name| name.to_str()?.rsplitn(3, '-').nth(2));
            image.is_some_and(&of_image)
        });
        files
    }

    /// They are only a cache, and a sandbox that has one mapped is unharmed.
    pub fn remove_golden(&self, of_image: impl Fn(&str) -> bool) {
        self.golden_files(of_image).iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

/// It may be the first in the home, which must keep other users from the monitor's socket.
fn create(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {folder:?}"))
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        paths => paths.with_context(|| format!("cannot list {folder:?}")),
    }
}
