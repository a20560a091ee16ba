//! The machine, as ring 3 sees it: memory, ports, interrupts, and the gates into `boot.s`.

use core::arch::{asm, global_asm};
use core::ops::Add;
use core::sync::atomic::{AtomicBool, Ordering};

const MAPPED_GIB: u64 = 64;
/// Addresses below this are mapped to themselves.
pub const MAPPED: u64 = MAPPED_GIB << 30;
/// The one virtual page that [`remap`] moves.
pub const WINDOW: u64 = MAPPED;

const BREAKPOINT: u64 = 3;
/// The interrupt that only ends a [`halt`].
pub const WAKE: u64 = 0x30;
/// The interrupt that also sets [`serial_rang`].
pub const SERIAL: u64 = 0x31;
const SPURIOUS: u64 = 0x3f;

const IO_APIC: u64 = 0xfec0_0000;
const APIC_EOI: u64 = 0xfee0_00b0;
const APIC_SPURIOUS: u64 = 0xfee0_00f0;
const APIC_TIMER: u64 = 0xfee0_0320;

static SERIAL_RANG: AtomicBool = AtomicBool::new(true);

global_asm!(
    include_str!("boot.s"),
    main = sym crate::main,
    serial_rang = sym SERIAL_RANG,
    mapped_gib = const MAPPED_GIB,
    vectors = const SPURIOUS + 1,
);

unsafe extern "C" {
    static idt: u8;
    static window_table: u8;
    static breakpoint: u8;
    static gate_halt: u8;
    static gate_serial: u8;
    static gate_wake: u8;
    static gate_invlpg: u8;
    static gate_wrmsr: u8;
}

/// Reads memory or a device's register. An unmapped address crashes the guest.
pub fn load<T: Copy + Add + Into<u64>>(address: u64) -> T {
    // SAFETY: the bounds leave only integers, so any bits will do. Callers align the address, and
    // a volatile access may go outside of Rust's allocations, even to address 0.
    unsafe { (address as *const T).read_volatile() }
}

/// Writes memory or a device's register.
///
/// # Safety
/// The address must be aligned, and not within anything that Rust code owns.
pub unsafe fn store<T>(address: u64, value: T) {
    // SAFETY: the caller's promise.
    unsafe { (address as *mut T).write_volatile(value) }
}

/// Writes a device's register, in the hole below 4 GiB.
pub fn set_register(address: u64, value: u32) {
    assert!(address >> 30 == 3 && address.is_multiple_of(4));
    // SAFETY: aligned, and there is no RAM in the hole.
    unsafe { store(address, value) }
}

pub fn port_read(port: u16) -> u8 {
    let value;
    // SAFETY: ring 3 may use ports, and none of them touches memory. Starting from 0 makes a read
    // that the monitor never completed show.
    unsafe { asm!("in al, dx", in("dx") port, inout("al") 0u8 => value, options(nostack)) };
    value
}

pub fn port_write(port: u16, value: u8) {
    // SAFETY: ring 3 may use ports, and none of them touches memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nostack)) };
}

/// Installs the gates and turns on the local APIC. Faults get no gate, so each is a crash.
pub fn init() {
    for (vector, gate) in [
        (BREAKPOINT, &raw const breakpoint),
        (WAKE, &raw const gate_wake),
        (SERIAL, &raw const gate_serial),
        (SPURIOUS, &raw const gate_wake),
    ] {
        // An interrupt gate into ring 0's code segment, which ring 3 may call.
        let entry = (gate as u64 & 0xffff) | 0x08 << 16 | 0xee << 40 | (gate as u64 >> 16) << 48;
        // SAFETY: the table is `boot.s`'s, and has room for every vector up to `SPURIOUS`.
        unsafe { store(&raw const idt as u64 + 16 * vector, entry) };
    }
    for pic_mask in [0x21, 0xa1] {
        port_write(pic_mask, 0xff);
    }
    set_register(APIC_SPURIOUS, 0x100 | SPURIOUS as u32);
}

/// Delivers edges on `irq` to this CPU as `vector`.
pub fn route(irq: u32, vector: u64) {
    for (register, value) in [(0x11 + 2 * irq, 0), (0x10 + 2 * irq, vector as u32)] {
        set_register(IO_APIC, register);
        set_register(IO_APIC + 0x10, value);
    }
}

/// Waits for an interrupt, which may have come at any time since the last wait.
pub fn halt() {
    // SAFETY: the gate runs on its own stack and keeps every register.
    unsafe { asm!("int3", in("rsi") &raw const gate_halt, in("rdi") APIC_EOI, options(nostack)) };
}

/// Whether the serial port has ended a [`halt`] since this was last asked.
pub fn serial_rang() -> bool {
    SERIAL_RANG.load(Ordering::Relaxed) && SERIAL_RANG.swap(false, Ordering::Relaxed)
}

/// Has the timer interrupt once the TSC reaches `deadline`.
pub fn set_alarm(deadline: u64) {
    const DEADLINE_MODE: u32 = 2 << 17;
    const DEADLINE_MSR: u32 = 0x6e0;
    set_register(APIC_TIMER, DEADLINE_MODE | WAKE as u32);
    let gate = &raw const gate_wrmsr;
    let low = deadline as u32;
    let high = (deadline >> 32) as u32;
    // SAFETY: the gate keeps every register, and this MSR only arms the timer.
    unsafe { asm!("int3", in("rsi") gate, in("ecx") DEADLINE_MSR, in("eax") low, in("edx") high) };
}

pub fn tsc() -> u64 {
    // SAFETY: ring 3 may read the TSC, as `boot.s` leaves CR4.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// Points [`WINDOW`] at the page that holds `address`.
pub fn remap(address: u64) {
    // SAFETY: the table is `boot.s`'s, no Rust object is in the window, and the gate keeps every
    // register.
    unsafe {
        store(&raw const window_table as u64, address & !0xfff | 0x67);
        asm!("int3", in("rsi") &raw const gate_invlpg, in("rdi") WINDOW);
    }
}

/// Where [`WINDOW`] points, by the page table and not by any cached translation.
pub fn window_target() -> Option<u64> {
    let entry: u64 = load(&raw const window_table as u64);
    (entry != 0).then_some(entry & !0xfff)
}

/// Sets the upper half of `ymm15`, which compiled code, being SSE only, leaves alone. Crashes the
/// guest if it has no AVX.
pub fn set_vector(value: u64) {
    // SAFETY: changes only that half, and a scratch register.
    unsafe {
        asm!("vmovq xmm0, {}", "vinsertf128 ymm15, ymm15, xmm0, 1", in(reg) value, out("xmm0") _);
    }
}

/// What [`set_vector`] set.
pub fn vector() -> u64 {
    let value;
    // SAFETY: changes only its output and a scratch register.
    unsafe { asm!("vextractf128 xmm0, ymm15, 1", "vmovq {}, xmm0", out(reg) value, out("xmm0") _) };
    value
}

/// A triple fault.
pub fn crash() -> ! {
    // SAFETY: nothing runs after it.
    unsafe { asm!("ud2", options(noreturn)) }
}
