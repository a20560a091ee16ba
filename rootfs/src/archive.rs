//! Images in local files: an OCI layout or what `docker save` wrote, as a folder or a tar archive.
//!
//! Nothing is extracted. Members are found by name and read in place.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Take, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::blob::{Blob, Blobs, Digest, is_hex, read_document};
use crate::image::{self, Descriptor, Document, Image};
use crate::member::{Kind, Member, padding};
use crate::stream::{Compression, MAGIC, counted, decompress, limited};
use crate::{shown, tree};

const INDEX: &str = "index.json";
const SAVED: &str = "manifest.json";
const MAX_MEMBERS: usize = 100_000;
/// Members with longer names or targets are no part of an image.
const LONGEST_NAME: usize = 512;
const MAX_LINKS: usize = 8;

/// An open folder or archive of images.
pub struct Archive {
    files: Files,
    /// The layers of `docker save`, which have no digest but their diff_id.
    saved: HashMap<Digest, String>,
}

enum Files {
    Folder(PathBuf),
    Tar(File, HashMap<Vec<u8>, Place>),
}

enum Place {
    At {
        start: u64,
        size: u64,
    },
    /// `docker save` keeps a repeated layer once.
    Link(Vec<u8>),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Archive {
    /// The images in a folder.
    pub fn folder(path: &Path) -> Self {
        Self { files: Files::Folder(path.into()), saved: HashMap::new() }
    }

    /// The images in a tar archive. If that is compressed or a pipe, up to `limit` bytes are first
    /// copied to a nameless file in `scratch`, while `progress` hears how many have been read.
    pub fn tar(mut file: File, scratch: &Path, limit: u64, progress: impl Fn(u64)) -> Result<Self> {
        let mut start = [0; MAGIC];
        let in_place = file.metadata()?.is_file()
            && file.read_exact_at(&mut start, 0).is_ok()
            && Compression::of(&start).is_none();
        if !in_place {
            let copy = tempfile::tempfile_in(scratch);
            let copy = copy.with_context(|| format!("cannot write in {scratch:?}"))?;
            let from = counted(file, |total| {
                progress(total);
                Ok(())
            });
            let mut to = BufWriter::with_capacity(1 << 20, &copy);
            io::copy(&mut limited(decompress(from)?, 0, limit), &mut to)?;
            to.flush()?;
            drop(to);
            file = copy;
        }
        let members = scan(&file)?;
        Ok(Self { files: Files::Tar(file, members), saved: HashMap::new() })
    }

    /// The image called `wanted`, or the only one, and the name that it has here.
    pub fn image(&mut self, wanted: Option<&str>) -> Result<(Image, Option<String>)> {
        match (self.has(SAVED), self.has(INDEX)) {
            (true, false) => self.saved_image(wanted),
            // Docker writes both. Some versions get the index wrong, but only it has every platform.
            (true, true) => {
                self.saved_image(wanted).or_else(|error| self.listed_image(wanted).or(Err(error)))
            }
            (false, true) => self.listed_image(wanted),
            (false, false) => bail!(
                "it has no {INDEX} or {SAVED}, so it is no OCI layout and not from `docker save`"
            ),
        }
    }

    fn listed_image(&mut self, wanted: Option<&str>) -> Result<(Image, Option<String>)> {
        let index: Document = image::parse(&self.document(INDEX)?).context(INDEX)?;
        let mut listed = index.manifests.unwrap_or_default();
        listed.retain(Descriptor::is_manifest);
        let names = |listed: &Descriptor| match (listed.names(), &listed.platform) {
            // With no name and no platform, nothing says that two are the same image.
            (names, None) if names.is_empty() => vec![listed.blob.digest.to_string()],
            (names, _) => names,
        };
        let chosen = choose(&listed, names, wanted)?;
        let manifest = self.listed(image::for_platform(&chosen)?).context("its manifest")?;
        Ok((Image::resolve(self, &manifest)?, chosen[0].names().into_iter().next()))
    }

    fn saved_image(&mut self, wanted: Option<&str>) -> Result<(Image, Option<String>)> {
        let listed: Vec<Saved> = image::parse(&self.document(SAVED)?).context(SAVED)?;
        let tags = |saved: &Saved| saved.repo_tags.clone().unwrap_or_default();
        let names = |saved: &Saved| [tags(saved), vec![saved.config.clone()]].concat();
        let saved = choose(&listed, names, wanted)?[0];
        let config = self.document(&saved.config)?;
        let claimed = saved.config.trim_end_matches(".json").rsplit(['/', ':']).next();
        let intact =
            claimed.is_none_or(|hex| !is_hex(hex, 64) || hex == Blob::of(&config).digest.hex());
        ensure!(intact, "its config is damaged: it does not match its digest");

        let layers = saved.layers.as_deref().unwrap_or_default();
        let mut found = HashMap::new();
        let image = Image::new(&config, layers.len(), |index, diff_id| {
            found.insert(diff_id.clone(), layers[index].clone());
            Ok(Blob { digest: diff_id.clone(), size: self.open(&layers[index])?.limit() })
        })?;
        self.saved = found;
        let tag =
            tags(saved).into_iter().find(|tag| wanted.is_none_or(|name| is_called(tag, name)));
        Ok((image, tag))
    }

    fn has(&self, name: &str) -> bool {
        match &self.files {
            Files::Folder(folder) => folder.join(name).exists(),
            Files::Tar(_, members) => members.contains_key(name.as_bytes()),
        }
    }

    fn document(&self, name: &str) -> Result<Vec<u8>> {
        read_document(self.open(name)?).with_context(|| shown(name.as_bytes()))
    }

    /// In an archive, only one may be read at a time.
    fn open(&self, name: &str) -> Result<Take<File>> {
        let open = || {
            let mut name = tidy(name.as_bytes());
            let (file, members) = match &self.files {
                Files::Folder(folder) => {
                    let path = folder.join(OsStr::from_bytes(&name));
                    let found = path.metadata()?;
                    ensure!(found.is_file(), "it is not a regular file");
                    return Ok(File::open(path)?.take(found.len()));
                }
                Files::Tar(file, members) => (file, members),
            };
            for _ in 0..MAX_LINKS {
                match members.get(&name).context("it is missing")? {
                    Place::Link(target) => name.clone_from(target),
                    &Place::At { start, size } => {
                        let mut file = file.try_clone()?;
                        file.seek(SeekFrom::Start(start))?;
                        return Ok(file.take(size));
                    }
                }
            }
            bail!("it is a loop of links")
        };
        open().with_context(|| shown(name.as_bytes()))
    }
}

impl Blobs for Archive {
    fn get<T>(
        &mut self,
        blob: &Blob,
        mut read: impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        match self.saved.get(&blob.digest) {
            // It may be compressed, so its diff_id is checked only as it is unpacked.
            Some(name) => read(&mut self.open(name)?),
            None => blob.read(self.open(&format!("blobs/sha256/{}", blob.digest.hex()))?, read),
        }
    }
}

/// The entries of one image, of which there may be one for each platform.
fn choose<'a, T>(
    listed: &'a [T],
    names: impl Fn(&T) -> Vec<String>,
    wanted: Option<&str>,
) -> Result<Vec<&'a T>> {
    let is_wanted = |entry: &&T| {
        wanted.is_none_or(|wanted| names(entry).iter().any(|name| is_called(name, wanted)))
    };
    let first_name = |entry: &T| format!("{:.200}", names(entry).first().map_or("", |name| name));
    let mut chosen: Vec<_> = listed.iter().filter(is_wanted).collect();
    let is_exact = |entry: &&T| names(entry).iter().any(|name| Some(&**name) == wanted);
    if chosen.iter().any(is_exact) {
        chosen.retain(is_exact);
    }
    if chosen.iter().map(|entry| first_name(entry)).collect::<BTreeSet<_>>().len() == 1 {
        return Ok(chosen);
    }
    let all: BTreeSet<_> = listed.iter().take(50).map(first_name).collect();
    match wanted {
        _ if all.is_empty() => bail!("it holds no image"),
        Some(wanted) if chosen.is_empty() => bail!("it has no image {wanted:?}, only {all:?}"),
        _ => bail!("it holds several images, so name one with --ref: {all:?}"),
    }
}

/// As in Docker, a name can leave out its registry, and the tag `latest`.
fn is_called(name: &str, wanted: &str) -> bool {
    let ends_in_wanted = |name: &str| {
        name.strip_suffix(wanted).is_some_and(|start| start.is_empty() || start.ends_with('/'))
    };
    ends_in_wanted(name) || name.strip_suffix(":latest").is_some_and(ends_in_wanted)
}

fn tidy(path: &[u8]) -> Vec<u8> {
    tree::steps(path).join(&b'/')
}

fn scan(mut file: &File) -> Result<HashMap<Vec<u8>, Place>> {
    let length = file.metadata()?.len();
    let mut members = HashMap::new();
    file.rewind()?;
    for _ in 0..MAX_MEMBERS {
        let Some(Member { path, kind, stored, .. }) = Member::read(&mut file)? else {
            return Ok(members);
        };
        let start = file.stream_position()?;
        ensure!(stored <= length.saturating_sub(start), "it is cut short, in {}", shown(&path));
        file.seek(SeekFrom::Start(start + stored + padding(stored)))?;
        let place = match kind {
            Kind::File { size, .. } if size == stored => Place::At { start, size },
            Kind::HardLink(target) => Place::Link(tidy(&target)),
            Kind::Symlink(target) => Place::Link(tidy(&[&path[..], b"/../", &target].concat())),
            _ => continue,
        };
        let target = if let Place::Link(target) = &place { target.len() } else { 0 };
        if path.len().max(target) <= LONGEST_NAME {
            members.insert(tidy(&path), place);
        }
    }
    bail!("it has over {MAX_MEMBERS} members, so it is no OCI layout and not from `docker save`")
}
