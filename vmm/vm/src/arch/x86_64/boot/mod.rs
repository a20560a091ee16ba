//! Booting: Linux's 64-bit protocol, with no firmware.

mod acpi;
mod kernel;
mod legacy;
mod long_mode;

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use coppice_api::{Error, ErrorKind, Result, host};
use coppice_devices::Ram;
use coppice_machine::Machine;
use coppice_snapshot::{Base, PAGE_SIZE};
use kvm_ioctls::{VcpuFd, VmFd};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use serde::{Deserialize, Serialize};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::layout::{HIGH_START, LOW_END, image_address};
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
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BootSource {
    /// An x86-64 kernel: ELF or bzImage.
    pub kernel: PathBuf,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub command_line: String,
}

/// The same, with its files open. Their paths serve only in errors.
pub struct BootFiles {
    pub source: BootSource,
    pub kernel: File,
    pub initrd: Option<File>,
}

impl BootSource {
    /// Fails if the files cannot be opened, the kernel is of the wrong kind, or the command line
    /// cannot be passed. Booting checks this too.
    pub fn check(&self) -> Result<()> {
        self.open().map(drop)
    }

    pub(crate) fn open(&self) -> Result<BootFiles> {
        let open = |path: &PathBuf| Base::open_seekable(path, false).map(|(file, _)| file);
        let kernel =
            open(&self.kernel).map_err(|error| Error::from(error).context("the kernel"))?;
        Kernel::read(&self.kernel, &kernel)?;
        let initrd = self.initrd.as_ref().map(open).transpose()?;
        check_length(&self.command_line)?;
        if self.command_line.contains('\0') {
            return Err(ErrorKind::BadRequest.because("the kernel's command line contains a NUL"));
        }
        Ok(BootFiles { source: self.clone(), kernel, initrd })
    }
}

impl BootFiles {
    fn kernel(&self) -> Result<Kernel<'_>> {
        Kernel::read(&self.source.kernel, &self.kernel)
    }

    /// The parts of `bytes` of RAM that Linux fills as it boots: its first allocations, itself,
    /// and at the top a 64th of all to describe the pages. None for a small program.
    pub fn busy_ranges(&self, bytes: u64) -> Vec<Range<u64>> {
        const MIB: u64 = 1 << 20;
        match self.kernel().ok().and_then(|kernel| kernel.extent) {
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
    files: &BootFiles,
    machine: &Machine,
    ram: &Ram,
    vm: &VmFd,
    vcpus: &[&VcpuFd],
) -> Result<()> {
    let source = &files.source;
    let bytes = machine.shape.memory_bytes();
    let low_end = bytes.min(LOW_END);
    let kernel = files.kernel()?.load(ram, low_end)?;

    let mut params = boot_params { hdr: kernel.header, ..Default::default() };
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = COMMAND_LINE as u32;
    params.acpi_rsdp_addr = acpi::write(machine, ram)?;
    let command_line = image_argument(machine) + &source.command_line;
    let command_line = legacy::describe(&command_line, machine, ram)?;
    check_length(&command_line)?;
    write(ram, COMMAND_LINE, command_line.as_bytes())?;

    if let (Some(path), Some(file)) = (&source.initrd, &files.initrd) {
        let refuse = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("cannot load the initrd {path:?}: {why}"))
        };
        let mut file = file.try_clone().map_err(|error| refuse(&error))?;
        let size = file.seek(SeekFrom::End(0)).and_then(|size| file.rewind().map(|()| size));
        let size = size.map_err(|error| refuse(&error))?;
        let top = low_end.min(u64::from(kernel.header.initrd_addr_max) + 1);
        let start = top.saturating_sub(size) / PAGE_SIZE as u64 * PAGE_SIZE as u64;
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

/// Only Coppice's kernel knows it, and any other passes over it.
fn image_argument(Machine { shape, config, .. }: &Machine) -> String {
    match config.shared_image_bytes {
        0 => String::new(),
        bytes => format!("ext4.image={bytes}@{:#x} ", image_address(shape.memory_bytes())),
    }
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
