//! An image: the file that says what to boot and how to warm it up.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coppice_snapshot::Base;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Image;
use crate::boot::BootSource;
use crate::error::{Error, ErrorKind, Result};
use crate::kvm::CpuModel;
use crate::machine::{DriveConfig, MachineConfig};
use crate::sandbox::check_name;

const MAX_FILE: u64 = 1 << 20;
/// A panic reboots at once, which is how the monitor learns of it. The rest keeps an idle guest from
/// dirtying pages: no watchdog on the TSC, no compaction ahead of need, free lists of a fixed size.
/// And per-CPU memory grows in small steps, or a call's cgroup could cost 4 MiB.
const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 pci=off tsc=nowatchdog percpu_alloc=page \
    sysctl.vm.compaction_proactiveness=0 sysctl.vm.percpu_pagelist_high_fraction=256";
const MEMORY_MIB: u64 = 512;
const GUEST_CID: u32 = 3;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    kernel: PathBuf,
    initrd: Option<PathBuf>,
    rootfs: Option<PathBuf>,
    boot_args: Option<String>,
    vcpus: Option<u32>,
    memory_mib: Option<u64>,
    warm: Option<Vec<Vec<String>>>,
}

/// An image in one machine shape.
pub struct Recipe {
    pub name: String,
    pub source: BootSource,
    pub machine: MachineConfig,
    pub warm: Vec<Vec<String>>,
    /// Names the image and shape. Only the newest golden snapshot of each is kept.
    pub family: String,
    /// Changes with anything that would make the golden snapshot differ.
    pub version: String,
    /// Anyone may read its files, and so its golden snapshot.
    pub public: bool,
}

impl Recipe {
    pub fn read(folder: &Path, image: &Image, cpu: &CpuModel) -> Result<Self> {
        let name = image.name.clone();
        check_name(&name)?;
        let path = folder.join(format!("{name}.json"));
        if !path.exists() {
            return Err(ErrorKind::NotFound
                .because(format_args!("there is no image {name:?}: {path:?} is missing")));
        }
        let invalid = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("cannot use the image {path:?}: {why}"))
        };
        let (mut text, (opened, size)) = (Vec::new(), Base::open_seekable(&path, false)?);
        if size > MAX_FILE {
            return Err(invalid(&"it is over 1 MiB"));
        }
        opened.take(MAX_FILE).read_to_end(&mut text).map_err(|error| invalid(&error))?;
        let file: File = crate::json::parse(&text).map_err(|error| invalid(&error))?;

        // A file's real path is the same however the folder was named, and in a jail as outside.
        let resolve = |path: PathBuf| {
            let path = folder.join(path);
            path.canonicalize().unwrap_or(path)
        };
        let source = BootSource {
            kernel: resolve(file.kernel),
            initrd: file.initrd.map(resolve),
            command_line: file.boot_args.unwrap_or_else(|| BOOT_ARGS.into()),
        };
        let root = file.rootfs.map(resolve).map(|path| DriveConfig {
            id: "rootfs".into(),
            path,
            copy_on_write: true,
            ..DriveConfig::default()
        });
        let machine = MachineConfig {
            vcpus: image.vcpus.or(file.vcpus).unwrap_or(1),
            memory_mib: image.memory_mib.or(file.memory_mib).unwrap_or(MEMORY_MIB),
            drives: root.into_iter().collect(),
            vsock_cid: Some(GUEST_CID),
            rng: true,
            ..MachineConfig::default()
        };
        machine.check()?;

        let warm = file.warm.unwrap_or_default();
        let on = digest(&[&cpu.fingerprint()]);
        let family = format!("{name}-{}x{}-{}", machine.vcpus, machine.memory_mib, &on[..8]);
        let files = [&source.kernel].into_iter().chain(&source.initrd);
        let files = files.chain(machine.drives.iter().map(|drive| &drive.path));
        let is_public = |path: &PathBuf| path.metadata().is_ok_and(|file| file.mode() & 0o004 != 0);
        let public = files.clone().all(is_public);
        let files = files.map(|path| identify(path)).collect::<Result<Vec<_>>>()?.concat();
        let settings = format!("{} {:?} {warm:?}", env!("CARGO_PKG_VERSION"), source.command_line);
        let version = digest(&[&files, settings.as_bytes()]);
        Ok(Self { name, source, machine, warm, family, version, public })
    }
}

impl super::Shared {
    /// The root disks of all images.
    pub fn root_disks(&self) -> impl Iterator<Item = PathBuf> {
        let entries = std::fs::read_dir(&self.images).into_iter().flatten().flatten();
        entries.filter_map(|entry| {
            let image = Image::named(entry.file_name().to_str()?.strip_suffix(".json")?);
            Some(
                Recipe::read(&self.images, &image, &self.host.cpu).ok()?.machine.drives.pop()?.path,
            )
        })
    }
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
