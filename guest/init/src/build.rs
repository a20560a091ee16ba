//! The `build` commands, which carry out a Dockerfile's `COPY` and `RUN --mount` in any image.
//!
//! The guest is the build's own, so these follow links as `cp` would.

use std::fs::{self, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_accounts::Account;
use coppice_archive::{Ignore, Sources, tidy};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tar::{Archive, Entry, EntryType};

use crate::boot::SHIPPED_AT;
use crate::pipes::unbuffered;
use crate::sys;

/// Stands for what the archive says, in place of an owner or a mode.
const KEEP: &str = "-";

/// Runs the command with these words after `build`.
pub fn run(words: &[&str]) -> Result<()> {
    match *words {
        ["gather", exclude, ref patterns @ ..] => {
            let sources = Sources::new("/".as_ref(), Ignore::default())?;
            let patterns: Vec<_> = patterns.iter().map(|&pattern| pattern.into()).collect();
            let exclude = Ignore::new(exclude.lines());
            sources.gather(&sources.find(&patterns)?, &exclude, unbuffered(io::stdout())?)
        }
        ["install", destination, owner, mode] => {
            let owner = (owner != KEEP).then(|| Account::look_up(owner)).transpose()?;
            let owner = owner.map(|account| (account.uid, account.gid));
            let mode = (mode != KEEP).then(|| u32::from_str_radix(mode, 8)).transpose()?;
            Installer { owner, mode }.install(destination)
        }
        ["mount", source, target, access] => {
            mount(source.as_ref(), target.as_ref(), access == "rw")
        }
        ["unmount", target, created] => {
            unmount(target, UnmountFlags::DETACH)?;
            // What the command has put beside the mount stays.
            let is_created = |step: &&Path| !created.is_empty() && step.starts_with(created);
            for step in Path::new(target).ancestors().take_while(is_created) {
                let _ = fs::remove_dir(step).or_else(|_| fs::remove_file(step));
            }
            Ok(())
        }
        ["remove", folder] if !Path::new(folder).exists() => Ok(()),
        ["remove", folder] => Ok(fs::remove_dir_all(folder)?),
        ["begin"] => {
            // It is read-only, and steps such as `chown -R app /run` are common. An init may ship nothing.
            let _ = unmount(SHIPPED_AT, UnmountFlags::DETACH);
            Ok(())
        }
        ["kill"] => {
            sys::kill_all();
            Ok(())
        }
        _ => bail!("there is no such `build` command"),
    }
}

struct Installer {
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
}

impl Installer {
    /// Takes from stdin an archive such as `gather` makes.
    fn install(&self, destination: &str) -> Result<()> {
        let mut input = BufReader::with_capacity(64 << 10, unbuffered(io::stdin())?);
        let mut archive = Archive::new(&mut input);
        let mut entries = archive.entries()?;
        let mut first = entries.next().context("the archive is empty")??;
        let is_folder = destination.ends_with('/') || Path::new(destination).is_dir();
        if first.header().entry_type().is_dir() {
            self.make_folders(destination.as_ref())?;
            // A hard link's target is relative to this.
            std::env::set_current_dir(destination)?;
        } else {
            let inside = Path::new(destination).join(first.path()?);
            self.place(&mut first, if is_folder { &inside } else { destination.as_ref() })?;
        }
        for entry in entries {
            let mut entry = entry?;
            let path = tidy(&entry.path()?);
            if path != Path::new("") && entry.header().entry_type() != EntryType::XGlobalHeader {
                self.place(&mut entry, &path).with_context(|| format!("cannot write {path:?}"))?;
            }
        }
        Ok(io::copy(&mut input, &mut io::sink()).map(drop)?)
    }

    fn place(&self, entry: &mut Entry<impl Read>, path: &Path) -> Result<()> {
        let header = entry.header().clone();
        let kind = header.entry_type();
        self.make_folders(path.parent().unwrap_or(path))?;
        if !(kind.is_dir() && path.is_dir()) {
            // If this fails, so does what follows, and says why.
            let _ = fs::remove_file(path);
        } else if path.is_symlink() {
            return Ok(());
        }
        let special = |kind| {
            let major = header.device_major().ok().flatten().unwrap_or(0);
            let minor = header.device_minor().ok().flatten().unwrap_or(0);
            mknodat(CWD, path, kind, Mode::empty(), makedev(major, minor))
        };
        match kind {
            EntryType::Directory => fs::create_dir_all(path)?,
            EntryType::Char => special(FileType::CharacterDevice)?,
            EntryType::Block => special(FileType::BlockDevice)?,
            EntryType::Fifo => special(FileType::Fifo)?,
            EntryType::Link => {
                let original = entry.link_name()?.context("the link has no target")?;
                return Ok(fs::hard_link(tidy(&original), path)?);
            }
            _ => drop(entry.unpack(path)?),
        }
        let (uid, gid) = match self.owner {
            Some(owner) => owner,
            None => (header.uid()?.try_into()?, header.gid()?.try_into()?),
        };
        lchown(path, Some(uid), Some(gid))?;
        // After the owner, whose change clears a setuid bit.
        if !kind.is_symlink() {
            let mode = self.mode.map_or_else(|| header.mode(), Ok)?;
            fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))?;
        }
        Ok(())
    }

    fn make_folders(&self, folder: &Path) -> Result<()> {
        let (uid, gid) = self.owner.unzip();
        for folder in missing(folder) {
            let made = fs::create_dir(&folder).and_then(|()| lchown(&folder, uid, gid));
            made.with_context(|| format!("cannot create {folder:?}"))?;
        }
        Ok(())
    }
}

/// The steps of a path that do not exist, the outermost first.
fn missing(path: &Path) -> Vec<PathBuf> {
    let steps = path.ancestors().take_while(|step| *step != Path::new("") && !step.exists());
    let mut missing: Vec<_> = steps.map(Into::into).collect();
    missing.reverse();
    missing
}

/// Prints the part of `target` that it had to create, which is then to be removed.
fn mount(source: &Path, target: &Path, is_writable: bool) -> Result<()> {
    missing(target).first().into_iter().for_each(|created| print!("{}", created.display()));
    io::Write::flush(&mut io::stdout())?;
    fs::create_dir_all(if source.is_dir() { target } else { target.parent().unwrap_or(target) })?;
    if !target.exists() {
        fs::File::create(target)?;
    }
    mount_bind(source, target).with_context(|| format!("cannot mount on {target:?}"))?;
    if !is_writable {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}
