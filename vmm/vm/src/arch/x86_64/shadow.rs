//! Hosts without EPT or NPT, where KVM keeps shadow copies of the guest's page tables.
//!
//! It cannot see us rewrite the originals, and dropping the copies costs milliseconds and then a
//! fault for every page. So they are dropped only if a rollback may have changed a table.

use coppice_snapshot::{Page, PageNumber};
use kvm_ioctls::VcpuFd;

use crate::kvm::{Error, failed};

const PRESENT: u64 = 1;
const HUGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const CR0_PAGING: u64 = 1 << 31;
const CR4_FIVE_LEVELS: u64 = 1 << 12;
const EFER_LONG_MODE: u64 = 1 << 10;
/// A walk gives up after this many tables.
const MAX_TABLES: usize = 256;

/// Finds the page at a guest's physical address, if that is RAM.
type Ram<'a> = &'a dyn Fn(u64) -> Option<(PageNumber, &'a Page)>;

/// The pages that KVM may have a shadow of.
pub enum Shadowed {
    Only(Vec<PageNumber>),
    Any,
}

impl Shadowed {
    /// Walks the page tables of a paused VM.
    pub fn find(ram: Ram<'_>, vcpus: &[&VcpuFd]) -> Result<Self, Error> {
        let mut tables = Vec::new();
        for vcpu in vcpus {
            let cpu = vcpu.get_sregs().map_err(failed("KVM_GET_SREGS"))?;
            let four_levels = cpu.efer & EFER_LONG_MODE != 0 && cpu.cr4 & CR4_FIVE_LEVELS == 0;
            if cpu.cr0 & CR0_PAGING != 0
                && (!four_levels || walk(ram, cpu.cr3, 4, &mut tables).is_none())
            {
                return Ok(Self::Any);
            }
        }
        Ok(Self::Only(tables))
    }

    /// Whether one of these ascending pages is among them.
    pub fn include_any(&self, pages: &[PageNumber]) -> bool {
        match self {
            Self::Only(tables) => tables.iter().any(|table| pages.binary_search(table).is_ok()),
            Self::Any => !pages.is_empty(),
        }
    }
}

/// Lists the table that `entry` points to and those under it, or gives up.
fn walk(ram: Ram<'_>, entry: u64, level: u8, tables: &mut Vec<PageNumber>) -> Option<()> {
    let (table, entries) = ram(entry & FRAME).filter(|_| tables.len() < MAX_TABLES)?;
    tables.push(table);
    if level == 1 {
        return Some(());
    }
    for (index, entry) in entries.as_chunks().0.iter().enumerate() {
        let entry = u64::from_le_bytes(*entry);
        if entry & (PRESENT | HUGE) != PRESENT {
            continue;
        }
        // A kernel in the upper half has processes, whose tables no walk from here would find.
        if level == 4 && index >= 256 {
            return None;
        }
        walk(ram, entry, level - 1, tables)?;
    }
    Some(())
}
