//! Building VMs ahead of need, and destroying them, both off the callers' path.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Result, host};
use crate::kvm::Host;
use crate::machine::Shape;
use crate::ram;
use crate::threads::Role;
use crate::vm::Spare;

/// Spares are kept for this many of the shapes last asked for.
const SHAPES: usize = 4;
/// Closing a VM mostly waits for the kernel's grace periods, so several can overlap.
const WRECKERS: usize = 4;
/// Whoever would add to a longer queue of VMs to destroy waits instead.
const MAX_SCRAP: usize = 8;

pub struct Garage(Arc<Yard>);

struct Yard {
    host: Arc<Host>,
    spares_per_shape: usize,
    ram: Arc<ram::Common>,
    state: Mutex<State>,
    wanted: Condvar,
    scrapped: Condvar,
    destroyed: Condvar,
}

#[derive(Default)]
struct State {
    /// The shape last asked for is first.
    shelves: VecDeque<(Shape, Vec<Spare>)>,
    scrap: VecDeque<Spare>,
    destroying: usize,
    closed: bool,
}

impl Garage {
    pub fn new(kvm: Arc<Host>, spares_per_shape: usize) -> Result<Self> {
        let ram = ram::Common::new(kvm.shadow_paging)?;
        let (state, wanted, scrapped, destroyed) = Default::default();
        let yard = Yard { host: kvm, spares_per_shape, ram, state, wanted, scrapped, destroyed };
        let this = Self(Arc::new(yard));
        let jobs = [("builder", Yard::build as fn(&Yard))].into_iter();
        for (name, job) in jobs.chain([("wrecker", Yard::wreck as fn(&Yard)); WRECKERS]) {
            let yard = this.0.clone();
            Role::Control.spawn(name, move || job(&yard)).map_err(host("start a thread"))?;
        }
        Ok(this)
    }

    /// A VM of this shape: a spare if there is one. With `restock`, more are built behind it.
    pub fn take(&self, shape: &Shape, restock: bool) -> Result<Spare> {
        let mut state = self.0.state.lock();
        let found = state.shelves.iter().position(|(shelved, _)| shelved == shape);
        let shelf = found.and_then(|index| state.shelves.remove(index));
        let mut shelf = shelf.or_else(|| restock.then(|| (shape.clone(), Vec::new())));
        let spare = shelf.as_mut().and_then(|(_, spares)| spares.pop());
        shelf.into_iter().for_each(|shelf| state.shelves.push_front(shelf));
        if state.shelves.len() > SHAPES {
            let oldest = state.shelves.pop_back();
            state.scrap.extend(oldest.into_iter().flat_map(|(_, spares)| spares));
            self.0.scrapped.notify_all();
        }
        self.0.wanted.notify_one();
        drop(state);
        spare.map_or_else(|| self.0.new_spare(shape), Ok)
    }

    /// Has a used VM destroyed.
    pub fn scrap(&self, used: Spare) {
        let mut state = self.0.state.lock();
        self.0.destroyed.wait_while(&mut state, |state| state.scrap.len() >= MAX_SCRAP);
        state.scrap.push_back(used);
        self.0.scrapped.notify_one();
    }

    /// Waits until the VMs scrapped so far have given their memory back.
    pub fn finish_scrapping(&self) {
        let mut state = self.0.state.lock();
        // Bounded, since under load there are always more.
        for _ in 0..MAX_SCRAP + WRECKERS {
            if state.scrap.len() + state.destroying > 0 {
                self.0.destroyed.wait(&mut state);
            }
        }
    }

    pub fn spares(&self) -> usize {
        self.0.state.lock().shelves.iter().map(|(_, spares)| spares.len()).sum()
    }

    pub fn paging(&self) -> &coppice_snapshot::Paging {
        &self.0.ram.paging
    }

    pub fn phases(&self) -> &ram::Phases {
        &self.0.ram.phases
    }

    pub fn private_bytes(&self) -> u64 {
        self.0.ram.private_bytes()
    }
}

impl Drop for Garage {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.wanted.notify_all();
        self.0.scrapped.notify_all();
    }
}

impl Yard {
    fn new_spare(&self, shape: &Shape) -> Result<Spare> {
        Spare::new(&self.host, shape, &self.ram)
    }

    fn build(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let short =
                state.shelves.iter().find(|(_, spares)| spares.len() < self.spares_per_shape);
            let Some(shape) = short.map(|(shape, _)| shape.clone()) else {
                self.wanted.wait(&mut state);
                continue;
            };
            let built = MutexGuard::unlocked(&mut state, || self.new_spare(&shape));
            let closed = state.closed;
            match (built, state.shelves.iter_mut().find(|(shelved, _)| *shelved == shape)) {
                (Ok(spare), Some((_, spares))) => spares.push(spare),
                (Ok(unwanted), None) => MutexGuard::unlocked(&mut state, || drop(unwanted)),
                // The next to need one builds it, and hears the cause.
                (Err(_), _) if !closed => self.wanted.wait(&mut state),
                (Err(_), _) => {}
            }
        }
    }

    fn wreck(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let Some(used) = state.scrap.pop_front() else {
                self.scrapped.wait(&mut state);
                continue;
            };
            state.destroying += 1;
            MutexGuard::unlocked(&mut state, || drop(used));
            state.destroying -= 1;
            self.destroyed.notify_all();
        }
    }
}
