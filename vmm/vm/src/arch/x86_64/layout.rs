//! Where RAM lies in the guest's physical addresses.

/// RAM stops here, to leave room for devices.
pub const LOW_END: u64 = 3 << 30;
/// The rest of it starts here.
pub const HIGH_START: u64 = 4 << 30;
