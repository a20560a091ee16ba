//! The members of a tar archive, in its ustar, GNU and PAX forms.
//!
//! The `tar` crate's reader splits PAX records at each newline, which a file capability or an ACL
//! may hold, and knows no PAX sparse file. So only its header layouts are used.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::shown;
use crate::stream::skip;

const BLOCK: u64 = 512;
/// The most that a long name or a set of PAX records may take.
const MAX_EXTENSION: u64 = 1 << 20;
/// The most offsets and lengths in a sparse file's map.
const MAX_MAP: usize = 1 << 21;
const CUT: &str = "it is cut short";

pub struct Member {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
    /// How many bytes of contents follow, before their [`padding`].
    pub stored: u64,
}

pub enum Kind {
    /// The stored bytes fill `pieces`, which ascend. The rest is zeros.
    File {
        size: u64,
        pieces: Vec<Range<u64>>,
    },
    Folder,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Special(Special),
}

/// A device has its major and minor numbers.
#[derive(Clone, Copy)]
pub enum Special {
    CharacterDevice(u32, u32),
    BlockDevice(u32, u32),
    Pipe,
}

#[derive(Default)]
pub struct Attributes {
    /// Without the file's type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Since 1970.
    pub modified: Duration,
    pub extended: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub fn padding(stored: u64) -> u64 {
    stored.wrapping_neg() % BLOCK
}

impl Member {
    /// Reads the headers of the next member, and leaves `from` at its contents.
    pub fn read(from: &mut impl Read) -> Result<Option<Self>> {
        let mut records = Records::default();
        let mut long_name = None;
        let mut long_link = None;
        while let Some(header) = read_header(from)? {
            let without_nul = |text: Vec<u8>| text.split(|&byte| byte == 0).next().map(Vec::from);
            match header.as_old().linkflag[0] {
                b'x' => records = Records::parse(&read_extension(from, &header)?)?,
                b'L' => long_name = without_nul(read_extension(from, &header)?),
                b'K' => long_link = without_nul(read_extension(from, &header)?),
                // Container runtimes ignore global records too.
                b'g' => drop(read_extension(from, &header)?),
                _ => {
                    let path = records.get("GNU.sparse.name").or(records.get("path"));
                    let path = path.map(Vec::from).or(long_name);
                    let path = path.unwrap_or_else(|| header.path_bytes().into());
                    let link = records.get("linkpath").map(Vec::from).or(long_link);
                    let link = link.or(header.link_name_bytes().map(Vec::from)).unwrap_or_default();
                    let member = Self::new(&header, &records, path.clone(), link, from);
                    return member.with_context(|| shown(&path)).map(Some);
                }
            }
        }
        Ok(None)
    }

    fn new(
        header: &Header,
        records: &Records,
        path: Vec<u8>,
        link: Vec<u8>,
        from: &mut impl Read,
    ) -> Result<Self> {
        let fields = header.as_old();
        let either = |key, field: &[u8]| records.get(key).map_or_else(|| number(field), decimal);
        let id = |key, field: &[u8]| {
            let id = u32::try_from(either(key, field)?).ok().filter(|&id| id != u32::MAX);
            id.with_context(|| format!("its {key} is too large"))
        };
        // A time before 1970, or one that makes no sense, is no reason to refuse an image.
        let modified = records.get("mtime").map(time);
        let modified = modified.unwrap_or_else(|| number(&fields.mtime).map(Duration::from_secs));
        let attributes = Attributes {
            mode: (number(&fields.mode)? & 0o7777) as u16,
            uid: id("uid", &fields.uid)?,
            gid: id("gid", &fields.gid)?,
            modified: modified.unwrap_or_default(),
            extended: records.extended_attributes(),
        };
        let flag = fields.linkflag[0];
        let has_contents = !(b'1'..=b'6').contains(&flag);
        let mut stored = if has_contents { either("size", &fields.size)? } else { 0 };
        let kind = match flag {
            0 | b'0' if path.ends_with(b"/") => Kind::Folder,
            0 | b'0' | b'7' | b'S' => file(header, records, &mut stored, from)?,
            b'1' => Kind::HardLink(link),
            b'2' => Kind::Symlink(link),
            b'3' => Kind::Special(device(header, Special::CharacterDevice)?),
            b'4' => Kind::Special(device(header, Special::BlockDevice)?),
            b'5' => Kind::Folder,
            b'6' => Kind::Special(Special::Pipe),
            _ => bail!("it is of the unknown type {}", shown(&[flag])),
        };
        Ok(Self { path, kind, attributes, stored })
    }
}

/// An archive may end with no blocks of zeros.
fn read_header(from: &mut impl Read) -> Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK as usize);
    from.take(BLOCK).read_to_end(&mut block)?;
    if block.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    const WRONG: &str = "it is cut short, damaged, or not a tar archive (plain, gzip or zstd)";
    ensure!(block.len() as u64 == BLOCK, WRONG);
    let header = Header::from_byte_slice(&block).clone();
    let mut sound = header.clone();
    sound.set_cksum();
    ensure!(header.cksum().ok() == sound.cksum().ok(), WRONG);
    Ok(Some(header))
}

fn read_extension(from: &mut impl Read, header: &Header) -> Result<Vec<u8>> {
    let size = number(&header.as_old().size)?;
    ensure!(size <= MAX_EXTENSION, "a member's header is over {} MiB", MAX_EXTENSION >> 20);
    let mut bytes = vec![0; size as usize];
    from.read_exact(&mut bytes).context(CUT)?;
    ensure!(skip(from, padding(size))?, CUT);
    Ok(bytes)
}

fn device(header: &Header, kind: fn(u32, u32) -> Special) -> Result<Special> {
    let numbers = header.device_major()?.zip(header.device_minor()?);
    let numbers = numbers.filter(|&(major, minor)| major < 1 << 12 && minor < 1 << 20);
    let (major, minor) = numbers.context("Linux has no such device number")?;
    Ok(kind(major, minor))
}

/// Finds where a file's stored bytes belong. GNU tar has four ways to say so of a sparse one.
fn file(
    header: &Header,
    records: &Records,
    stored: &mut u64,
    from: &mut impl Read,
) -> Result<Kind> {
    let recorded = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size"));
    let (size, map) = match (recorded.map(decimal).transpose()?, header.as_gnu()) {
        (_, Some(gnu)) if header.entry_type().is_gnu_sparse() => {
            (gnu.real_size()?, map_in_headers(&gnu.sparse, gnu.is_extended(), from)?)
        }
        (Some(size), _) if records.get("GNU.sparse.major") == Some(b"1") => {
            (size, map_in_contents(stored, from)?)
        }
        (Some(size), _) => (size, records.sparse_map()?),
        (None, _) => (*stored, vec![0, *stored]),
    };
    let mut pieces = Vec::new();
    let mut end = 0;
    let mut total = 0;
    for &[start, length] in map.as_chunks().0 {
        ensure!((end..=size).contains(&start) && length <= size - start, "its map is out of order");
        end = start + length;
        total += length;
        pieces.push(start..end);
    }
    ensure!(total == *stored, "its map does not match its size");
    Ok(Kind::File { size, pieces })
}

fn map_in_headers(
    first: &[GnuSparseHeader],
    mut more: bool,
    from: &mut impl Read,
) -> Result<Vec<u64>> {
    let mut map = Vec::new();
    let mut add = |pieces: &[GnuSparseHeader]| {
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            map.extend([piece.offset()?, piece.length()?]);
        }
        ensure!(map.len() <= MAX_MAP, "its map is too long");
        Ok(())
    };
    add(first)?;
    while more {
        let mut header = GnuExtSparseHeader::new();
        from.read_exact(header.as_mut_bytes()).context(CUT)?;
        add(&header.sparse)?;
        more = header.is_extended();
    }
    Ok(map)
}

/// Lines of decimal digits, in whole blocks: a count, then that many offsets and lengths.
fn map_in_contents(stored: &mut u64, from: &mut impl Read) -> Result<Vec<u64>> {
    let mut numbers = Vec::<u64>::new();
    let mut line = Vec::new();
    loop {
        let mut block = [0; BLOCK as usize];
        *stored = stored.checked_sub(BLOCK).context("its map is longer than it is")?;
        from.read_exact(&mut block).context(CUT)?;
        for byte in block {
            ensure!(line.len() <= 20 && numbers.len() <= MAX_MAP, "its map is too long");
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&std::mem::take(&mut line))?);
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

/// A member's PAX records, in their order.
#[derive(Default)]
struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Each is `LENGTH KEY=VALUE` and a newline, where the length counts all of that.
    fn parse(mut text: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !text.is_empty() {
            let mut next = || {
                let (digits, _) = split_at_byte(text, b' ')?;
                let (record, rest) = text.split_at_checked(decimal(digits).ok()? as usize)?;
                text = rest;
                split_at_byte(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
            };
            let (key, value) = next().context("a PAX record is malformed")?;
            records.push((key.into(), value.into()));
        }
        Ok(Self(records))
    }

    /// The last of a key counts, and an empty one is like none.
    fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(found, _)| found == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    fn extended_attributes(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        let named = |(key, value): &(Vec<u8>, Vec<u8>)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.into(), value.clone()))
        };
        self.0.iter().filter_map(named).collect()
    }

    fn sparse_map(&self) -> Result<Vec<u64>> {
        if let Some(map) = self.get("GNU.sparse.map") {
            return map.split(|&byte| byte == b',').map(decimal).collect();
        }
        let in_map = |key: &[u8]| key == b"GNU.sparse.offset" || key == b"GNU.sparse.numbytes";
        self.0.iter().filter(|(key, _)| in_map(key)).map(|(_, value)| decimal(value)).collect()
    }
}

fn split_at_byte(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

fn decimal(text: &[u8]) -> Result<u64> {
    let parsed = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    parsed.with_context(|| format!("{} is not a number", shown(text)))
}

/// Seconds, perhaps with a fraction.
fn time(text: &[u8]) -> Result<Duration> {
    let (seconds, fraction) = split_at_byte(text, b'.').unwrap_or((text, b""));
    let nanoseconds: Vec<_> = fraction.iter().chain(&[b'0'; 9]).take(9).copied().collect();
    Ok(Duration::new(decimal(seconds)?, decimal(&nanoseconds)? as u32))
}

/// A header's field: octal, blank for zero, or in base 256 after a set top bit.
fn number(field: &[u8]) -> Result<u64> {
    let parsed = match field {
        [0x80, digits @ ..] => digits
            .iter()
            .try_fold(0, |sum: u64, &digit| Some(sum.checked_mul(256)? | u64::from(digit))),
        _ => str::from_utf8(field).ok().and_then(|text| match text.trim_matches([' ', '\0']) {
            "" => Some(0),
            digits => u64::from_str_radix(digits, 8).ok(),
        }),
    };
    parsed.with_context(|| format!("{} is not a number", shown(field)))
}
