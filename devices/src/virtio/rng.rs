//! The entropy device.

use super::queue::Request;
use crate::{Fault, random};

/// The most bytes for one request. A driver that wants more asks again.
const MAX_BYTES: usize = 4096;

pub(super) fn serve(request: &Request) -> Result<usize, Fault> {
    let mut bytes = [0; MAX_BYTES];
    let bytes = &mut bytes[..request.writable().min(MAX_BYTES)];
    random::fill(bytes)?;
    request.write(0, bytes)?;
    Ok(bytes.len())
}
