//! The probe: a bare-metal guest that dirties pages, drives devices and misbehaves on request.
//!
//! It boots as an ELF kernel, with 16 MiB to 64 GiB of RAM, on the first CPU alone. It runs in
//! ring 3 and halts when idle, so it is quick even where KVM emulates ring 0.
//!
//! Requests are lines on the serial port, where it prints `probe ready` after booting, or calls
//! (`argv` or `command`) on the call channel if there is a vsock device. They run one at a time.
//! `;` joins commands, up to 255 bytes in all. Each command answers with one line. Numbers are
//! 64-bit and decimal; arguments may also be `0x` hex. A failure answers `error: ...` and exits 2,
//! or 127 for an unknown command. Long commands answer pings and can be killed (exit 137). A call's
//! input, environment, time limit and output limit are ignored.
//!
//! The *arena* is all RAM from 2 MiB up. [`coppice_probe::pattern`] predicts what is in it.
//!
//! | command | does | answers |
//! |---|---|---|
//! | `ram` | | the arena's pages; the end of RAM below the hole; and above it, or 0 |
//! | `fill` | fills the arena with non-zero words | its pages |
//! | `dirty COUNT PLACES VALUE` | changes every cache line of COUNT pages, scattered by the seed PLACES | the sum of those pages' old last words |
//! | `stride COUNT STEP VALUE` | the same, in the arena's pages 0, STEP, 2 STEP... | the same |
//! | `replay VALUE` | makes the writes of the [trace](coppice_probe::trace) that is its initrd, in a filled arena | the sum of the changed lines' old last words |
//! | `idle` | tells the monitor that it does nothing between calls, as init does | `ok` |
//! | `state` | | the last change's VALUE (0 at boot); a digest of all changes and 3 pages of the last |
//! | `?` | is `state` for the serial port, where each byte is an exit | the digest's last 3 digits |
//! | `sum [COUNT PLACES]` | reads all of those pages, or of the arena | a checksum |
//! | `peek ADDRESS` | reads a word of RAM | it |
//! | `poke ADDRESS VALUE` | writes a word of RAM, outside of the second MiB | `ok` |
//! | `remap ADDRESS` | points a virtual page, the window, at that page | its first word |
//! | `window` | reads through the window, and flushes nothing | its first word |
//! | `vector [VALUE]` | sets the upper half of `ymm15` | what is there |
//! | `tsc` | | the TSC |
//! | `generation` | | the VMGenID, in hex |
//! | `seed`, `hostname` | | that of the last `Begin`; the seed in hex |
//! | `write SECTOR VALUE` | fills a sector of the first drive with VALUE | `ok` |
//! | `read SECTOR` | reads it, into a page that only devices write | its first word |
//! | `random` | reads virtio-rng, into the same page | a word |
//! | `input` | does no I/O | that page's first word |
//! | `unplug` | resets the drive and rng; their next use starts them, as the first does | `ok` |
//! | `break [index\|loop\|outside]` | corrupts the rng's queue, or else the drive's | `ok` |
//! | `attach ID QUEUES FEATURES` | starts the first device with that virtio id, for the next three commands | `ok` |
//! | `describe QUEUE N ADDRESS LENGTH FLAGS NEXT` | writes descriptor N, of 8 | `ok` |
//! | `offer QUEUE HEAD COUNT` | makes that chain available COUNT times, and notifies | `ok` |
//! | `used QUEUE` | | how many requests the device has completed |
//! | `register ID OFFSET` | reads a register of the first device with that id | it |
//! | `echo WORD...` | | the words |
//! | `print BYTES` | | so many letters: `a` to `z`, over and over |
//! | `flood BYTES` | writes such a line to the serial port | `ok` |
//! | `spin CYCLES` | is busy for so many TSC cycles | `ok` |
//! | `sleep CYCLES` | halts until the TSC deadline timer fires | `ok` |
//! | `io [port\|mmio COUNT]` | reads a register COUNT times, an exit each | reads since boot; how many were wrong |
//! | `io port\|mmio` | says `reading`, and does until another request comes | the same, on a second line |
//! | `exit CODE [COUNT PLACES VALUE]` | dirties as `dirty` does, and exits with CODE | CODE |
//! | `spin` | is busy for ever, deaf to pings and kills | `spinning`, first |
//! | `crash`, `reset`, `poweroff` | a triple fault; the i8042's reset; ACPI's power-off | `crashing`, `resetting`, `powering off`, first |

#![no_std]
#![no_main]

mod arena;
mod buffer;
mod call;
mod channel;
mod commands;
mod cpu;
mod drivers;
mod raw;
mod replay;
mod serial;
mod virtio;
mod vsock;

use core::fmt::Write;
use core::panic::PanicInfo;

use arena::Arena;
use call::Call;
use channel::Channel;
use commands::Probe;
use serial::Serial;

/// Entered from `boot.s`, in ring 3.
extern "C" fn main(boot_params: u64, has_avx: bool) -> ! {
    cpu::init();
    let mut probe = Probe::new(Arena::new(boot_params), has_avx);
    let mut serial = Serial::new();
    serial::write(b"probe ready\n");
    let mut channel = Channel::open();
    loop {
        if let Some(line) = serial.next_line() {
            probe.serve(&line, Call::new(channel.as_mut(), true));
        } else if let Some(line) = channel.as_mut().and_then(Channel::next_call) {
            probe.serve(&line, Call::new(channel.as_mut(), false));
        } else if !serial.may_have_input() {
            cpu::halt();
        }
    }
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    _ = writeln!(serial::Writer, "probe {info}");
    cpu::crash()
}
