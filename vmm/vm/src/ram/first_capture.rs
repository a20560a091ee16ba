//! The first capture of a booted VM. Nothing is copied: the memfd under it becomes a base, and its
//! shared mapping a private one.
//!
//! Any step can fail, and the guest then runs on. So its writes are logged before any slot is
//! converted, and the next attempt goes on from where this one stopped.

use std::sync::Arc;

use coppice_api::{ErrorKind, Result, host};
use coppice_snapshot::{Base, Memory, Pool};
use rustix::mm::MapFlags;

use super::GuestRam;
use super::dirty::Bitmap;
use super::phases::PhaseTimer;

pub struct Conversion {
    base: Memory,
    /// How many slots map it privately so far. The others still write to it.
    private_slots: usize,
}

impl GuestRam {
    /// As [`Self::capture`], for RAM that has had none.
    pub fn capture_first(
        &mut self,
        pool: &Arc<Pool>,
        room: u64,
        timer: &mut PhaseTimer<'_>,
    ) -> Result<(Memory, usize)> {
        let mut conversion = match self.conversion.take() {
            Some(conversion) => conversion,
            None => self.begin_conversion(pool)?,
        };
        let captured = self
            .convert(&mut conversion)
            .and_then(|()| self.capture(&conversion.base, room, timer));
        self.conversion = captured.is_err().then_some(conversion);
        captured
    }

    fn begin_conversion(&mut self, pool: &Arc<Pool>) -> Result<Conversion> {
        let file = self.boot_file.as_ref();
        let file =
            file.ok_or_else(|| ErrorKind::Host.because("the VM has no memory of its own"))?;
        let file = file.try_clone().map_err(host("keep the guest's memory"))?;
        self.slots.log_writes(true)?;
        self.dirty()?;
        self.log.clear([].into_iter())?;
        let base = Memory::new(Base::seal(file)?, pool.clone())?;
        self.boot_file = None;
        self.private.set = Bitmap::new(self.slots.pages());
        self.private.set_bytes(0);
        Ok(Conversion { base, private_slots: 0 })
    }

    fn convert(&mut self, conversion: &mut Conversion) -> Result<()> {
        let slots = self.slots.iter().skip(conversion.private_slots);
        for pages in slots.map(|slot| slot.pages.clone()).collect::<Vec<_>>() {
            self.slots.map(conversion.base.base().file(), pages, MapFlags::PRIVATE)?;
            conversion.private_slots += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use coppice_snapshot::{PAGE_SIZE, PageNumber};
    use seccompiler::{
        BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule, TargetArch,
    };
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::arch::Host;
    use crate::arch::layout::{HIGH_START, LOW_END};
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
        let vm = Arc::new(Host::open().unwrap().create_vm().unwrap());
        let common = Common::new(false).unwrap();
        let pool = Pool::new("test", 1 << 20).unwrap();
        let mut ram = GuestRam::new(vm, LOW_END + (1 << 20), common.clone()).unwrap();
        ram.map_zeros(&[]).unwrap();
        let capture =
            |ram: &mut GuestRam| ram.capture_first(&pool, 1 << 20, &mut common.phases.start());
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
        let (memory, _) = capture(&mut ram).unwrap();
        write(&ram, 2, 3);
        for page in [0, (LOW_END / PAGE_SIZE as u64) as u32] {
            assert_eq!(memory.page(PageNumber(page)).unwrap()[..3], [1, 2, 0], "page {page}");
        }
    }
}
