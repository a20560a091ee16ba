//! The folder that a Dockerfile copies from. Each copy is read once, into a bundle, so what a step's key
//! covers is what the step gets.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use coppice_archive::{Ignore, Sources, open_regular, top_folder};
use coppice_rootfs::{decompress, read_document};
use sha2::{Digest, Sha256};

use super::stage::Bundle;

/// Where a tar header says that it is one.
const MAGIC: std::ops::Range<usize> = 257..262;
/// The most that an archive may unpack to.
const LARGEST_ARCHIVE: u64 = 64 << 30;

pub struct Context {
    sources: Sources,
    /// Where bundles go, since the temporary folder may be in RAM.
    scratch: PathBuf,
}

pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_document(open_regular(path)?)?).context("it is not UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

impl Context {
    pub fn new(folder: &Path, dockerfile: &Path, scratch: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "the context {folder:?} is no folder");
        let candidates =
            [dockerfile.with_added_extension("dockerignore"), folder.join(".dockerignore")];
        let read =
            |path: &PathBuf| read_text(path).with_context(|| format!("cannot read {path:?}"));
        let ignore = candidates.iter().find(|path| path.exists()).map(read).transpose()?;
        let sources = Sources::new(folder, Ignore::new(ignore.unwrap_or_default().lines()))?;
        Ok(Self { sources, scratch: scratch.into() })
    }

    pub fn copy(&self, patterns: &[String], exclude: &[String]) -> Result<Bundle> {
        self.gather(&self.sources.find(patterns)?, exclude)
    }

    /// As `ADD` has it: bundles in order, each with whether it is what an archive holds.
    pub fn add(&self, patterns: &[String], exclude: &[String]) -> Result<Vec<(Bundle, bool)>> {
        let mut bundles = Vec::new();
        let mut plain = Vec::new();
        for found in self.sources.find(patterns)? {
            let Some(archive) = open_archive(&found.1)? else {
                plain.push(found);
                continue;
            };
            if !plain.is_empty() {
                bundles.push((self.gather(&std::mem::take(&mut plain), exclude)?, false));
            }
            bundles.push((self.unpacked(archive)?, true));
        }
        if !plain.is_empty() {
            bundles.push((self.gather(&plain, exclude)?, false));
        }
        Ok(bundles)
    }

    /// One file with this text.
    pub fn document(&self, name: &str, text: &str) -> Result<Bundle> {
        self.bundle(|file| write_document(name, text, file))
    }

    fn gather(&self, found: &[(PathBuf, PathBuf)], exclude: &[String]) -> Result<Bundle> {
        let exclude = Ignore::new(exclude.iter().map(String::as_str));
        self.bundle(|file| self.sources.gather(found, &exclude, file))
    }

    fn unpacked(&self, archive: impl Read) -> Result<Bundle> {
        let mut hasher = Sha256::new();
        let mut file = tempfile::tempfile_in(&self.scratch)?;
        file.write_all(&top_folder())?;
        let len = io::copy(&mut archive.take(LARGEST_ARCHIVE), &mut file)?;
        ensure!(len < LARGEST_ARCHIVE, "the archive unpacks to over 64 GiB");
        file.rewind()?;
        io::copy(&mut file, &mut hasher)?;
        Ok(Bundle { file, digest: format!("{:x}", hasher.finalize()) })
    }

    /// Its digest leaves out times and owners, which a fresh checkout changes.
    fn bundle(&self, write: impl FnOnce(&File) -> Result<()>) -> Result<Bundle> {
        let mut file = tempfile::tempfile_in(&self.scratch)?;
        write(&file)?;
        file.rewind()?;
        let mut hasher = Sha256::new();
        for entry in tar::Archive::new(BufReader::new(&file)).entries()? {
            let mut entry = entry?;
            let header = entry.header();
            let facts = (entry.path()?, header.entry_type(), header.mode()?, entry.link_name()?);
            hasher.update(format!("{facts:?} {}\n", entry.size()));
            io::copy(&mut entry, &mut hasher)?;
        }
        Ok(Bundle { file, digest: format!("{:x}", hasher.finalize()) })
    }
}

/// An archive of one file, which is root's.
pub fn write_document(name: &str, text: &str, out: impl Write) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(text.len() as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(std::time::UNIX_EPOCH.elapsed()?.as_secs());
    let mut archive = tar::Builder::new(out);
    archive.append_data(&mut header, name, text.as_bytes())?;
    Ok(archive.finish()?)
}

/// What an upload holds, as an archive whose destination is a folder. Only a guest reads its entries.
pub fn write_upload(mut upload: &File, out: &mut dyn Write) -> Result<()> {
    upload.rewind()?;
    out.write_all(&top_folder())?;
    let len = io::copy(&mut decompress(upload)?.take(LARGEST_ARCHIVE), out)?;
    ensure!(len < LARGEST_ARCHIVE, "the archive unpacks to over 64 GiB");
    Ok(())
}

/// The tar stream in a file, if it has one.
fn open_archive(path: &Path) -> Result<Option<impl Read + use<>>> {
    let Ok(file) = open_regular(path) else { return Ok(None) };
    let name = path.to_string_lossy().to_ascii_lowercase();
    ensure!(
        ![".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz"].iter().any(|end| name.ends_with(end)),
        "unpacking xz or bzip2 is not supported: COPY {path:?}, and RUN tar"
    );
    let Ok(mut stream) = decompress(file) else { return Ok(None) };
    let mut header = [0; 512];
    let is_tar = stream.read_exact(&mut header).is_ok() && header[MAGIC] == *b"ustar";
    Ok(is_tar.then(|| io::Cursor::new(header).chain(stream)))
}
