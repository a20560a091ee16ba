//! The name, labels and lifetime of a sandbox or snapshot.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, LeaseId, Result, SandboxId, SnapshotId};

const MAX_NAME: usize = 63;
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 4096;

/// The name, labels and lifetime of a sandbox or snapshot.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tags {
    /// Usable wherever its id is. A named snapshot stays until it is deleted, and each sandbox has
    /// names of its own for those.
    pub name: Option<String>,
    /// Up to 64, of 4 KiB in all. Coppice only keeps them.
    pub labels: BTreeMap<String, String>,
    /// It expires this long after it was made.
    pub ttl: Option<Duration>,
    /// A checkpoint stays at least as long as this [lease](crate::Lease), whatever its sandbox does.
    pub lease: Option<LeaseId>,
}

impl Tags {
    /// Just a name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(name) = &self.name {
            check_name(name)?;
        }
        check_labels(&self.labels)
    }

    /// When it ends, if it is made now. A lifetime too long to count never does.
    pub(crate) fn expiry(&self) -> Option<Instant> {
        Instant::now().checked_add(self.ttl?)
    }
}

pub(crate) fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    let bytes: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    if labels.len() > MAX_LABELS || bytes > MAX_LABEL_BYTES {
        return Err(ErrorKind::BadRequest.because(format_args!(
            "there can be at most {MAX_LABELS} labels, of {MAX_LABEL_BYTES} bytes in all"
        )));
    }
    Ok(())
}

/// A name is safe as a file name and in a URL, and cannot be taken for an id.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let valid = name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && !name.starts_with(SandboxId::PREFIX)
        && !name.starts_with(SnapshotId::PREFIX);
    if valid {
        return Ok(());
    }
    let shown: String = name.chars().take(2 * MAX_NAME).collect();
    Err(ErrorKind::BadRequest.because(format_args!(
        "{shown:?} cannot be a name: use up to {MAX_NAME} letters, digits, '_', '.' and '-', \
         starting with a letter or digit, and not with \"sb-\" or \"sn-\""
    )))
}

pub(crate) fn millis_until(expiry: Option<Instant>) -> Option<u64> {
    let left = expiry?.saturating_duration_since(Instant::now());
    Some(left.as_millis().try_into().unwrap_or(u64::MAX))
}
