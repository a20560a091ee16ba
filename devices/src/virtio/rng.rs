//! The entropy device.

use super::queue::Queue;
use crate::limiter::Limiter;
use crate::{Fault, Flow, random};

/// The most bytes for one request. A driver that wants more asks again.
const MAX_BYTES: usize = 4096;

pub(super) fn serve(
    queue: &mut Queue,
    limiter: &mut Limiter,
    flow: &mut Flow,
) -> Result<(), Fault> {
    for _ in 0..queue.waiting()? {
        if !limiter.admits() {
            break;
        }
        let request = queue.take()?;
        let mut bytes = [0; MAX_BYTES];
        let bytes = &mut bytes[..request.writable().min(MAX_BYTES)];
        random::fill(bytes)?;
        request.write(0, bytes)?;
        queue.complete(bytes.len())?;
        limiter.charge(bytes.len());
        flow.count(bytes.len());
    }
    Ok(())
}
