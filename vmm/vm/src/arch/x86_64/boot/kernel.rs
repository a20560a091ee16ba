//! Recognising a kernel file and loading it.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use coppice_api::{Error, ErrorKind, Result};
use coppice_devices::Ram;
use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{ByteValued, GuestAddress};

use super::KERNEL;

const SETUP_HEADER: usize = 0x1f1;
const SETUP_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
/// Where a bzImage's 64-bit code starts.
const ENTRY_64: u64 = 0x200;

pub struct Kernel<'a> {
    path: &'a Path,
    file: File,
    /// A bzImage's; an ELF file has none.
    header: Option<setup_header>,
    /// Where it will lie, as far as can be told before it runs.
    pub extent: Option<Range<u64>>,
}

pub struct Loaded {
    pub entry: u64,
    /// The end of the memory that the kernel will use before it reads its initrd.
    pub end: u64,
    pub header: setup_header,
}

impl<'a> Kernel<'a> {
    /// Recognises the file that was opened at `path`.
    pub fn read(path: &'a Path, file: &File) -> Result<Self> {
        let mut head = Vec::new();
        let mut read = || {
            let mut file = file.try_clone()?;
            let size = file.seek(SeekFrom::End(0))?;
            file.rewind()?;
            (&file).take(1024).read_to_end(&mut head).map(|_| (file, size))
        };
        let (file, size) = read().map_err(|error| refuse(path, error))?;
        let header = recognise(&head, size).map_err(|why| refuse(path, why))?;
        let extent = header.is_none().then(|| elf_extent(&head)).flatten();
        Ok(Self { path, file, header, extent })
    }

    /// Loads it into RAM that ends at `limit`.
    pub fn load(mut self, ram: &Ram, limit: u64) -> Result<Loaded> {
        let mib = limit >> 20;
        let unloadable = |error| {
            let why = format!("it is truncated, or does not fit in {mib} MiB of memory ({error})");
            refuse(self.path, why)
        };
        let lowest = Some(GuestAddress(KERNEL));
        let loaded = if let Some(header) = self.header {
            let image = BzImage::load(ram, lowest, &mut self.file, None).map_err(unloadable)?;
            let unpacked = header.pref_address.saturating_add(header.init_size.into());
            Loaded { entry: KERNEL + ENTRY_64, end: image.kernel_end.max(unpacked), header }
        } else {
            let image = Elf::load(ram, Some(GuestAddress(0)), &mut self.file, lowest)
                .map_err(unloadable)?;
            let header = setup_header {
                boot_flag: 0xaa55,
                header: SETUP_MAGIC,
                kernel_alignment: 16 << 20,
                initrd_addr_max: 0x7fff_ffff,
                ..Default::default()
            };
            Loaded { entry: image.kernel_load.0, end: image.kernel_end, header }
        };
        if loaded.end > limit {
            let needed = loaded.end.div_ceil(1 << 20);
            return Err(refuse(
                self.path,
                format!("it needs {needed} MiB of memory, and has {mib}"),
            ));
        }
        if loaded.entry >= loaded.end {
            return Err(refuse(self.path, "its entry point is outside it"));
        }
        Ok(loaded)
    }
}

/// The setup header if `head` starts a bzImage of `size` bytes, and `None` if an ELF kernel.
fn recognise(head: &[u8], size: u64) -> Result<Option<setup_header>, &'static str> {
    if head.starts_with(b"\x7fELF") {
        // 64-bit, little-endian, and machine 62.
        return match (head.get(4..6), head.get(18..20)) {
            (Some([2, 1]), Some([62, 0])) if head.len() >= 64 => Ok(None),
            (Some([2, 1]), Some([62, 0])) | (_, None) => Err("it is truncated"),
            _ => Err("it is for another architecture than x86-64"),
        };
    }
    if matches!(head.get(56..60), Some(b"ARM\x64" | b"RSC\x05")) {
        return Err("it is for another architecture than x86-64");
    }
    let bytes = head.get(SETUP_HEADER..SETUP_HEADER + size_of::<setup_header>());
    let header = bytes.and_then(setup_header::from_slice).filter(|h| { h.header } == SETUP_MAGIC);
    let header = *header.ok_or("it is neither an ELF file nor a bzImage")?;
    if { header.version } < 0x20c || header.xloadflags & XLF_KERNEL_64 == 0 {
        return Err("it is for another architecture than x86-64, or older than Linux 3.8");
    }
    // `syssize` is rounded up to 16 bytes.
    let whole = (u64::from(header.setup_sects) + 1) * 512 + u64::from(header.syssize) * 16;
    if size + 15 < whole {
        return Err("it is truncated");
    }
    Ok(Some(header))
}

fn elf_extent(head: &[u8]) -> Option<Range<u64>> {
    fn copy<T: ByteValued + Default>(bytes: &[u8]) -> Option<T> {
        let mut value = T::default();
        value.as_mut_slice().copy_from_slice(bytes.get(..size_of::<T>())?);
        Some(value)
    }
    let elf: Elf64_Ehdr = copy(head)?;
    let table = head.get(elf.e_phoff as usize..)?.chunks(size_of::<Elf64_Phdr>());
    let segments = table.take(elf.e_phnum.into()).filter_map(copy::<Elf64_Phdr>);
    segments
        .filter(|segment| segment.p_type == PT_LOAD)
        .map(|segment| segment.p_paddr..segment.p_paddr.saturating_add(segment.p_memsz))
        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

fn refuse(path: &Path, why: impl Display) -> Error {
    ErrorKind::BadRequest.because(format_args!("cannot boot the kernel {path:?}: {why}"))
}
