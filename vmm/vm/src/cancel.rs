//! How a caller stops waiting.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;

type Waker = Arc<dyn Fn() + Send + Sync>;

/// Tells operations that their caller has given up, and wakes those that wait. Clones are the same
/// token.
#[derive(Clone, Default)]
pub struct CancelToken {
    own: Arc<Flag>,
    /// Those of the tokens that it follows.
    inherited: Vec<Arc<Flag>>,
}

#[derive(Default)]
struct Flag {
    cancelled: AtomicBool,
    wakers: Mutex<BTreeMap<u64, Waker>>,
}

/// A waker stays with its token until this is dropped.
#[must_use]
pub struct OnCancel<'a> {
    token: &'a CancelToken,
    key: u64,
}

impl CancelToken {
    /// A token that is cancelled when any of `parents` is. Cancelling it does not affect them.
    pub fn child_of(parents: &[&Self]) -> Self {
        let inherited = parents.iter().flat_map(|parent| parent.flags()).cloned().collect();
        Self { own: Arc::default(), inherited }
    }

    /// Cancels it, for good.
    pub fn cancel(&self) {
        self.own.cancelled.store(true, Ordering::SeqCst);
        let wakers = std::mem::take(&mut *self.own.wakers.lock());
        wakers.values().for_each(|wake| wake());
    }

    /// Whether it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.flags().any(|flag| flag.cancelled.load(Ordering::SeqCst))
    }

    /// Has `wake`, which must not block, called at least once when it is cancelled, or at once if it
    /// has been.
    pub fn on_cancel(&self, wake: impl Fn() + Send + Sync + 'static) -> OnCancel<'_> {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let key = KEYS.fetch_add(1, Ordering::Relaxed);
        let wake: Waker = Arc::new(wake);
        for flag in self.flags() {
            flag.wakers.lock().insert(key, wake.clone());
        }
        if self.is_cancelled() {
            wake();
        }
        OnCancel { token: self, key }
    }

    /// Has this thread unparked when it is cancelled.
    pub fn unpark_on_cancel(&self) -> OnCancel<'_> {
        let waiter = thread::current();
        self.on_cancel(move || waiter.unpark())
    }

    fn flags(&self) -> impl Iterator<Item = &Arc<Flag>> {
        std::iter::once(&self.own).chain(&self.inherited)
    }
}

impl Drop for OnCancel<'_> {
    fn drop(&mut self) {
        for flag in self.token.flags() {
            flag.wakers.lock().remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn cancelling_wakes_the_waiters_of_every_descendant_and_of_no_ancestor() {
        let root = CancelToken::default();
        let child = CancelToken::child_of(&[&CancelToken::default(), &root]);
        let grandchild = CancelToken::child_of(&[&child]);
        let (sender, woken) = mpsc::channel();
        let report = |name| {
            let sender = sender.clone();
            move || sender.send(name).unwrap()
        };
        let _root = root.on_cancel(report("root"));
        let _grandchild = grandchild.on_cancel(report("grandchild"));
        drop(child.on_cancel(report("dropped")));
        child.cancel();
        let _late = child.on_cancel(report("late"));
        assert_eq!(woken.try_iter().collect::<Vec<_>>(), ["grandchild", "late"]);
        assert!(grandchild.is_cancelled() && !root.is_cancelled());
    }
}
