//! Fetching the chunks of a [stub](super::write_stub).

use std::fmt::Debug;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Error;

/// How long the monitor itself waits for a chunk. A guest waits for as long as it takes.
const PATIENCE: Duration = Duration::from_secs(60);

/// Fetches parts of the files that stubs stand for.
pub trait Supplier: Debug + Send + Sync {
    /// Gives up after about a second. With `afresh`, no cached copy will do.
    fn read(&self, origin: &str, range: Range<u64>, afresh: bool) -> Option<Vec<u8>>;

    /// Says that these are about to be read, in this order.
    fn expect(&self, origin: &str, ranges: Vec<Range<u64>>);
}

/// Where a stub's chunks are.
pub(super) struct Remote {
    pub origin: String,
    pub supplier: Option<Arc<dyn Supplier>>,
}

impl Remote {
    /// The chunk with this hash.
    pub fn fetch(
        &self,
        stub: &Path,
        range: Range<u64>,
        hash: &[u8; blake3::OUT_LEN],
    ) -> Result<Vec<u8>, Error> {
        let Self { origin, supplier } = self;
        let supplier = supplier
            .as_ref()
            .ok_or_else(|| Error::invalid(stub, "its pages are only in a fleet's registry"))?;
        for afresh in [false, true] {
            let chunk = supplier.read(origin, range.clone(), afresh);
            let chunk = chunk.ok_or_else(|| Error::NotFetched { origin: origin.clone() })?;
            if blake3::hash(&chunk) == *hash {
                return Ok(chunk);
            }
        }
        let why = format!("the registry gives a wrong chunk at byte {} of {origin}", range.start);
        Err(Error::Damaged { path: stub.into(), why })
    }
}

/// Tries again while it is only a chunk that has not come.
pub(crate) fn patiently<T>(mut read: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let mut since = None;
    loop {
        match read() {
            Err(Error::NotFetched { .. })
                if since.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {}
            done => return done,
        }
    }
}
