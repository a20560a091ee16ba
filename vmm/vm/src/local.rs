//! A VM in this process, which reads and writes snapshots' pages in place.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::Result;
use coppice_confine::monitor::Role;
use coppice_devices::{BalloonReport, Counters, DeviceId};
use coppice_machine::arch::KvmState;
use coppice_snapshot::{Base, Memory, Page, PageNumber};

use crate::arch::BootFiles;
use crate::call::{Opening, Tell};
use crate::equipment::{Restore, Update};
use crate::guest::{Bus, Dispose, Guest, Outfit, Part, Retired, Spare, Start, Still};
use crate::instance::{BareVm, DeviceBus, Instance, Paused};
use crate::messages::Activity;
use crate::ram::{Phase, Stored};

impl Spare for BareVm {
    fn prefault(&mut self, base: &Base, pages: &[PageNumber]) -> Result<()> {
        Self::prefault(self, base.file(), pages)
    }

    fn preload(&mut self, Part { memory, pages, is_prefaulted, kvm }: Part<'_>) -> Result<()> {
        self.ram.lie_over((!is_prefaulted).then(|| memory.base().file()))?;
        self.ram.fill(pages, memory)?;
        kvm.map_or(Ok(()), |kvm| self.preload_cpus(kvm))
    }

    fn boot(
        self: Box<Self>,
        Outfit { attendant, equipment, endpoints }: Outfit,
        ram: File,
        files: BootFiles,
    ) -> Result<Box<dyn Guest>> {
        Ok(Box::new(Self::boot(*self, attendant, equipment, endpoints, ram, &files)?))
    }

    fn resume(mut self: Box<Self>, outfit: Outfit, start: Start<'_>) -> Result<Box<dyn Guest>> {
        let Start { memory, placement, .. } = start;
        let common = self.ram.common().clone();
        let mut timer = common.phases.start();
        self.ram.lie_over((!start.is_prefaulted).then(|| memory.base().file()))?;
        if memory.is_lazy() {
            self.page_in(memory)?;
        }
        if let Some(slab) = &placement.slab {
            self.ram.map_slab(slab.file(), slab.runs())?;
        }
        timer.end(Phase::Map);
        self.ram.fill(&placement.copy, memory)?;
        timer.end(Phase::Copy);
        let mut instance = self.equip(outfit.attendant, &outfit.equipment, outfit.endpoints)?;
        instance.start(&start.restore, start.paused)?.restore_cpus(&start.restore)?;
        Ok(Box::new(instance))
    }
}

impl Retired for BareVm {
    fn footprint(&mut self, base: &Base) -> Option<Vec<PageNumber>> {
        Self::footprint(self, base.file())
    }
}

impl Guest for Instance {
    fn pid(&self) -> Option<u32> {
        None
    }

    fn bus(&self) -> Arc<dyn Bus> {
        Self::bus(self).clone()
    }

    fn pause(&mut self, to_save: bool) -> Result<Box<dyn Still + '_>> {
        if to_save {
            Self::bus(self).freeze()?;
        }
        Ok(Box::new(Self::pause(self)?))
    }

    fn revert(&mut self, since: &Memory, target: &Memory, restore: Restore<'_>) -> Result<usize> {
        let (pages, mut paused) = Self::revert(self, since.diff(target), target, &restore)?;
        paused.restore_cpus(&restore).map(|()| pages)
    }

    fn set_paused(&mut self, paused: bool) -> Result<()> {
        Self::set_paused(self, paused)
    }

    fn update(&mut self, update: Update) -> Result<()> {
        Self::update(self, update)
    }

    fn measure(&mut self) -> Result<u64> {
        Self::measure(self)
    }

    fn release_clean_pages(&mut self, since: &Memory) -> Result<()> {
        Self::pause(self)?.ram.give_back(since)
    }

    fn retire(self: Box<Self>, dispose: Dispose) {
        let is_stuck = self.abandon_if_stuck();
        let retire = move || {
            let bus = Self::bus(&self).clone();
            let bare = Self::retire(*self);
            dispose(Box::new(bare), bus.take_counters().unwrap_or_default());
        };
        if is_stuck {
            // Without a thread, the VM is dropped here, which waits for the disk after all.
            let _ = Role::Control.spawn("vm-retire", retire);
        } else {
            retire();
        }
    }
}

impl Bus for DeviceBus {
    fn is_stalled(&self) -> bool {
        Self::is_stalled(self)
    }

    fn start_call(&self, opening: Opening) -> Result<()> {
        Self::start_call(self, opening)
    }

    fn tell(&self, tell: Tell) {
        Self::tell(self, tell);
    }

    fn guest_time(&self) -> Option<Duration> {
        Some(Self::guest_time(self))
    }

    fn activity(&self) -> Result<Activity> {
        Self::activity(self)
    }

    fn balloon_report(&self) -> Result<BalloonReport> {
        Self::balloon_report(self)
    }

    fn console_input(&self, bytes: &[u8]) -> Result<usize> {
        Self::console_input(self, bytes)
    }

    fn take_counters(&self) -> Result<Vec<(DeviceId, Counters)>> {
        Self::take_counters(self)
    }
}

impl Still for Paused<'_> {
    fn save(&mut self) -> Result<(KvmState, coppice_devices::State)> {
        let saved = Self::save(self)?;
        self.ram.leave_boot_file().map(|_| saved)
    }

    fn store_dirty<'a>(&mut self, since: &'a Memory, room: u64) -> Result<Stored<'a>> {
        let stored = self.ram.capture(since, room)?;
        self.check_memory().map(|()| stored)
    }

    fn stay_paused(&mut self) {
        self.set_user_paused(true);
    }

    fn dirty(&mut self) -> Result<Vec<PageNumber>> {
        self.ram.dirty()
    }

    fn read(
        &mut self,
        pages: Vec<PageNumber>,
        visit: &mut dyn FnMut(PageNumber, &Page),
    ) -> Result<()> {
        pages.into_iter().for_each(|page| visit(page, self.ram.page(page)));
        Ok(())
    }
}
