//! Keeping requests away from a sandbox while it moves.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tokio_util::sync::CancellationToken;

/// A gate for each key that anybody is interested in.
pub struct Gates<K>(Mutex<State<K>>);

struct State<K> {
    all: HashMap<K, Weak<Gate>>,
    /// How many there were when those that have gone were last forgotten.
    kept: usize,
}

#[derive(Default)]
pub struct Gate {
    lock: Arc<RwLock<()>>,
    /// What hangs up on each who has a pass, by its number.
    holders: Mutex<HashMap<u64, CancellationToken>>,
    passes: AtomicU64,
    /// Held by whoever tells the registry that the sandbox is about to change.
    pub marking: tokio::sync::Mutex<()>,
}

/// The gate cannot close while this exists.
pub struct Pass {
    pub gate: Arc<Gate>,
    number: u64,
    _guard: OwnedRwLockReadGuard<()>,
}

/// Nobody has a pass while this exists.
pub struct Closed {
    _gate: Arc<Gate>,
    _guard: OwnedRwLockWriteGuard<()>,
}

impl<K> Default for Gates<K> {
    fn default() -> Self {
        Self(Mutex::new(State { all: HashMap::new(), kept: 0 }))
    }
}

impl<K: Hash + Eq> Gates<K> {
    pub fn get(&self, key: K) -> Arc<Gate> {
        let mut state = self.0.lock();
        if let Some(gate) = state.all.get(&key).and_then(Weak::upgrade) {
            return gate;
        }
        if state.all.len() > 2 * state.kept {
            state.all.retain(|_, gate| gate.strong_count() > 0);
            state.kept = state.all.len();
        }
        let gate = Arc::default();
        state.all.insert(key, Arc::downgrade(&gate));
        gate
    }
}

impl Gate {
    pub async fn enter(self: Arc<Self>, hang_up: CancellationToken) -> Pass {
        let guard = self.lock.clone().read_owned().await;
        self.pass(guard, hang_up)
    }

    /// A pass for the node's own use, unless it would have to wait.
    pub fn try_enter(self: Arc<Self>) -> Option<Pass> {
        let guard = self.lock.clone().try_read_owned().ok()?;
        Some(self.pass(guard, CancellationToken::new()))
    }

    fn pass(self: Arc<Self>, guard: OwnedRwLockReadGuard<()>, hang_up: CancellationToken) -> Pass {
        let number = self.passes.fetch_add(1, Ordering::SeqCst);
        self.holders.lock().insert(number, hang_up);
        Pass { gate: self, number, _guard: guard }
    }

    /// Those who come while this waits wait too.
    pub async fn close(self: &Arc<Self>) -> Closed {
        Closed { _gate: self.clone(), _guard: self.lock.clone().write_owned().await }
    }

    pub fn try_close(self: &Arc<Self>) -> Option<Closed> {
        Some(Closed { _gate: self.clone(), _guard: self.lock.clone().try_write_owned().ok()? })
    }

    /// Hangs up on all who have a pass.
    pub fn clear(&self) {
        self.holders.lock().values().for_each(CancellationToken::cancel);
    }

    /// How many passes it has given.
    pub fn passes(&self) -> u64 {
        self.passes.load(Ordering::SeqCst)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.gate.holders.lock().remove(&self.number);
    }
}
