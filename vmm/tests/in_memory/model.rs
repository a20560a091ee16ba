//! Random operations, cancellations and faults, against a model in which a sandbox is an array.

use std::thread;

use coppice_api::Result;
use coppice_vmm::{
    Call, CancelToken, ErrorKind, Options, Sandbox, SandboxId, SnapshotId, Tags, Tenant,
};
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::faults::{INJECTED, Step};
use crate::guest::{Contents, PAGES};
use crate::host::{Host, create, eventually, metric, read};

/// So few that most operations evict a sandbox.
const MAX_RUNNING: usize = 2;

#[derive(Clone, Debug)]
enum Operation {
    Create,
    CreateAt(Index),
    Write { page: usize, value: u8, atomic: bool, ending: Ending },
    Read,
    Checkpoint,
    Rollback,
    RollbackTo(Index),
    Fork(usize),
    Suspend,
    Delete,
    Persist(Index),
    DeleteSnapshot(Index),
    Restart,
    Crash,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Succeeds,
    Fails,
    Crashes,
    IsCancelled,
    IsRolledBack,
}

/// An operation, the sandbox that it is for, and the steps that fail under it.
type Turn = (Operation, Index, Vec<Step>);

#[derive(Clone, Copy, Debug)]
struct Expected {
    id: SandboxId,
    contents: Contents,
    rollback_target: Contents,
    /// No crash may take it away.
    is_stored: bool,
}

struct Model<'a> {
    host: &'a Host,
    tenant: Tenant,
    sandboxes: Vec<Expected>,
    snapshots: Vec<(SnapshotId, Contents)>,
    checkpoints: usize,
}

fn operation() -> impl Strategy<Value = Operation> {
    use Ending::*;
    let ending = select(vec![Succeeds, Succeeds, Fails, Crashes, IsCancelled, IsRolledBack]);
    let write = (0..PAGES, 1..=u8::MAX, any::<bool>(), ending)
        .prop_map(|(page, value, atomic, ending)| Operation::Write { page, value, atomic, ending });
    prop_oneof![
        12 => write,
        4 => Just(Operation::Read),
        4 => Just(Operation::Checkpoint),
        2 => Just(Operation::Rollback),
        3 => any::<Index>().prop_map(Operation::RollbackTo),
        2 => (1..4_usize).prop_map(Operation::Fork),
        2 => Just(Operation::Suspend),
        2 => Just(Operation::Delete),
        1 => Just(Operation::Create),
        1 => any::<Index>().prop_map(Operation::CreateAt),
        1 => any::<Index>().prop_map(Operation::Persist),
        1 => any::<Index>().prop_map(Operation::DeleteSnapshot),
        1 => Just(Operation::Restart),
        1 => Just(Operation::Crash),
    ]
}

fn turns() -> impl Strategy<Value = Vec<Turn>> {
    let steps = vec![Step::Capture, Step::Revert, Step::Resume, Step::StartCall];
    let faults = prop_oneof![2 => Just(Vec::new()), 1 => subsequence(steps, 1..=2)];
    prop::collection::vec((operation(), any::<Index>(), faults), 20..80)
}

fn runner() -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases: 48,
        max_shrink_time: 30_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })
}

/// Only an injected fault may make an operation fail.
#[track_caller]
fn unless_faulted<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(error.to_string().contains(INJECTED), "{error}")).ok()
}

impl<'a> Model<'a> {
    fn new(host: &'a Host, tenant: Tenant) -> Self {
        Self { host, tenant, sandboxes: Vec::new(), snapshots: Vec::new(), checkpoints: 0 }
    }

    fn add(&mut self, sandbox: &Sandbox, contents: Contents) {
        self.sandboxes.push(Expected {
            id: sandbox.id(),
            contents,
            rollback_target: contents,
            is_stored: false,
        });
    }

    fn sandbox(&self, index: usize) -> Sandbox {
        self.tenant.sandbox(&self.sandboxes[index].id.to_string()).unwrap()
    }

    fn snapshot(&self, which: Index) -> Option<(String, Contents)> {
        let (id, contents) = (!self.snapshots.is_empty()).then(|| which.get(&self.snapshots))?;
        Some((id.to_string(), *contents))
    }

    fn apply(&mut self, operation: &Operation, which: Index) -> Option<()> {
        if self.sandboxes.is_empty() || matches!(operation, Operation::Create) {
            self.add(&unless_faulted(create(&self.tenant))?, Contents::default());
        }
        let index = which.index(self.sandboxes.len());
        let sandbox = self.sandbox(index);
        let contents = self.sandboxes[index].contents;
        match *operation {
            Operation::Create | Operation::Restart | Operation::Crash => {}
            Operation::CreateAt(which) => {
                let (id, contents) = self.snapshot(which)?;
                self.add(
                    &unless_faulted(self.tenant.create_at(&id, Options::default()))?,
                    contents,
                );
            }
            Operation::Write { page, value, atomic, ending } => {
                self.write(index, page, value, atomic, ending)?;
            }
            Operation::Read => {
                assert_eq!(unless_faulted(sandbox.exec(&Call::shell("read")))?.stdout, contents);
            }
            Operation::Checkpoint => {
                self.checkpoints += 1;
                let tags = Tags::named(format!("n{}", self.checkpoints));
                self.snapshots.push((unless_faulted(sandbox.checkpoint(tags))?.id, contents));
                self.sandboxes[index].rollback_target = contents;
            }
            Operation::Rollback => self.roll_back(index, None),
            Operation::RollbackTo(which) => {
                let (id, contents) = self.snapshot(which)?;
                self.sandboxes[index].rollback_target = contents;
                self.roll_back(index, Some(&id));
            }
            Operation::Fork(count) => {
                for child in unless_faulted(sandbox.fork(count))?.sandboxes {
                    self.add(&child, contents);
                }
            }
            Operation::Suspend => {
                unless_faulted(sandbox.suspend())?;
                self.sandboxes[index].is_stored = true;
            }
            Operation::Delete => {
                sandbox.delete().unwrap();
                self.sandboxes.remove(index);
            }
            Operation::Persist(which) => {
                drop(self.tenant.persist(&self.snapshot(which)?.0).unwrap())
            }
            Operation::DeleteSnapshot(which) => {
                self.tenant.delete_snapshot(&self.snapshot(which)?.0).unwrap();
                self.snapshots.remove(which.index(self.snapshots.len()));
            }
        }
        Some(())
    }

    /// A sandbox gets to its target even if it can be given no VM there.
    fn roll_back(&mut self, index: usize, snapshot: Option<&str>) {
        unless_faulted(self.sandbox(index).rollback(snapshot));
        self.sandboxes[index].contents = self.sandboxes[index].rollback_target;
    }

    fn write(
        &mut self,
        index: usize,
        page: usize,
        value: u8,
        atomic: bool,
        ending: Ending,
    ) -> Option<()> {
        let last_step = match ending {
            Ending::Succeeds => "",
            Ending::Fails => "fail",
            Ending::Crashes => "crash",
            Ending::IsCancelled | Ending::IsRolledBack => "hang",
        };
        let mut call = Call::shell(format!("write {page} {value}; {last_step}"));
        call.atomic = atomic;
        call.count_pages = value.is_multiple_of(2);
        if last_step == "hang" {
            self.interrupt(index, &call, ending)?;
        } else {
            let outcome = unless_faulted(self.sandbox(index).exec(&call))?;
            assert_eq!(outcome.success(), ending == Ending::Succeeds);
            assert_eq!(outcome.rolled_back, atomic && ending != Ending::Succeeds);
        }
        match ending {
            Ending::IsRolledBack => {}
            Ending::Crashes if !atomic => self.roll_back(index, None),
            Ending::Fails | Ending::Crashes | Ending::IsCancelled if atomic => {}
            _ => self.sandboxes[index].contents[page] = value,
        }
        Some(())
    }

    /// Ends a call from another thread, once it has reached the guest.
    fn interrupt(&mut self, index: usize, call: &Call, ending: Ending) -> Option<()> {
        let cancel = CancelToken::default();
        let sandbox = self.sandbox(index).with_cancel(&cancel);
        thread::scope(|scope| {
            let caller = scope.spawn(|| sandbox.exec(call));
            while !self.host.hypervisor.take_hang(sandbox.id()) {
                if caller.is_finished() {
                    assert!(unless_faulted(caller.join().unwrap()).is_none());
                    return None;
                }
                thread::yield_now();
            }
            let expected = if ending == Ending::IsCancelled {
                cancel.cancel();
                ErrorKind::Cancelled
            } else {
                self.roll_back(index, None);
                ErrorKind::InterruptedByRollback
            };
            assert_eq!(caller.join().unwrap().unwrap_err().kind(), expected);
            Some(())
        })
    }

    fn reopen(self) -> Self {
        let Self { host, tenant, sandboxes, snapshots, checkpoints } = self;
        drop(tenant);
        Self { host, tenant: host.open(), sandboxes, snapshots, checkpoints }
    }

    fn restart(mut self) -> Self {
        self.tenant.shut_down().unwrap();
        for expected in &mut self.sandboxes {
            expected.is_stored = true;
        }
        self.reopen()
    }

    /// Every named snapshot stays. A sandbox is as it was, or says that it is not.
    fn crash(self) -> Self {
        let mut model = self.reopen();
        model.sandboxes.retain_mut(|expected| {
            let Ok(sandbox) = model.tenant.sandbox(&expected.id.to_string()) else {
                assert!(!expected.is_stored, "{expected:?} was lost");
                return false;
            };
            match sandbox.exec(&Call::shell("read")) {
                Ok(outcome) => assert_eq!(outcome.stdout, expected.contents),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::StateLost, "{error}");
                    expected.contents = read(&sandbox);
                    expected.rollback_target = expected.contents;
                    sandbox.checkpoint(Tags::default()).unwrap();
                }
            }
            true
        });
        model
    }

    /// Reads every sandbox, its rollback target and every snapshot, deleting each as it goes.
    fn check_and_delete(self) {
        for (index, expected) in self.sandboxes.iter().enumerate() {
            let sandbox = self.sandbox(index);
            assert_eq!(read(&sandbox), expected.contents);
            sandbox.rollback(None).unwrap();
            assert_eq!(read(&sandbox), expected.rollback_target);
            sandbox.delete().unwrap();
        }
        for (id, contents) in self.snapshots {
            let sandbox = self.tenant.create_at(&id.to_string(), Options::default()).unwrap();
            assert_eq!(read(&sandbox), contents);
            sandbox.delete().unwrap();
            self.tenant.delete_snapshot(&id.to_string()).unwrap();
        }
    }
}

fn assert_nothing_is_left(host: &Host, tenant: &Tenant) {
    assert_eq!(tenant.sandboxes().len(), 0);
    assert_eq!(host.hypervisor.count_vms(), 0);
    for snapshot in tenant.snapshots() {
        tenant.delete_snapshot(&snapshot.id.to_string()).unwrap();
    }
    for series in [r#"coppice_memory_bytes{kind="snapshots"}"#, "coppice_store_bytes"] {
        eventually(|| match metric(tenant, series) {
            0 => Ok(()),
            bytes => Err((series, bytes)),
        });
    }
}

#[test]
fn no_operation_cancellation_fault_or_crash_loses_or_leaks_state() {
    let mut host = Host::new();
    host.config.limits.max_running = MAX_RUNNING;
    create(&host.open()).unwrap();
    let host = std::cell::RefCell::new(host);
    let play = |turns: Vec<Turn>| {
        host.borrow_mut().empty_store();
        let host = host.borrow();
        let mut model = Model::new(&host, host.open());
        let mut has_crashed = false;
        for (operation, which, faults) in turns {
            host.hypervisor.faults.fail(&faults);
            model.apply(&operation, which);
            host.hypervisor.faults.fail(&[]);
            model = match operation {
                Operation::Restart => model.restart(),
                Operation::Crash => model.crash(),
                _ => model,
            };
            has_crashed |= matches!(operation, Operation::Crash);
            let listed: Vec<_> = model.tenant.sandboxes().iter().map(Sandbox::id).collect();
            let expected: Vec<_> = model.sandboxes.iter().map(|sandbox| sandbox.id).collect();
            assert_eq!(listed, expected);
            assert!(host.hypervisor.count_vms() <= MAX_RUNNING);
        }
        let tenant = model.tenant.clone();
        model.check_and_delete();
        // A crash keeps every stored snapshot whose holder it cannot tell.
        assert!(has_crashed || tenant.snapshots().len() <= 1, "{:?}", tenant.snapshots());
        assert_nothing_is_left(&host, &tenant);
        Ok(())
    };
    runner().run(&turns(), play).unwrap();
}

#[test]
fn threads_that_contend_for_run_slots_never_see_each_others_state() {
    let mut host = Host::new();
    host.config.limits.max_running = MAX_RUNNING;
    let tenant = host.open();
    let mut runner = runner();
    thread::scope(|scope| {
        for _ in 0..8 {
            let mut draw = || turns().new_tree(&mut runner).unwrap().current();
            let turns: Vec<_> = (0..4).flat_map(|_| draw()).collect();
            let mut model = Model::new(&host, tenant.clone());
            scope.spawn(move || {
                for (operation, which, _) in turns {
                    model.apply(&operation, which);
                }
                model.check_and_delete();
            });
        }
    });
    assert_eq!(tenant.snapshots().len(), 1);
    assert_nothing_is_left(&host, &tenant);
}
