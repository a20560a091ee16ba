//! Building VMs ahead of need, and destroying them, both off the callers' path.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Result, host};
use crate::kvm::Host;
use crate::machine::Shape;
use crate::ram::{self, Footprint};
use crate::threads::Role;
use crate::vm::Spare;

/// Spares are kept for this many of the shapes last asked for.
const SHAPES: usize = 4;
/// Closing a VM mostly waits for the kernel's grace periods, so several can overlap.
const WRECKERS: usize = 4;
/// Whoever would add to a longer queue of VMs to destroy waits instead.
const MAX_SCRAP: usize = 8;
/// Building a VM locks all our mappings, which would stall the first faults of the one just taken.
const HEAD_START: Duration = Duration::from_millis(3);
/// How long a footprint is kept, and with it prefaulted memory and the file under that.
const FOOTPRINTS_LAST: Duration = Duration::from_secs(60);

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
    shelves: VecDeque<Shelf>,
    scrap: VecDeque<(Shape, Spare)>,
    destroying: usize,
    closed: bool,
}

struct Shelf {
    shape: Shape,
    /// Those that are prefaulted come last, and are taken first.
    spares: VecDeque<Spare>,
    /// That of the last VM to retire, and when it did.
    footprint: Option<(Footprint, Instant)>,
    /// What the next spare is to be prefaulted with. There is one for each VM that retires, so a
    /// burst of forks is not slowed by it.
    forecast: Option<Footprint>,
}

impl State {
    fn shelf(&mut self, shape: &Shape) -> Option<&mut Shelf> {
        self.shelves.iter_mut().find(|shelf| shelf.shape == *shape)
    }

    fn clear(&mut self, Shelf { shape, spares, .. }: Shelf) {
        self.scrap.extend(spares.into_iter().map(|spare| (shape.clone(), spare)));
    }
}

impl Shelf {
    fn new(shape: &Shape) -> Self {
        Self { shape: shape.clone(), spares: VecDeque::new(), footprint: None, forecast: None }
    }

    fn learn(&mut self, footprint: Footprint) {
        self.forecast = self.footprint.as_ref().and_then(|(last, _)| footprint.shared_with(last));
        self.footprint = Some((footprint, Instant::now()));
    }

    fn next_to_prefault(&mut self) -> Option<(Spare, Footprint)> {
        let forecast = self.forecast.take()?;
        Some((self.spares.pop_front_if(|spare| !spare.is_prefaulted())?, forecast))
    }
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
        let found = state.shelves.iter().position(|shelf| shelf.shape == *shape);
        let shelf = found.and_then(|index| state.shelves.remove(index));
        let mut shelf = shelf.or_else(|| restock.then(|| Shelf::new(shape)));
        let spare = shelf.as_mut().and_then(|shelf| shelf.spares.pop_back());
        shelf.into_iter().for_each(|shelf| state.shelves.push_front(shelf));
        if state.shelves.len() > SHAPES
            && let Some(oldest) = state.shelves.pop_back()
        {
            state.clear(oldest);
            self.0.scrapped.notify_all();
        }
        self.0.wanted.notify_one();
        drop(state);
        spare.map_or_else(|| self.0.new_spare(shape), Ok)
    }

    /// Has a used VM destroyed.
    pub fn scrap(&self, shape: Shape, used: Spare) {
        let mut state = self.0.state.lock();
        self.0.destroyed.wait_while(&mut state, |state| state.scrap.len() >= MAX_SCRAP);
        state.scrap.push_back((shape, used));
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

    /// Lets go of a footprint that has lapsed, and replaces the spares that it may have prefaulted.
    pub fn trim(&self) {
        let mut state = self.0.state.lock();
        let is_stale = |(_, since): &(_, Instant)| since.elapsed() > FOOTPRINTS_LAST;
        let has_lapsed = |shelf: &&mut Shelf| shelf.footprint.as_ref().is_some_and(is_stale);
        let renew = |shelf: &mut Shelf| std::mem::replace(shelf, Shelf::new(&shelf.shape));
        if let Some(old) = state.shelves.iter_mut().find(has_lapsed).map(renew) {
            state.clear(old);
            self.0.scrapped.notify_all();
            self.0.wanted.notify_one();
        }
    }

    pub fn spares(&self) -> usize {
        self.0.state.lock().shelves.iter().map(|shelf| shelf.spares.len()).sum()
    }

    pub fn prefaulted(&self) -> usize {
        let state = self.0.state.lock();
        let spares = state.shelves.iter().flat_map(|shelf| &shelf.spares);
        spares.filter(|spare| spare.is_prefaulted()).count()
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
            let is_short = |shelf: &&Shelf| shelf.spares.len() < self.spares_per_shape;
            let short = state.shelves.iter().find(is_short).map(|shelf| shelf.shape.clone());
            let next = |shelf: &mut Shelf| Some((shelf.next_to_prefault()?, shelf.shape.clone()));
            let (shape, built) = if let Some(shape) = short {
                let built = MutexGuard::unlocked(&mut state, || self.new_spare(&shape));
                (shape, built)
            } else if let Some(((mut spare, forecast), shape)) =
                state.shelves.iter_mut().find_map(next)
            {
                let prefault = move || spare.prefault(&forecast).map(|()| spare);
                (shape, MutexGuard::unlocked(&mut state, prefault))
            } else {
                self.wanted.wait(&mut state);
                // Whoever takes another meanwhile ends the wait, so a burst does not run dry.
                if state.shelves.iter().all(|shelf| !shelf.spares.is_empty()) {
                    self.wanted.wait_for(&mut state, HEAD_START);
                }
                continue;
            };
            let closed = state.closed;
            match (built, state.shelf(&shape)) {
                (Ok(spare), Some(shelf)) if spare.is_prefaulted() => shelf.spares.push_back(spare),
                (Ok(spare), Some(shelf)) => shelf.spares.push_front(spare),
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
            let Some((shape, mut used)) = state.scrap.pop_front() else {
                self.scrapped.wait(&mut state);
                continue;
            };
            state.destroying += 1;
            // With more waiting, there is no time to spare for it.
            if state.scrap.is_empty()
                && let Some(footprint) = MutexGuard::unlocked(&mut state, || used.footprint())
                && let Some(shelf) = state.shelf(&shape)
            {
                shelf.learn(footprint);
                self.wanted.notify_one();
            }
            MutexGuard::unlocked(&mut state, || drop(used));
            state.destroying -= 1;
            self.destroyed.notify_all();
        }
    }
}
