//! Describing the machine to a kernel that has no ACPI, or has it turned off: an MP table for its CPUs
//! and interrupts, and an argument for each virtio device. A kernel with ACPI passes over both.

use coppice_api::Result;
use coppice_devices::{Ram, layout};
use coppice_machine::Machine;

use super::acpi::{IO_APIC, LOCAL_APIC};

/// The last KiB of base memory, where a kernel looks for the pointer. The table follows it.
const POINTER: u32 = super::RESERVED as u32;
const REVISION: u8 = 4;
const APIC_VERSION: u8 = 0x14;
const IO_APIC_PINS: u8 = 24;

// The kinds of entry.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;

/// Writes the table, and returns the command line to boot with.
pub fn describe(command_line: &str, machine: &Machine, ram: &Ram) -> Result<String> {
    // What follows " -- " is for init.
    let (ours, inits) =
        command_line.split_at(command_line.find(" -- ").unwrap_or(command_line.len()));
    super::write(ram, POINTER.into(), &[pointer(), table(machine.shape.vcpus)].concat())?;
    // Nothing says whether a kernel has ACPI. One that is told to use it is spared the warnings
    // about devices that it has found twice.
    if ours.split_whitespace().any(|word| word == "acpi=force") {
        return Ok(command_line.into());
    }
    let devices = (0..machine.config.virtio_devices() as u32).map(|n| {
        let base = layout::VIRTIO_BASE + u64::from(n) * layout::VIRTIO_SIZE;
        format!(" virtio_mmio.device=4K@{base:#x}:{}", layout::VIRTIO_FIRST_IRQ + n)
    });
    let extended = format!("{ours}{}{inits}", devices.collect::<String>());
    let needs_them = ours.split_whitespace().any(|word| word == "acpi=off");
    // They must not cost a kernel with ACPI a command line that is long, but within the limit.
    let fits = extended.len() < super::MAX_COMMAND_LINE;
    Ok(if fits || needs_them { extended } else { command_line.into() })
}

fn pointer() -> Vec<u8> {
    let table = (POINTER + 16).to_le_bytes();
    summed(10, [&b"_MP_"[..], &table, &[1, REVISION], &[0; 6]].concat())
}

fn table(vcpus: u8) -> Vec<u8> {
    // Each is enabled, and the first boots.
    let processor =
        |id| [&[PROCESSOR, id, APIC_VERSION, 1 | u8::from(id == 0) << 1][..], &[0; 16]].concat();
    let mut entries: Vec<_> = (0..vcpus).map(processor).collect();
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    entries.push([[IO_APIC_ENTRY, vcpus, APIC_VERSION, 1], IO_APIC.to_le_bytes()].concat());
    entries.extend((0..IO_APIC_PINS).map(|pin| vec![IO_INTERRUPT, 0, 0, 0, 0, pin, vcpus, pin]));

    let count = entries.len() as u16;
    let entries = entries.concat();
    let parts: [&[u8]; _] = [
        b"PCMP",
        &(44 + entries.len() as u16).to_le_bytes(),
        &[REVISION, 0],
        b"COPPICE MICROVM     ",
        &[0; 6],
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries,
    ];
    summed(7, parts.concat())
}

/// Sets the byte at `checksum` so that all add up to zero.
fn summed(checksum: usize, mut bytes: Vec<u8>) -> Vec<u8> {
    bytes[checksum] = bytes.iter().fold(0, |sum: u8, &byte| sum.wrapping_sub(byte));
    bytes
}
