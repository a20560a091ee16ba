//! A worker's main thread, while it has a guest.

use std::cell::RefCell;
use std::io;

use coppice_api::{Error, Fault, Result};
use coppice_snapshot::{PageNumber, union};

use super::baseline::{Baseline, Fetcher};
use super::control::Control;
use crate::instance::{Instance, Paused};
use crate::worker::process;
use crate::worker::protocol::{Target, ToGuest, ToPaused};

/// Carries out commands until the guest is retired.
pub fn serve(
    mut instance: Instance,
    mut control: Control,
    mut baseline: Baseline,
) -> io::Result<()> {
    let bus = instance.bus().clone();
    let mut read_ahead = None;
    loop {
        match read_ahead.take().map_or_else(|| control.receive(), Ok)? {
            ToGuest::Pause => match instance.pause() {
                Ok(paused) => serve_paused(paused, &[], &mut control, &mut baseline)?,
                Err(error) => refuse_while_paused(&error, &mut control)?,
            },
            ToGuest::PauseAndSave => match bus.freeze().and_then(|()| instance.pause()) {
                Ok(mut paused) => {
                    let dirty = save(&mut paused, &mut control, &mut baseline)?;
                    // The release of a small capture comes soon, and its sender need then wake no core.
                    control.wire.linger();
                    serve_paused(paused, &dirty, &mut control, &mut baseline)?;
                }
                Err(error) => {
                    control.answer::<()>(Err(Fault::from(&error).into()))?;
                    refuse_while_paused(&error, &mut control)?;
                }
            },
            ToGuest::Revert => read_ahead = revert(&mut instance, &mut control, &mut baseline)?,
            ToGuest::ReleaseCleanPages => {
                let since = Fetcher { baseline: &baseline, control: RefCell::new(&mut control) };
                let released = instance.pause().and_then(|paused| paused.ram.give_back(&since));
                baseline.release();
                // SAFETY: it only releases memory that is free.
                unsafe { libc::malloc_trim(0) };
                control.answer(released)?;
            }
            ToGuest::SetPaused(paused) => control.answer(instance.set_paused(paused))?,
            ToGuest::Update(update) => control.answer(instance.update(update))?,
            ToGuest::Measure => control.answer(instance.measure().map(drop))?,
            ToGuest::IsStalled => control.answer(Ok(bus.is_stalled()))?,
            ToGuest::StartCall(opening) => bus.start_call_or_notify(*opening),
            ToGuest::Tell(tell) => bus.tell(tell),
            ToGuest::GuestTime => control.answer(Ok(bus.guest_time()))?,
            ToGuest::Activity => control.answer(bus.activity())?,
            ToGuest::BalloonReport => control.answer(bus.balloon_report())?,
            ToGuest::ConsoleInput(bytes) => control.answer(bus.console_input(&bytes))?,
            ToGuest::TakeCounters => control.answer(bus.take_counters())?,
            ToGuest::Retire | ToGuest::Footprint => break,
        }
    }

    let mut retired = instance.retire();
    control.answer(bus.take_counters())?;
    loop {
        match control.receive()? {
            ToGuest::Footprint => {
                control.answer(Ok(baseline.base().and_then(|base| retired.footprint(base))))?;
            }
            // A call that is just ending may still send these.
            ToGuest::Tell(_) => {}
            _ => control.answer::<()>(Err(Error::stopped("its VM is gone")))?,
        }
    }
}

/// Returns the command that follows, if it has read that and not carried it out.
fn revert(
    instance: &mut Instance,
    control: &mut Control,
    baseline: &mut Baseline,
) -> io::Result<Option<ToGuest>> {
    instance.expect_revert();
    // Its target is only moments behind.
    control.wire.linger();
    let Target { own, base, restore } = control.receive()?;
    baseline.set_own(own.iter().copied(), true);
    baseline.set_own(base.iter().copied(), false);
    let target = Fetcher { baseline, control: RefCell::new(control) };
    let (pages, mut paused) = match instance.revert(union(own, &base), &target, &restore) {
        Ok(reverted) => reverted,
        Err(error) => return control.answer::<()>(Err(error)).map(|()| None),
    };
    control.answer(Ok(pages))?;
    paused.restore_cpus(&restore).unwrap_or_else(|error| process::end(&error));

    // A guest that finds the next call as it starts is woken once, and its vCPU can have this core.
    control.wire.linger();
    if !control.wire.has_spoken() {
        return Ok(None);
    }
    match control.receive()? {
        ToGuest::StartCall(opening) => paused.start_call_or_notify(*opening),
        command => return Ok(Some(command)),
    }
    Ok(None)
}

/// Answers with the guest's state, and sends the dirty pages, which it returns.
fn save(
    paused: &mut Paused<'_>,
    control: &mut Control,
    baseline: &mut Baseline,
) -> io::Result<Vec<PageNumber>> {
    let mut save = || -> Result<_> {
        let (kvm, devices) = paused.save()?;
        paused.ram.leave_boot_file()?.map_or(Ok(()), |file| baseline.set_base(file))?;
        Ok((kvm, devices, paused.ram.dirty()?))
    };
    match save() {
        Ok((kvm, devices, dirty)) => {
            control.answer(Ok((kvm, devices, &dirty)))?;
            control.send_pages(&dirty, paused.ram).map(|()| dirty)
        }
        Err(error) => control.answer::<()>(Err(error)).map(|()| Vec::new()),
    }
}

fn serve_paused(
    mut paused: Paused<'_>,
    dirty: &[PageNumber],
    control: &mut Control,
    baseline: &mut Baseline,
) -> io::Result<()> {
    loop {
        match control.receive()? {
            ToPaused::Dirty => control.answer(paused.ram.dirty())?,
            ToPaused::Send(pages) => {
                control.answer(Ok(()))?;
                control.send_pages(&pages, paused.ram)?;
            }
            ToPaused::Release { captured, stay_paused } => {
                if let Some(changed) = captured {
                    baseline.set_own(changed.iter().copied(), true);
                    paused.ram.mark_captured(dirty, changed);
                }
                if stay_paused {
                    paused.set_user_paused(true);
                }
                return Ok(());
            }
        }
    }
}

/// For a pause that did not come about.
fn refuse_while_paused(error: &Error, control: &mut Control) -> io::Result<()> {
    while !matches!(control.receive()?, ToPaused::Release { .. }) {
        control.answer::<()>(Err(Fault::from(error).into()))?;
    }
    Ok(())
}
