//! Random bytes from the host's kernel. None are buffered, so no two forks can share any.

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Fault;

pub(crate) fn fill(mut bytes: &mut [u8]) -> Result<(), Fault> {
    while !bytes.is_empty() {
        let filled = retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))
            .map_err(|errno| Fault::Entropy(errno.into()))?;
        bytes = &mut bytes[filled..];
    }
    Ok(())
}
