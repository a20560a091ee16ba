//! Where the guest finds each device. Snapshots depend on these numbers, so they never change.

/// The first of the serial port's eight registers.
pub const SERIAL_PORT: u16 = 0x3f8;
/// The serial port's interrupt.
pub const SERIAL_IRQ: u32 = 4;

/// ACPI's sleep control and sleep status registers, one byte.
pub const SLEEP_PORT: u16 = 0x600;
/// The `SLP_TYP` that powers the machine off.
pub const SLEEP_TYPE_OFF: u8 = 5;

/// The i8042's data port.
pub const KEYBOARD_PORT: u16 = 0x60;
/// The keyboard's interrupt.
pub const KEYBOARD_IRQ: u32 = 1;
/// The i8042's command port, which is also ACPI's reset register.
pub const RESET_PORT: u16 = 0x64;
/// What the guest writes to [`RESET_PORT`] to reset the machine.
pub const RESET_VALUE: u8 = 0xfe;

/// Where in guest RAM the 16 bytes of the VM generation id are.
pub const GENERATION_ID_ADDRESS: u64 = 0x000d_f000;
/// The interrupt that announces a new generation id.
pub const GENERATION_ID_IRQ: u32 = 23;

/// Where a guest may write [`BOOTED`], as one byte, to have the time of its boot logged.
pub const BOOT_TIMER_ADDRESS: u64 = 0xc000_0000;
/// See [`BOOT_TIMER_ADDRESS`].
pub const BOOTED: u8 = 123;

/// The registers of the first virtio device. The order is drives, vsock, rng, network
/// interfaces, balloon.
pub const VIRTIO_BASE: u64 = 0xd000_0000;
/// The distance from one virtio device's registers to the next one's.
pub const VIRTIO_SIZE: u64 = 0x1000;
/// The first virtio device's interrupt. The others count up from it.
pub const VIRTIO_FIRST_IRQ: u32 = 5;
/// How many virtio devices fit below [`GENERATION_ID_IRQ`].
pub const MAX_VIRTIO: usize = 18;
