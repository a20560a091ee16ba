//! Where RAM and the shared image lie in the guest's physical addresses.

/// RAM stops here, to leave room for devices.
pub const LOW_END: u64 = 3 << 30;
/// The rest of it starts here.
pub const HIGH_START: u64 = 4 << 30;

/// Where a machine with so much RAM has its shared image: at the first whole GiB above.
pub fn image_address(memory_bytes: u64) -> u64 {
    (HIGH_START + memory_bytes.saturating_sub(LOW_END)).next_multiple_of(1 << 30)
}
