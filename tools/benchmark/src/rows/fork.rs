//! Fork and wake: moving a spare VM to a snapshot.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{alternate, sample};
use crate::bench::{Bench, settle, time};
use crate::monitor::{Monitor, Sandbox};
use crate::probe::{self, BRIEF_STATE, Change, MEMORY_MIB, MIB, Model, PROBE};
use crate::report::{Measured, Sample};

const CHANGE: Change = Change { count: MIB, places: 0, value: 1 };

/// A running sandbox that has made [`CHANGE`].
pub struct Parent<'a> {
    monitor: &'a Monitor,
    sandbox: Sandbox<'a>,
    model: Model,
    state: String,
}

impl<'a> Parent<'a> {
    pub fn new(monitor: &'a Monitor) -> Result<Self> {
        let sandbox = monitor.create(PROBE)?;
        let mut model = Model::filled(MEMORY_MIB);
        model.apply(&sandbox, CHANGE)?;
        let state = sandbox.run("state")?;
        Ok(Self { monitor, sandbox, model, state })
    }

    /// Times a fork, and deletes its children.
    pub fn fork(&self, count: usize) -> Result<Sample> {
        let (sample, children) = self.fork_and_keep(count)?;
        children.into_iter().try_for_each(Sandbox::delete).map(|()| sample)
    }

    fn fork_and_keep(&self, count: usize) -> Result<(Sample, Vec<Sandbox<'a>>)> {
        let Self { monitor, sandbox, model, state } = self;
        // It has run since its last fork, so that snapshot will not do again.
        sandbox.expect("state", state)?;
        let (ours, children) = from_rest(monitor, || {
            let children = sandbox.fork(&json!({"count": count}))?;
            children.iter().try_for_each(|child| child.expect("state", state))?;
            if count > 1 {
                monitor.await_spares()?;
            }
            Ok(children)
        })?;
        children.iter().try_for_each(|child| model.check(child, CHANGE))?;
        Ok((ours, children))
    }
}

/// Times `work`, starting with a full pool and a quiet monitor.
pub fn from_rest<T>(monitor: &Monitor, work: impl FnOnce() -> Result<T>) -> Result<(Sample, T)> {
    monitor.await_spares()?;
    let before = monitor.pages_moved()?;
    settle();
    let (micros, outcome) = time(work)?;
    Ok((sample((micros, monitor.pages_moved()?.saturating_sub(before))), outcome))
}

pub fn one(bench: &Bench) -> Result<Measured> {
    forks(bench, 1, 100)
}

pub fn hundred(bench: &Bench) -> Result<Measured> {
    forks(bench, 100, 5)
}

fn forks(bench: &Bench, count: usize, rounds: u64) -> Result<Measured> {
    let images = probe::images(bench)?;
    let (reload, brief_state) = probe::reload(bench)?;
    let monitor = images.serve()?;
    let parent = Parent::new(&monitor)?;
    let rest = || (0..count.div_ceil(4)).for_each(|_| settle());
    monitor.profile("fork", || {
        alternate(reload.baseline(), rounds, |_| {
            let ours = parent.fork(count)?;
            rest();
            let loads = (0..count).map(|_| reload.load(BRIEF_STATE, &brief_state));
            let (theirs, loaded) = time(|| loads.collect::<Result<Vec<_>>>())?;
            drop(loaded);
            rest();
            Ok((ours, theirs))
        })
    })
}

/// The children stay, since a monitor learns what to fault in from the VMs that end.
pub fn cold(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let (reload, brief_state) = probe::reload(bench)?;
    let monitor = images.serve()?;
    let parent = Parent::new(&monitor)?;
    monitor.profile("fork", || {
        alternate(reload.baseline(), 100, |_| {
            ensure!(monitor.prefaulted_vms()? == 0, "a VM has taken its faults ahead");
            let (ours, _children) = parent.fork_and_keep(1)?;
            Ok((ours, reload.time(BRIEF_STATE, &brief_state)?))
        })
    })
}

pub fn wake(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let (reload, brief_state) = probe::reload(bench)?;
    let monitor = images.serve()?;
    let Parent { sandbox, model, state, .. } = Parent::new(&monitor)?;
    monitor.profile("wake", || {
        alternate(reload.baseline(), 100, |_| {
            sandbox.post("suspend", &json!({}))?;
            ensure!(sandbox.state()? == "suspended", "the sandbox did not suspend");
            let (ours, ()) = from_rest(&monitor, || sandbox.expect("state", &state))?;
            model.check(&sandbox, CHANGE)?;
            Ok((ours, reload.time(BRIEF_STATE, &brief_state)?))
        })
    })
}
