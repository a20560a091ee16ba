//! Bytes that are known by their SHA-256.

use std::fmt;
use std::io::{self, Read, Write};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// The most that a manifest, or other JSON from elsewhere, may take. Registries have this limit.
pub const MAX_DOCUMENT: u64 = 4 << 20;

/// `sha256:` and 64 hex digits, so it is safe in a path or an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    /// Its 64 digits.
    pub fn hex(&self) -> &str {
        self.0.trim_start_matches("sha256:")
    }

    fn of(hash: Sha256) -> Self {
        Self(format!("sha256:{:x}", hash.finalize()))
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let valid = text.strip_prefix("sha256:").is_some_and(|hex| is_hex(hex, 64));
        valid.then_some(Self(text)).ok_or("a digest is sha256: and 64 lower-case hex digits")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Whether `text` is that many lower-case hex digits.
pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A place that has blobs.
pub trait Blobs {
    /// Gives `read` a blob, afresh if the transfer breaks, and fails if it was not that blob.
    fn get<T>(&mut self, blob: &Blob, read: impl FnMut(&mut dyn Read) -> Result<T>) -> Result<T>;

    /// A manifest that an index lists. A registry keeps those apart.
    fn listed(&mut self, blob: &Blob) -> Result<Vec<u8>> {
        self.get(blob, |from| read_document(from))
    }
}

/// What some bytes must be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    /// Their hash.
    pub digest: Digest,
    /// How many there are.
    pub size: u64,
}

impl Blob {
    /// Describes these bytes.
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(Sha256::new_with_prefix(bytes)), size: bytes.len() as u64 }
    }

    /// Lets `write` write to `to`, and says what it wrote.
    pub fn write(to: impl Write, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        let mut to = Hashed::new(to);
        write(&mut to)?;
        Ok(to.blob())
    }

    /// Lets `read` read no more than this blob from `from`, and fails if the bytes were others.
    pub fn read<T>(
        &self,
        from: impl Read,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let mut from = Hashed::new(from.take(self.size));
        let outcome = read(&mut from)?;
        io::copy(&mut from, &mut io::sink())?;
        ensure!(from.blob() == *self, "{} is damaged: it does not match its digest", self.digest);
        Ok(outcome)
    }
}

/// Reads a small document to its end.
pub fn read_document(from: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT, "it is over {} MiB", MAX_DOCUMENT >> 20);
    Ok(bytes)
}

pub struct Hashed<T> {
    inner: T,
    hash: Sha256,
    size: u64,
}

impl<T> Hashed<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hash: Sha256::new(), size: 0 }
    }

    fn add(&mut self, bytes: &[u8]) -> usize {
        self.hash.update(bytes);
        self.size += bytes.len() as u64;
        bytes.len()
    }

    pub fn blob(self) -> Blob {
        Blob { digest: Digest::of(self.hash), size: self.size }
    }
}

impl<T: Read> Read for Hashed<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        Ok(self.add(&buffer[..length]))
    }
}

impl<T: Write> Write for Hashed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        Ok(self.add(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
