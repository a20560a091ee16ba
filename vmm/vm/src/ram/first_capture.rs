//! The first capture of a booted VM. Nothing is copied: the memfd under it becomes a base, and its
//! shared mapping a private one.
//!
//! Any step can fail, and the guest then runs on. So its writes are logged before any slot is
//! converted, and the next attempt goes on from where this one stopped.

use std::fs::File;

use coppice_api::Result;
use rustix::mm::MapFlags;

use super::GuestRam;
use super::dirty::Bitmap;

impl GuestRam {
    /// Stops writing to the memfd that it was booted in, and returns that, unless it has before.
    pub fn leave_boot_file(&mut self) -> Result<Option<File>> {
        if self.boot_file.is_some() && self.private_slots == 0 {
            self.slots.log_writes(true)?;
            self.dirty()?;
            self.log.clear([].into_iter())?;
        }
        let Some(file) = &self.boot_file else { return Ok(None) };
        let slots = self.slots.iter().skip(self.private_slots);
        for pages in slots.map(|slot| slot.pages.clone()).collect::<Vec<_>>() {
            self.slots.map(file, pages, MapFlags::PRIVATE)?;
            self.private_slots += 1;
        }
        self.private.set = Bitmap::new(self.slots.pages());
        self.private.share.set(0);
        Ok(self.boot_file.take())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use coppice_snapshot::{Base, Memory, PAGE_SIZE, PageNumber, Pool, memfd};
    use seccompiler::{
        BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule, TargetArch,
    };
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::arch::layout::{HIGH_START, LOW_END};
    use crate::arch::{Host, create_vm};
    use crate::ram::Common;

    fn refuse_to_map_the_second_slot() {
        let offset = SeccompCondition::new(5, SeccompCmpArgLen::Qword, SeccompCmpOp::Eq, LOW_END);
        let rules = [(libc::SYS_mmap, vec![SeccompRule::new(vec![offset.unwrap()]).unwrap()])];
        let refusal = SeccompAction::Errno(libc::ENOMEM.cast_unsigned());
        let filter =
            SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, TargetArch::x86_64);
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    }

    #[test]
    fn what_is_written_after_a_first_capture_failed_halfway_is_in_the_next() {
        let vm = Arc::new(create_vm(&Host::open().unwrap().kvm).unwrap());
        let common = Common::new(false).unwrap();
        let pool = Pool::new("test", 1 << 20).unwrap();
        let bytes = LOW_END + (1 << 20);
        let mut ram = GuestRam::new(vm, bytes, common).unwrap();
        ram.map_zeros(memfd("test", bytes).unwrap(), &[]).unwrap();
        let capture = |ram: &mut GuestRam| {
            let base = Base::seal(ram.leave_boot_file()?.unwrap())?;
            let since = Memory::new(base, pool.clone())?;
            let mut memory = since.clone();
            memory.insert(ram.capture(&since, 1 << 20)?.into_iter());
            Result::<_>::Ok(memory)
        };
        let write = |ram: &GuestRam, offset: u64, value: u8| {
            for slot in [0, HIGH_START] {
                ram.for_devices().write_obj(value, GuestAddress(slot + offset)).unwrap();
            }
        };

        write(&ram, 0, 1);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                refuse_to_map_the_second_slot();
                assert!(capture(&mut ram).is_err());
            });
        });
        write(&ram, 1, 2);
        let memory = capture(&mut ram).unwrap();
        write(&ram, 2, 3);
        for page in [0, (LOW_END / PAGE_SIZE as u64) as u32] {
            assert_eq!(memory.page(PageNumber(page)).unwrap()[..3], [1, 2, 0], "page {page}");
        }
    }
}
