//! Booting: Linux's 64-bit protocol, with no firmware.

mod acpi;
mod kernel;
mod legacy;
mod long_mode;

use std::ops::Range;
use std::path::PathBuf;

use coppice_api::{ErrorKind, Result, host};
use coppice_devices::Ram;
use coppice_machine::Machine;
use coppice_snapshot::{Base, PAGE_SIZE};
use kvm_ioctls::{VcpuFd, VmFd};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::layout::{HIGH_START, LOW_END};
use kernel::Kernel;

const ZERO_PAGE: u64 = 0x7000;
const COMMAND_LINE: u64 = 0x2_0000;
/// From here to the kernel is reserved: the ACPI tables and the generation id lie there.
const RESERVED: u64 = 0x9_fc00;
const KERNEL: u64 = 1 << 20;
/// What x86 Linux keeps of a command line, its final NUL included.
const MAX_COMMAND_LINE: usize = 2048;

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;

/// What to boot.
#[derive(Clone, Debug, Default)]
pub struct BootSource {
    /// An x86-64 kernel: ELF or bzImage.
    pub kernel: PathBuf,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub command_line: String,
}

impl BootSource {
    /// Fails if the files cannot be opened, the kernel is of the wrong kind, or the command line
    /// cannot be passed. Booting checks this too.
    pub fn check(&self) -> Result<()> {
        Kernel::open(&self.kernel)?;
        if let Some(initrd) = &self.initrd {
            Base::open_seekable(initrd, false)?;
        }
        check_length(&self.command_line)?;
        if self.command_line.contains('\0') {
            return Err(ErrorKind::BadRequest.because("the kernel's command line contains a NUL"));
        }
        Ok(())
    }

    /// The parts of `bytes` of RAM that Linux fills as it boots: its first allocations, itself,
    /// and at the top a 64th of all to describe the pages. None for a small program.
    pub(crate) fn busy_ranges(&self, bytes: u64) -> Vec<Range<u64>> {
        const MIB: u64 = 1 << 20;
        match Kernel::open(&self.kernel).ok().and_then(|kernel| kernel.extent) {
            Some(Range { start, end }) if end <= bytes && end - start >= 8 * MIB => {
                let itself = start..bytes.min(end.next_multiple_of(2 * MIB));
                vec![0..start.min(10 * MIB), itself, bytes - bytes / 64 - 4 * MIB..bytes]
            }
            _ => Vec::new(),
        }
    }
}

/// Fills zeroed RAM, and points the first vCPU at the kernel.
pub fn load(
    source: &BootSource,
    machine: &Machine,
    ram: &Ram,
    vm: &VmFd,
    vcpus: &[&VcpuFd],
) -> Result<()> {
    source.check()?;
    let bytes = machine.shape.memory_bytes();
    let low_end = bytes.min(LOW_END);
    let kernel = Kernel::open(&source.kernel)?.load(ram, low_end)?;

    let mut params = boot_params { hdr: kernel.header, ..Default::default() };
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = COMMAND_LINE as u32;
    params.acpi_rsdp_addr = acpi::write(machine, ram)?;
    let command_line = legacy::describe(&source.command_line, machine, ram)?;
    check_length(&command_line)?;
    write(ram, COMMAND_LINE, command_line.as_bytes())?;

    if let Some(path) = &source.initrd {
        let (mut file, size) = Base::open_seekable(path, false)?;
        let top = low_end.min(u64::from(kernel.header.initrd_addr_max) + 1);
        let start = top.saturating_sub(size) / PAGE_SIZE as u64 * PAGE_SIZE as u64;
        let refuse = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("cannot load the initrd {path:?}: {why}"))
        };
        if start < kernel.end {
            return Err(refuse(&"it does not fit in the guest's memory beside the kernel"));
        }
        ram.read_exact_volatile_from(GuestAddress(start), &mut file, size as usize)
            .map_err(|error| refuse(&error))?;
        params.hdr.ramdisk_image = start as u32;
        params.hdr.ramdisk_size = size as u32;
    }

    let map = [
        (0, RESERVED, E820_RAM),
        (RESERVED, KERNEL - RESERVED, E820_RESERVED),
        (KERNEL, low_end - KERNEL, E820_RAM),
        (HIGH_START, bytes - low_end, E820_RAM),
    ];
    for (addr, size, r#type) in map.into_iter().filter(|&(_, size, _)| size > 0) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr, size, r#type };
        params.e820_entries += 1;
    }
    write(ram, ZERO_PAGE, params.as_slice())?;
    long_mode::enter(ram, vm, vcpus, kernel.entry, ZERO_PAGE)
}

fn check_length(command_line: &str) -> Result<()> {
    let len = command_line.len();
    if len >= MAX_COMMAND_LINE {
        return Err(ErrorKind::BadRequest.because(format_args!(
            "the kernel's command line has {len} bytes, and must have under {MAX_COMMAND_LINE}"
        )));
    }
    Ok(())
}

fn write(ram: &Ram, address: u64, bytes: &[u8]) -> Result<()> {
    ram.write_slice(bytes, GuestAddress(address)).map_err(host("write the boot data"))
}
