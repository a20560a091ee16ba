//! Counting the heap, so that it can count against the memory budget.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static BYTES: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, counted.
pub struct CountedHeap;

/// What has been allocated through it, and not freed.
pub fn bytes() -> u64 {
    BYTES.load(Relaxed) as u64
}

fn count(block: *mut u8, added: usize, freed: usize) -> *mut u8 {
    if !block.is_null() {
        BYTES.fetch_add(added.wrapping_sub(freed), Relaxed);
    }
    block
}

// SAFETY: each method passes its arguments on to `System`, and returns what that does.
unsafe impl GlobalAlloc for CountedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller's promises are those that it needs.
        count(unsafe { System.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        count(unsafe { System.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        count(unsafe { System.realloc(block, layout, size) }, size, layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
