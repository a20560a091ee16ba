//! The shape of every file in a store: a header, tagged sections, and a table of them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::output::Output;
use super::remote::{Remote, Supplier};
use crate::descriptors::Held;
use crate::{Base, Error};

const MAGIC: [u8; 8] = *b"COPSTORE";
const VERSION: u32 = 1;
/// Every kind of section is at its first version.
const SECTION_VERSION: u32 = 1;
const MAX_SECTIONS: u32 = 256;
/// The largest section that is read whole: the chunk table of a TiB.
const MAX_SECTION: u64 = 256 << 20;
/// Only a stub has it.
pub(super) const ORIGIN: Tag = Tag(*b"orig", 0);
const LONGEST_ORIGIN: usize = 256;
const HEADER: u64 = size_of::<Header>() as u64;

/// A section's kind, and which of that kind it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub [u8; 4], pub u32);

impl std::fmt::Display for Tag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "section {} {}", self.0.escape_ascii(), self.1)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    sections: U32,
    file_bytes: U64,
    /// Of the fields above, and the table.
    crc: U32,
}

impl Header {
    fn checksum(&self, table: &[u8]) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&self.as_bytes()[..std::mem::offset_of!(Self, crc)]);
        crc.update(table);
        crc.finalize()
    }
}

/// Sections follow each other without gaps, so the table needs no offsets.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Section {
    kind: [u8; 4],
    number: U32,
    version: U32,
    crc: U32,
    bytes: U64,
}

/// Writes one file.
pub struct Writer<'a> {
    out: Output<'a>,
    path: &'a Path,
    table: Vec<Section>,
    /// The section under way.
    crc: crc32fast::Hasher,
    bytes: u64,
}

impl<'a> Writer<'a> {
    /// Errors name `path`, where the file is going to be.
    pub(super) fn new(file: &'a File, path: &'a Path) -> Result<Self, Error> {
        let mut out = Output::new(file);
        out.append(Header::new_zeroed().as_bytes()).map_err(Error::file("write", path))?;
        Ok(Self { out, path, table: Vec::new(), crc: crc32fast::Hasher::new(), bytes: 0 })
    }

    /// Adds a section that holds `value` as CBOR.
    pub fn encode(&mut self, tag: Tag, value: &impl Serialize) -> Result<(), Error> {
        let mut bytes = Vec::new();
        let encoded = ciborium::into_writer(value, &mut bytes).map_err(io::Error::other);
        encoded.map_err(Error::file("write", self.path))?;
        self.put(tag, &bytes)
    }

    /// Adds a section.
    pub fn put(&mut self, tag: Tag, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() as u64 > MAX_SECTION {
            return Err(Error::invalid(self.path, format!("its {tag} would be over 256 MiB")));
        }
        self.append(bytes).map(|()| self.end_section(tag))
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.crc.update(bytes);
        self.bytes += bytes.len() as u64;
        self.out.append(bytes).map_err(Error::file("write", self.path))
    }

    /// Adds a section as a hole, with the size and the checksum that it has in another file.
    pub(super) fn skip(&mut self, tag: Tag, (range, crc): (Range<u64>, u32)) -> Result<(), Error> {
        self.bytes = range.end - range.start;
        self.crc = crc32fast::Hasher::new_with_initial(crc);
        self.out.skip(self.bytes).map_err(Error::file("write", self.path))?;
        self.end_section(tag);
        Ok(())
    }

    pub(super) fn end_section(&mut self, Tag(kind, number): Tag) {
        let crc = std::mem::take(&mut self.crc).finalize().into();
        let bytes = std::mem::take(&mut self.bytes).into();
        let version = SECTION_VERSION.into();
        self.table.push(Section { kind, number: number.into(), version, crc, bytes });
    }

    /// Returns the file's size.
    pub(super) fn finish(mut self) -> Result<u64, Error> {
        let table = self.table.as_bytes();
        let sections: u64 = self.table.iter().map(|section| section.bytes.get()).sum();
        let mut header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            sections: (self.table.len() as u32).into(),
            file_bytes: (HEADER + sections + table.len() as u64).into(),
            crc: 0.into(),
        };
        header.crc = header.checksum(table).into();
        let written = self.out.append(table).and_then(|()| self.out.finish(header.as_bytes()));
        written.map_err(Error::file("write", self.path)).map(|()| header.file_bytes.get())
    }
}

/// An open file whose header and table are sound. Each section is checked as it is read.
pub struct Container {
    file: File,
    path: PathBuf,
    bytes: u64,
    table: Vec<Section>,
    /// Only a stub has one.
    pub(super) remote: Option<Remote>,
    _held: Held,
}

impl Container {
    /// Checks the magic, the version, the size and the table's checksum, in that order.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (file, bytes) = Base::open_seekable(path, false)?;
        let _held = Held::new(1);
        let mut this =
            Self { file, path: path.into(), bytes, table: Vec::new(), remote: None, _held };
        let mut header = Header::new_zeroed();
        if this.file.read_exact_at(header.as_mut_bytes(), 0).is_err() || header.magic != MAGIC {
            return Err(this.damaged("it does not start as a file of a Coppice store does"));
        }
        if header.version != VERSION {
            let why = format!("its format is version {}, and we read {VERSION}", header.version);
            return Err(Error::invalid(path, why));
        }
        if header.file_bytes != bytes {
            return Err(this.damaged(format!("it has {bytes} bytes, not {}", header.file_bytes)));
        }

        let count = header.sections.get().min(MAX_SECTIONS) as usize;
        let mut table = vec![Section::new_zeroed(); count];
        let start = bytes.saturating_sub(table.as_bytes().len() as u64);
        this.read_at(table.as_mut_bytes(), start)?;
        let end =
            table.iter().try_fold(HEADER, |end, section| end.checked_add(section.bytes.get()));
        if header.crc != header.checksum(table.as_bytes()) || end != Some(start) {
            return Err(this.damaged("the checksum of its table of sections is wrong"));
        }
        this.table = table;
        if this.tags().any(|tag| tag == ORIGIN) {
            let origin = String::from_utf8(this.get(ORIGIN)?).ok();
            let origin = origin.filter(|origin| origin.len() <= LONGEST_ORIGIN);
            let origin = origin.ok_or_else(|| this.damaged("its origin is malformed"))?;
            this.remote = Some(Remote { origin, supplier: None });
        }
        Ok(this)
    }

    /// Writes a new file outside a store, and does not sync it.
    pub fn create(
        path: &Path,
        fill: impl FnOnce(&mut Writer<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let file = File::create_new(path).map_err(Error::file("create", path))?;
        let mut writer = Writer::new(&file, path)?;
        fill(&mut writer)?;
        writer.finish().map(drop)
    }

    /// Where its chunks are, if it is a stub.
    pub fn origin(&self) -> Option<&str> {
        self.remote.as_ref().map(|remote| remote.origin.as_str())
    }

    /// The same file, whose chunks can be read even if it is a stub.
    pub fn supplied_by(mut self, supplier: Option<Arc<dyn Supplier>>) -> Self {
        if let Some(remote) = &mut self.remote {
            remote.supplier = supplier;
        }
        self
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn tags(&self) -> impl Iterator<Item = Tag> {
        self.table.iter().map(|section| Tag(section.kind, section.number.get()))
    }

    /// The file's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Reads a section, and checks it.
    pub fn get(&self, tag: Tag) -> Result<Vec<u8>, Error> {
        let (range, crc) = self.find(tag)?;
        if range.end - range.start > MAX_SECTION {
            return Err(self.damaged(format!("its {tag} is over 256 MiB")));
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_at(&mut bytes, range.start)?;
        if crc32fast::hash(&bytes) != crc {
            return Err(self.damaged(format!("the checksum of its {tag} is wrong")));
        }
        Ok(bytes)
    }

    /// As [`Self::get`], for a section of CBOR.
    pub fn decode<T: DeserializeOwned>(&self, tag: Tag) -> Result<T, Error> {
        ciborium::from_reader(self.get(tag)?.as_slice())
            .map_err(|error| self.damaged(format!("its {tag} is malformed: {error}")))
    }

    /// An error that names this file.
    pub fn damaged(&self, why: impl std::fmt::Display) -> Error {
        Error::Damaged { path: self.path.clone(), why: why.to_string() }
    }

    /// Where a section is, and its checksum.
    pub(super) fn find(&self, tag: Tag) -> Result<(Range<u64>, u32), Error> {
        let mut start = HEADER;
        for section in &self.table {
            let end = start + section.bytes.get();
            if Tag(section.kind, section.number.get()) != tag {
                start = end;
            } else if section.version == SECTION_VERSION {
                return Ok((start..end, section.crc.get()));
            } else {
                let why =
                    format!("its {tag} is of version {}, which we cannot read", section.version);
                return Err(Error::invalid(&self.path, why));
            }
        }
        Err(self.damaged(format!("it has no {tag}")))
    }

    pub(super) fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        self.file.read_exact_at(buf, offset).map_err(Error::file("read", &self.path))
    }
}
