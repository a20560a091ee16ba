//! A second thread for large copies. One core cannot saturate memory, and while a guest is paused
//! the core that it ran on is free.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;

const SPIN: Duration = Duration::from_micros(50);

type Work = dyn Fn() + Sync;

/// One for a whole tenant. Dropping it ends the thread.
pub struct CopyHelper(Arc<WorkSlot>);

#[derive(Default)]
struct WorkSlot {
    task: Mutex<Task>,
    changed: Condvar,
}

#[derive(Default)]
enum Task {
    #[default]
    None,
    Offered(&'static Work),
    Taken,
    Done,
    Quit,
}

impl CopyHelper {
    pub fn new() -> Result<Self> {
        let slot = Arc::new(WorkSlot::default());
        let theirs = slot.clone();
        Role::Device.spawn("copier", move || theirs.serve()).map_err(host("start a thread"))?;
        Ok(Self(slot))
    }

    /// Calls `each` on all the items, in batches, here and on the other thread, which has a head
    /// start while `first` runs here. Nothing waits for that thread to be free or to be scheduled:
    /// whatever it does not get to is done here.
    pub fn share<T: Send, R>(
        &self,
        items: &mut [T],
        batch: usize,
        each: impl Fn(&mut [T]) + Sync,
        first: impl FnOnce() -> R,
    ) -> R {
        let worth_waking = items.len() > 4 * batch;
        let batches = Mutex::new(items.chunks_mut(batch));
        let work = || std::iter::from_fn(|| batches.lock().next()).for_each(&each);
        let work: &(dyn Fn() + Sync) = &work;
        // SAFETY: the offer is withdrawn, or its run waited for, before `work` goes out of scope.
        let offer = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static Work>(work) };
        let _offer = worth_waking.then(|| self.0.offer(offer));
        let result = first();
        work();
        result
    }
}

impl Drop for CopyHelper {
    fn drop(&mut self) {
        *self.0.task.lock() = Task::Quit;
        self.0.changed.notify_all();
    }
}

/// Dropping it ends the other thread's use of the work.
struct Offer<'a>(&'a WorkSlot);

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        // The other thread is within a batch of the end, which is less than sleeping would cost.
        let since = Instant::now();
        while matches!(*self.0.task.lock(), Task::Taken) && since.elapsed() < SPIN {
            std::hint::spin_loop();
        }
        let mut task = self.0.task.lock();
        self.0.changed.wait_while(&mut task, |task| matches!(task, Task::Taken));
        *task = Task::None;
    }
}

impl WorkSlot {
    fn offer(&self, work: &'static Work) -> Option<Offer<'_>> {
        let mut task = self.task.lock();
        matches!(*task, Task::None).then(|| {
            *task = Task::Offered(work);
            self.changed.notify_all();
            Offer(self)
        })
    }

    fn serve(&self) {
        let mut task = self.task.lock();
        loop {
            match *task {
                Task::Offered(work) => {
                    *task = Task::Taken;
                    MutexGuard::unlocked(&mut task, work);
                    *task = Task::Done;
                    self.changed.notify_all();
                }
                Task::Quit => return,
                Task::None | Task::Taken | Task::Done => self.changed.wait(&mut task),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_done_once_however_many_callers_compete() {
        let hand = CopyHelper::new().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for len in 0..300 {
                        let mut items = vec![0; len * 7];
                        hand.share(
                            &mut items,
                            8,
                            |batch| batch.iter_mut().for_each(|n| *n += 1),
                            || (),
                        );
                        assert!(items.iter().all(|&n| n == 1));
                    }
                });
            }
        });
    }
}
