//! An image: the file that says what to boot and how to warm it up.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use coppice_api::{Error, ErrorKind, Language, Result, json};
use coppice_machine::arch::CpuModel;
use coppice_machine::{
    Defaults, DriveConfig, InterfaceConfig, MAX_SHARED_BYTES, MachineConfig, check_env,
};
use coppice_snapshot::Base;
use coppice_vm::BootSource;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::tags::check_name;

const MAX_FILE: u64 = 1 << 20;
/// A panic reboots at once, which is how the monitor learns of it. The rest keeps an idle guest from
/// dirtying pages: no watchdog on the TSC, no compaction ahead of need, free lists of a fixed size.
/// Per-CPU memory grows in small steps, or a call's cgroup could cost 4 MiB. And no timer writes files
/// back to the disk, since a snapshot has them in memory already.
const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 pci=off acpi=force tsc=nowatchdog percpu_alloc=page \
    sysctl.vm.compaction_proactiveness=0 sysctl.vm.percpu_pagelist_high_fraction=256 \
    sysctl.vm.dirty_writeback_centisecs=0";
const MEMORY_MIB: u64 = 512;
const GUEST_CID: u32 = 3;
/// For volumes and mounts.
const SPARE_DRIVES: u8 = 8;

/// The largest disk, in which a 32-bit number still names every block.
const MAX_DISK_MIB: u64 = (16 << 20) - 1;
/// The image whose kernel and initramfs serve those that name none.
const DEFAULT: &str = "default";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    kernel: Option<PathBuf>,
    initrd: Option<PathBuf>,
    rootfs: Option<PathBuf>,
    boot_args: Option<String>,
    vcpus: Option<u32>,
    memory_mib: Option<u64>,
    disk_mib: Option<u64>,
    env: Option<BTreeMap<String, Option<String>>>,
    cwd: Option<String>,
    user: Option<String>,
    warm: Option<Vec<WarmEntry>>,
    source: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    #[serde(rename = "shell")]
    _shell_of_builds: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(
    expecting = "a warm-up call is a list of words, or an object of argv, optional and background, \
        or of code, language and optional"
)]
enum WarmEntry {
    Plain(Vec<String>),
    Full { argv: Vec<String>, optional: Option<bool>, background: Option<bool> },
    Cell { code: String, language: Option<Language>, optional: Option<bool> },
}

/// A call that comes before the golden snapshot.
#[derive(Debug)]
pub struct Warm {
    pub action: Action,
    /// It may fail.
    pub optional: bool,
}

#[derive(Debug)]
pub enum Action {
    Run(Vec<String>),
    /// It stays, and is not waited for.
    Start(Vec<String>),
    Cell(Language, String),
}

/// An image to start from, and the machine to run it on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// Its name in the tenant's folder of images, or the reference that it was pulled by.
    pub name: String,
    /// Instead of the image's own number of vCPUs.
    pub vcpus: Option<u32>,
    /// Instead of the image's own size of memory.
    pub memory_mib: Option<u64>,
    /// Instead of the image's own size of disk. It cannot be less than its file's.
    pub disk_mib: Option<u64>,
}

impl Image {
    /// The image of this name, as it is.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), vcpus: None, memory_mib: None, disk_mib: None }
    }
}

/// An image in one machine shape.
pub struct Recipe {
    pub name: String,
    pub source: BootSource,
    pub machine: MachineConfig,
    pub warm: Vec<Warm>,
    /// Its root file system has to be grown to fill the disk.
    pub grows: bool,
    /// Where the image came from.
    pub origin: Option<String>,
    /// Its `ENTRYPOINT`, and then its `CMD`.
    pub command: Vec<String>,
    /// Names the image and shape. Only the newest golden snapshot of each is kept.
    pub family: String,
    /// Changes with anything that would make the golden snapshot differ.
    pub version: String,
    /// Anyone may read its files, and so its golden snapshot.
    pub public: bool,
}

impl File {
    fn read(folder: &Path, name: &str) -> Result<Self> {
        check_name(name)?;
        let path = folder.join(format!("{name}.json"));
        if !path.exists() {
            return Err(ErrorKind::NotFound
                .because(format_args!("there is no image {name:?}: {path:?} is missing")));
        }
        let invalid = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("cannot use the image {path:?}: {why}"))
        };
        let mut text = Vec::new();
        let (opened, size) = Base::open_seekable(&path, false)?;
        if size > MAX_FILE {
            return Err(invalid(&"it is over 1 MiB"));
        }
        opened.take(MAX_FILE).read_to_end(&mut text).map_err(|error| invalid(&error))?;
        let mut file: Self = json::parse(&text).map_err(|error| invalid(&error))?;
        let is_empty = |all: serde_json::Map<_, _>| all.is_empty();
        if file.kernel.is_none() && json::parse(&text).is_ok_and(is_empty) {
            return Err(invalid(&"it is empty"));
        }
        if file.kernel.is_none() && name != DEFAULT {
            let default = Self::read(folder, DEFAULT).map_err(|error| {
                invalid(&format_args!("it names no `kernel`, so it needs the default's: {error}"))
            })?;
            file.kernel = default.kernel;
            file.initrd = file.initrd.or(default.initrd);
        }
        Ok(file)
    }
}

impl From<WarmEntry> for Warm {
    fn from(entry: WarmEntry) -> Self {
        let (action, optional) = match entry {
            WarmEntry::Plain(argv) => (Action::Run(argv), None),
            WarmEntry::Full { argv, optional, background: Some(true) } => {
                (Action::Start(argv), optional)
            }
            WarmEntry::Full { argv, optional, .. } => (Action::Run(argv), optional),
            WarmEntry::Cell { code, language, optional } => {
                (Action::Cell(language.unwrap_or_default(), code), optional)
            }
        };
        Self { action, optional: optional == Some(true) }
    }
}

impl Recipe {
    pub fn read(folder: &Path, image: &Image, cpu: &CpuModel) -> Result<Self> {
        let name = image.name.clone();
        let file = File::read(folder, &image.name)?;
        let invalid = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("cannot use the image {name:?}: {why}"))
        };

        // A file's real path is the same however the folder was named, and in a jail as outside.
        let resolve = |path: PathBuf| {
            let path = folder.join(path);
            path.canonicalize().unwrap_or(path)
        };
        let source = BootSource {
            kernel: resolve(file.kernel.ok_or_else(|| invalid(&"it names no `kernel`"))?),
            initrd: file.initrd.map(resolve),
            command_line: file.boot_args.unwrap_or_else(|| BOOT_ARGS.into()),
        };
        let disk_mib = image.disk_mib.or(file.disk_mib);
        let (root, grows) = match file.rootfs.map(resolve) {
            Some(path) => root_drive(path, disk_mib).map(|(root, grows)| (Some(root), grows))?,
            None if disk_mib.is_some() => return Err(invalid(&"it has no root disk to resize")),
            None => (None, false),
        };
        let env = file.env.into_iter().flatten().filter_map(|(name, value)| Some((name, value?)));
        let defaults = Defaults { env: env.collect(), cwd: file.cwd, user: file.user };
        check_env(&defaults.env).map_err(|error| invalid(&error))?;
        let shared_image_bytes = root.as_ref().map_or(Ok(0), shared_bytes)?;
        let machine = MachineConfig {
            vcpus: image.vcpus.or(file.vcpus).unwrap_or(1),
            memory_mib: image.memory_mib.or(file.memory_mib).unwrap_or(MEMORY_MIB),
            shared_image_bytes,
            // They are ext4 too, which only a guest with such a root is known to read.
            spare_drives: if shared_image_bytes > 0 { SPARE_DRIVES } else { 0 },
            drives: root.into_iter().collect(),
            vsock_cid: Some(GUEST_CID),
            rng: true,
            interfaces: vec![InterfaceConfig::uplink()],
            defaults,
            ..MachineConfig::default()
        };
        machine.check()?;

        let warm: Vec<Warm> = file.warm.into_iter().flatten().map(Into::into).collect();
        let on = digest(&[&cpu.fingerprint()]);
        let disk = disk_mib.filter(|_| grows).map(|mib| format!("x{mib}")).unwrap_or_default();
        let family = format!("{name}-{}x{}{disk}-{}", machine.vcpus, machine.memory_mib, &on[..8]);
        let files = [&source.kernel].into_iter().chain(&source.initrd);
        let files = files.chain(machine.drives.iter().map(|drive| &drive.path));
        let is_public = |path: &PathBuf| path.metadata().is_ok_and(|file| file.mode() & 0o004 != 0);
        let public = files.clone().all(is_public);
        let files = files.map(|path| identify(path)).collect::<Result<Vec<_>>>()?.concat();
        let settings = (env!("CARGO_PKG_VERSION"), &source.command_line, &warm, &machine.defaults);
        let settings = format!("{settings:?} {:?} {}", machine.interfaces, machine.spare_drives);
        let version = digest(&[&files, settings.as_bytes()]);
        Ok(Self {
            name,
            source,
            machine,
            warm,
            grows,
            origin: file.source,
            command: [file.entrypoint, file.cmd].into_iter().flatten().flatten().collect(),
            family,
            version,
            public,
        })
    }
}

/// Also says whether it is larger than its file.
fn root_drive(path: PathBuf, disk_mib: Option<u64>) -> Result<(DriveConfig, bool)> {
    let mut drive =
        DriveConfig { id: "rootfs".into(), path, copy_on_write: true, ..DriveConfig::default() };
    let least = drive.open_file()?.1.div_ceil(1 << 20);
    let mib = disk_mib.unwrap_or(least);
    if !(least..=MAX_DISK_MIB).contains(&mib) {
        return Err(ErrorKind::BadRequest.because(format_args!(
            "a disk can only grow: this image's can have {least} to {MAX_DISK_MIB} MiB, not {mib}"
        )));
    }
    drive.grown_mib = disk_mib;
    Ok((drive, mib > least))
}

/// How much of it the guest is to read in place. The kernel can do that only with ext4.
fn shared_bytes(root: &DriveConfig) -> Result<u64> {
    const MAGIC: [u8; 2] = [0x53, 0xef];
    const MAGIC_OFFSET: u64 = 1080;
    let (file, bytes) = root.open_file()?;
    let mut magic = [0; 2];
    let is_ext4 = file.read_exact_at(&mut magic, MAGIC_OFFSET).is_ok() && magic == MAGIC;
    Ok(if is_ext4 { bytes.min(MAX_SHARED_BYTES) } else { 0 })
}

/// Hashing gigabytes at each start is too slow, so a file is known by its path, size and age.
fn identify(path: &Path) -> Result<Vec<u8>> {
    let refuse = |error| -> Error {
        ErrorKind::BadRequest.because(format_args!("cannot open {path:?}: {error}"))
    };
    let file = path.metadata().map_err(refuse)?;
    let stamp = format!("\0{} {}.{}\0", file.len(), file.mtime(), file.mtime_nsec());
    Ok([path.as_os_str().as_bytes(), stamp.as_bytes()].concat())
}

fn digest(parts: &[&[u8]]) -> String {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part)).finalize();
    hash[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}
