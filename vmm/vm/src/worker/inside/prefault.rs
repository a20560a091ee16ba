//! Taking the faults of a forked process before anyone waits for them.

use std::hint::black_box;

use rustix::mm::{Advice, madvise};

/// What starting a guest takes of each.
const HEAP_BYTES: usize = 96 << 10;
const STACK_BYTES: usize = 32 << 10;

/// Those of its code, its heap and this thread's stack.
#[inline(never)]
pub fn program() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let start = (&raw const __executable_start).cast_mut();
    let len = (&raw const etext).addr() - start.addr();
    // SAFETY: it changes no byte. If it fails, the faults are merely taken later.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxPopulateRead) };
    black_box(vec![1_u8; HEAP_BYTES]);
    black_box(&mut [1_u8; STACK_BYTES]);
}
