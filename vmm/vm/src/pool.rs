//! Building VMs ahead of need, and destroying them, both off the callers' path.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;
use coppice_machine::{Shape, Snapshot};
use coppice_snapshot::{Memory, PageNumber, Slab};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::guest::{Retired, Spare};
use crate::ram::MOST_PREFAULTED;

/// Spares are kept for this many of the shapes last asked for.
const SHAPES: usize = 4;
/// Closing a VM mostly waits for the kernel's grace periods, so several can overlap.
const DESTROY_THREADS: usize = 4;
/// Whoever would add to a longer queue of VMs to destroy waits instead.
const MAX_TO_DESTROY: usize = 8;
/// Far longer than a VM takes to be destroyed.
const DESTROY_LIMIT: Duration = Duration::from_secs(2);
/// Building a VM locks all our mappings, which would stall the first faults of the one just taken.
const HEAD_START: Duration = Duration::from_millis(3);
/// How long a footprint is kept, and with it prefaulted memory and the file under that.
const FOOTPRINTS_LAST: Duration = Duration::from_secs(60);
/// Far longer than a fork takes from its capture to its first child.
const RESERVATIONS_LAST: Duration = Duration::from_secs(1);

pub type Build = Box<dyn Fn(&Shape) -> Result<Box<dyn Spare>> + Send + Sync>;

pub struct VmPool(Arc<PoolInner>);

/// A VM that has had no guest.
pub struct Unused {
    pub vm: Box<dyn Spare>,
    /// The base on which it is prefaulted.
    pub prefaulted: Option<Memory>,
    /// It has the memory and the vCPUs of the snapshot that it is reserved for.
    pub is_loaded: bool,
}

/// A VM to destroy.
pub struct Used {
    pub vm: Box<dyn Retired>,
    pub shape: Shape,
    /// Its base, if that is a file on disk with no slab over it.
    pub golden: Option<Memory>,
    /// It counts against the budget while the VM maps it.
    pub _slab: Option<Arc<Slab>>,
}

enum Garbage {
    Unused { _spare: Unused },
    Used(Used),
}

/// A spare that has a sandbox's pages, and so serves one snapshot of that or nothing.
struct Reserved {
    spare: Unused,
    /// Not its id, since the same snapshot lies over another base once it is loaded from a store.
    snapshot: Weak<Snapshot>,
    since: Instant,
}

/// Some ascending pages of a golden file.
struct Footprint {
    base: Memory,
    pages: Vec<PageNumber>,
}

struct PoolInner {
    build: Build,
    spares_per_shape: usize,
    state: Mutex<State>,
    wanted: Condvar,
    retired: Condvar,
    destroyed: Condvar,
}

#[derive(Default)]
struct State {
    /// The shape last asked for is first.
    pools: VecDeque<ShapePool>,
    reserved: Vec<Reserved>,
    to_destroy: VecDeque<Garbage>,
    destroying: usize,
    closed: bool,
}

struct ShapePool {
    shape: Shape,
    /// Those that are prefaulted come last, and are taken first.
    spares: VecDeque<Unused>,
    /// That of the last VM to retire, and when it did.
    footprint: Option<(Footprint, Instant)>,
    /// What the next spare is to be prefaulted with. There is one for each VM that retires, so a
    /// burst of forks is not slowed by it.
    expected: Option<Footprint>,
}

impl Unused {
    pub fn new(vm: Box<dyn Spare>) -> Self {
        Self { vm, prefaulted: None, is_loaded: false }
    }

    fn is_prefaulted(&self) -> bool {
        self.prefaulted.is_some()
    }

    fn prefault(mut self, Footprint { base, pages }: Footprint) -> Result<Self> {
        self.vm.prefault(base.base(), &pages)?;
        Ok(Self { prefaulted: Some(base), ..self })
    }
}

impl Used {
    fn footprint(&mut self) -> Option<Footprint> {
        let base = self.golden.clone().filter(|base| base.base().check().is_ok())?;
        Some(Footprint { pages: self.vm.footprint(base.base())?, base })
    }
}

impl Footprint {
    /// The pages that are in both, if there are any.
    fn shared_with(&self, other: &Self) -> Option<Self> {
        let in_both = |page: &PageNumber| other.pages.binary_search(page).is_ok();
        let pages = self.pages.iter().copied().filter(in_both);
        let pages: Vec<_> = pages.take(MOST_PREFAULTED).collect();
        (self.base.shares_base(&other.base) && !pages.is_empty())
            .then(|| Self { base: self.base.clone(), pages })
    }
}

impl State {
    fn pool(&mut self, shape: &Shape) -> Option<&mut ShapePool> {
        self.pools.iter_mut().find(|pool| pool.shape == *shape)
    }

    fn clear(&mut self, ShapePool { spares, .. }: ShapePool) {
        self.to_destroy.extend(spares.into_iter().map(|_spare| Garbage::Unused { _spare }));
    }
}

impl ShapePool {
    fn new(shape: &Shape) -> Self {
        Self { shape: shape.clone(), spares: VecDeque::new(), footprint: None, expected: None }
    }

    fn learn(&mut self, footprint: Footprint) {
        self.expected = self.footprint.as_ref().and_then(|(last, _)| footprint.shared_with(last));
        self.footprint = Some((footprint, Instant::now()));
    }

    fn next_to_prefault(&mut self) -> Option<(Unused, Footprint)> {
        let expected = self.expected.take()?;
        Some((self.spares.pop_front_if(|spare| !spare.is_prefaulted())?, expected))
    }
}

impl VmPool {
    pub fn new(build: Build, spares_per_shape: usize) -> Result<Self> {
        let this = Self(Arc::new(PoolInner {
            build,
            spares_per_shape,
            state: Mutex::default(),
            wanted: Condvar::new(),
            retired: Condvar::new(),
            destroyed: Condvar::new(),
        }));
        this.spawn("vm-build", PoolInner::build)?;
        for _ in 0..DESTROY_THREADS {
            this.spawn("vm-destroy", PoolInner::destroy)?;
        }
        Ok(this)
    }

    fn spawn(&self, name: &str, job: fn(&PoolInner)) -> Result<()> {
        let inner = self.0.clone();
        Role::Control.spawn(name, move || job(&inner)).map(drop).map_err(host("start a thread"))
    }

    /// A VM of this shape: a spare if there is one. With `restock`, more are built behind it.
    pub fn take(&self, shape: &Shape, restock: bool) -> Result<Unused> {
        let spare = self.take_spare(shape, restock);
        self.refill();
        spare.map_or_else(|| self.0.new_spare(shape), Ok)
    }

    /// A spare, if one is ready, which is to be [reserved](Self::reserve). It is replaced at the next [`Self::refill`].
    pub fn borrow(&self, shape: &Shape) -> Option<Unused> {
        self.take_spare(shape, false)
    }

    fn take_spare(&self, shape: &Shape, restock: bool) -> Option<Unused> {
        let mut state = self.0.state.lock();
        let found = state.pools.iter().position(|pool| pool.shape == *shape);
        let pool = found.and_then(|index| state.pools.remove(index));
        let mut pool = pool.or_else(|| restock.then(|| ShapePool::new(shape)));
        let spare = pool.as_mut().and_then(|pool| pool.spares.pop_back());
        if let Some(pool) = pool {
            state.pools.push_front(pool);
        }
        if state.pools.len() > SHAPES
            && let Some(oldest) = state.pools.pop_back()
        {
            state.clear(oldest);
            self.0.retired.notify_all();
        }
        spare
    }

    /// Keeps a spare for one snapshot, for a moment.
    pub fn reserve(&self, spare: Unused, snapshot: &Arc<Snapshot>) {
        let snapshot = Arc::downgrade(snapshot);
        self.0.state.lock().reserved.push(Reserved { spare, snapshot, since: Instant::now() });
    }

    /// The spare that is reserved for this snapshot.
    pub fn claim(&self, snapshot: &Arc<Snapshot>) -> Option<Unused> {
        let mut state = self.0.state.lock();
        let index =
            state.reserved.iter().position(|it| it.snapshot.as_ptr() == Arc::as_ptr(snapshot))?;
        Some(state.reserved.swap_remove(index).spare)
    }

    /// Has the spares that are missing built.
    pub fn refill(&self) {
        self.0.wanted.notify_one();
    }

    /// Has a used VM destroyed.
    pub fn destroy_later(&self, used: Used) {
        let mut state = self.0.state.lock();
        self.0.destroyed.wait_while(&mut state, |state| state.to_destroy.len() >= MAX_TO_DESTROY);
        state.to_destroy.push_back(Garbage::Used(used));
        self.0.retired.notify_one();
    }

    /// Waits until the VMs retired so far have given their memory back, unless that is stuck.
    pub fn wait_for_destruction(&self) {
        let mut state = self.0.state.lock();
        // Bounded, since under load there are always more.
        for _ in 0..MAX_TO_DESTROY + DESTROY_THREADS {
            if state.to_destroy.len() + state.destroying == 0
                || self.0.destroyed.wait_for(&mut state, DESTROY_LIMIT).timed_out()
            {
                return;
            }
        }
    }

    /// Replaces the spares that were borrowed and never claimed. Lets go of a footprint that has lapsed, and
    /// replaces the spares that it may have prefaulted.
    pub fn trim(&self) {
        let mut state = self.0.state.lock();
        let State { reserved, to_destroy, .. } = &mut *state;
        for unclaimed in reserved.extract_if(.., |it| it.since.elapsed() > RESERVATIONS_LAST) {
            to_destroy.push_back(Garbage::Unused { _spare: unclaimed.spare });
            self.0.retired.notify_one();
        }
        if state.pools.iter().any(|pool| pool.spares.len() < self.0.spares_per_shape) {
            self.refill();
        }
        let is_stale = |(_, since): &(_, Instant)| since.elapsed() > FOOTPRINTS_LAST;
        let has_lapsed = |pool: &&mut ShapePool| pool.footprint.as_ref().is_some_and(is_stale);
        let renew = |pool: &mut ShapePool| std::mem::replace(pool, ShapePool::new(&pool.shape));
        if let Some(old) = state.pools.iter_mut().find(has_lapsed).map(renew) {
            state.clear(old);
            self.0.retired.notify_all();
            self.0.wanted.notify_one();
        }
    }

    /// How many spares there are, and how many of those are prefaulted.
    pub fn count(&self) -> (usize, usize) {
        let state = self.0.state.lock();
        let spares = || state.pools.iter().flat_map(|pool| &pool.spares);
        (spares().count(), spares().filter(|spare| spare.is_prefaulted()).count())
    }
}

impl Drop for VmPool {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.wanted.notify_all();
        self.0.retired.notify_all();
    }
}

impl PoolInner {
    fn new_spare(&self, shape: &Shape) -> Result<Unused> {
        (self.build)(shape).map(Unused::new)
    }

    fn build(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let is_short = |pool: &&ShapePool| pool.spares.len() < self.spares_per_shape;
            let short = state.pools.iter().find(is_short).map(|pool| pool.shape.clone());
            let next = |pool: &mut ShapePool| Some((pool.next_to_prefault()?, pool.shape.clone()));
            let (shape, built) = if let Some(shape) = short {
                let built = MutexGuard::unlocked(&mut state, || self.new_spare(&shape));
                (shape, built)
            } else if let Some(((spare, expected), shape)) = state.pools.iter_mut().find_map(next) {
                (shape, MutexGuard::unlocked(&mut state, || spare.prefault(expected)))
            } else {
                self.wanted.wait(&mut state);
                // Whoever takes another meanwhile ends the wait, so a burst does not run dry.
                if state.pools.iter().all(|pool| !pool.spares.is_empty()) {
                    self.wanted.wait_for(&mut state, HEAD_START);
                }
                continue;
            };
            let closed = state.closed;
            match (built, state.pool(&shape)) {
                (Ok(spare), Some(pool)) if spare.is_prefaulted() => pool.spares.push_back(spare),
                (Ok(spare), Some(pool)) => pool.spares.push_front(spare),
                (Ok(unwanted), None) => MutexGuard::unlocked(&mut state, || drop(unwanted)),
                // The next to need one builds it, and hears the cause.
                (Err(_), _) if !closed => self.wanted.wait(&mut state),
                (Err(_), _) => {}
            }
        }
    }

    fn destroy(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let Some(mut garbage) = state.to_destroy.pop_front() else {
                self.retired.wait(&mut state);
                continue;
            };
            state.destroying += 1;
            // With more waiting, there is no time to spare for it.
            if state.to_destroy.is_empty()
                && let Garbage::Used(used) = &mut garbage
                && let Some(footprint) = MutexGuard::unlocked(&mut state, || used.footprint())
                && let Some(pool) = state.pool(&used.shape)
            {
                pool.learn(footprint);
                self.wanted.notify_one();
            }
            MutexGuard::unlocked(&mut state, || drop(garbage));
            state.destroying -= 1;
            self.destroyed.notify_all();
        }
    }
}
