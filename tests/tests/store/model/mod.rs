//! Several clients do random operations at once, while the disk fills, descriptors run out and the
//! monitor is killed. Every answer is compared with a simple model.
//!
//! A request may fail only during one of those faults, and must then blame the host. The seed fixes
//! each client's choices, but not how they interleave.

mod client;
mod guest;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Resource, Signal};

use crate::mounts::Mount;
use crate::support::*;
use client::Client;
use guest::{Guest, State};

const CLIENTS: u64 = 3;
/// Fewer than the clients have sandboxes, so that they take each other's places.
const MAX_RUNNING: usize = 5;
const DISK: &str = "3g";
/// Few, so that requests fail if the monitor leaks or hoards them.
const DESCRIPTORS: u64 = 512;
/// How many requests a fault is in the way of.
const FAULT_REQUESTS: u64 = 20;

struct Snapshot {
    state: State,
    /// Somebody has asked to delete it.
    doomed: bool,
}

struct World {
    guest: Guest,
    snapshots: Mutex<BTreeMap<String, Snapshot>>,
    /// The routes of all whose deletion was acknowledged in this monitor's life, and of all that was
    /// only asked for.
    deleted: Mutex<[BTreeSet<String>; 2]>,
    /// Odd during a fault.
    faults: AtomicU64,
    /// The count of requests at which the clients wait for a fault to end. A request fails in far
    /// less time than a busy host may take to end the fault.
    hold_at: AtomicU64,
    values: AtomicU64,
    requests: AtomicU64,
    failures: AtomicU64,
}

impl World {
    fn next_value(&self) -> u64 {
        self.values.fetch_add(1, SeqCst) + 1
    }

    /// It takes half a minute in the lab.
    fn may_verify(&self) -> bool {
        self.guest == Guest::Probe
    }

    /// The reply, or none if a fault was in the way.
    fn attempt(&self, request: impl FnOnce() -> Result<Value, Error>) -> Option<Value> {
        let before = self.faults.load(SeqCst);
        let reply = request();
        self.requests.fetch_add(1, SeqCst);
        let excuse = |error: &Error| {
            assert!(
                before % 2 == 1 || self.faults.load(SeqCst) != before,
                "for no reason: {error:?}"
            );
            assert!(matches!(error.code(), None | Some("internal")), "the wrong code: {error:?}");
            self.failures.fetch_add(1, SeqCst);
        };
        reply.inspect_err(excuse).ok()
    }

    /// The same for a request that names a snapshot, which another client may be deleting.
    fn attempt_on(
        &self,
        id: &str,
        request: impl FnOnce() -> Result<Value, Error>,
    ) -> Option<Value> {
        let is_doomed = || self.snapshots.lock().unwrap().get(id).is_none_or(|it| it.doomed);
        let reply = self.attempt(|| match request() {
            Err(error) if error.code() == Some("not_found") && is_doomed() => Ok(Value::Null),
            reply => reply,
        });
        reply.filter(|reply| !reply.is_null())
    }

    fn pick_snapshot(&self, rng: &mut Rng) -> Option<(String, State)> {
        let snapshots = self.snapshots.lock().unwrap();
        let (id, snapshot) =
            snapshots.iter().nth(rng.below(snapshots.len().max(1) as u64) as usize)?;
        Some((id.clone(), snapshot.state))
    }

    fn delete(&self, vmm: &Vmm, route: &str) {
        if self.deleted.lock().unwrap()[1].insert(route.into())
            && self.attempt(|| vmm.try_request("DELETE", route, Value::Null)).is_some()
        {
            self.deleted.lock().unwrap()[0].insert(route.into());
        }
    }

    fn during_fault(&self, fault: impl FnOnce()) {
        self.faults.fetch_add(1, SeqCst);
        fault();
        self.faults.fetch_add(1, SeqCst);
    }

    /// A fault that is in the way of few requests, however long it takes.
    fn during_brief_fault(&self, fault: impl FnOnce()) {
        self.hold_at.store(self.requests.load(SeqCst) + FAULT_REQUESTS, SeqCst);
        self.during_fault(fault);
        self.hold_at.store(u64::MAX, SeqCst);
    }

    fn is_held(&self) -> bool {
        self.requests.load(SeqCst) >= self.hold_at.load(SeqCst)
    }

    /// Compares a new monitor with the model. After a crash, every named snapshot is there, and a
    /// sandbox that is there is as it was or says that it is not.
    fn audit(&self, vmm: &Vmm, clients: &mut [Client], crashed: bool) {
        let [deleted, asked] = std::mem::take(&mut *self.deleted.lock().unwrap());
        let ids = |all: Vec<Value>, kind: &str| -> BTreeSet<_> {
            let named = all.iter().filter(|it| kind == "sandboxes" || !it["name"].is_null());
            named.map(|it| format!("/v1/{kind}/{}", text(&it["id"]))).collect()
        };
        let mut listed = &ids(vmm.sandboxes(), "sandboxes") | &ids(vmm.snapshots(), "snapshots");
        assert_eq!(listed.intersection(&deleted).next(), None, "it was deleted, and came back");

        self.snapshots.lock().unwrap().keys().for_each(|id| {
            assert!(listed.remove(&format!("/v1/snapshots/{id}")), "{id} was lost");
        });
        for client in clients {
            for mut known in std::mem::take(&mut client.sandboxes) {
                let sandbox = vmm.sandbox(&known.id);
                if !listed.remove(&sandbox.path()) {
                    assert!(crashed && !known.durable, "{known:?} was lost");
                    continue;
                } else if crashed {
                    if reports_loss(&sandbox) {
                        known.now = known.lately.clone();
                    }
                    known.home = None;
                }
                client.check(self, &sandbox, &mut known);
                known.durable = true;
                known.lately = known.now.clone();
                client.sandboxes.push(known);
            }
        }
        for route in listed {
            assert!(crashed || asked.contains(&route), "a request that failed made {route}");
            vmm.delete(&route);
        }
    }
}

/// Fills the disk or takes the descriptors, now and then, until `busy` says no more.
fn sabotage(world: &World, vmm: &Vmm, mount: &Mount, rng: &mut Rng, busy: impl Fn() -> bool) {
    let resize =
        |size: &str| mount_remount(mount.path(), MountFlags::empty(), format!("size={size}"));
    let wait_for = |goal: u64| {
        let since = std::time::Instant::now();
        // A client that needs a new connection waits until there are descriptors again.
        while world.requests.load(SeqCst) < goal && busy() && since.elapsed() < scaled(2.0) {
            thread::sleep(scaled(0.002));
        }
    };
    while busy() {
        wait_for(world.requests.load(SeqCst) + 2 * FAULT_REQUESTS + rng.below(100));
        world.during_brief_fault(|| {
            let last = world.hold_at.load(SeqCst);
            if rng.below(2) == 0 {
                let room = rustix::fs::statvfs(mount.path()).unwrap();
                // A size of 0 would mean no limit, for good.
                let blocks = (room.f_blocks - room.f_bfree + rng.below(8)).max(1);
                // It fails if more has been written since.
                let _ = resize(&(blocks * 4096).to_string());
                wait_for(last);
                resize(DISK).unwrap();
            } else {
                let limit = vmm.usage().descriptors as u64 - 4 + rng.below(8);
                vmm.limited(Resource::Nofile, limit, || wait_for(last));
            }
        });
    }
}

fn agrees_with_the_model(guest: Guest, seed: u64, operations: u64, longest_life: u64) {
    Mount::tmpfs(DISK, |mount| {
        let world = &World {
            guest,
            snapshots: Default::default(),
            deleted: Default::default(),
            faults: Default::default(),
            hold_at: u64::MAX.into(),
            values: Default::default(),
            requests: Default::default(),
            failures: Default::default(),
        };
        let store = mount.path().join("store");
        let mut setup = guest
            .monitor()
            .descriptors(DESCRIPTORS)
            .path_flag("--store", &store)
            .flag("--max-running", MAX_RUNNING);
        let client = |number| Client { rng: Rng(seed * CLIENTS + number), sandboxes: Vec::new() };
        let mut clients: Vec<_> = (0..CLIENTS).map(client).collect();
        let mut rng = Rng(seed);
        let mut crashed = false;
        let mut ends = [0; 2];
        let vmm = loop {
            let vmm = setup.start();
            world.audit(&vmm, &mut clients, crashed);
            let done = world.requests.load(SeqCst);
            if done >= operations {
                break vmm;
            }
            let end = done + 1 + rng.below(longest_life);
            let busy = || world.requests.load(SeqCst) < end;
            crashed = ends[1] <= 2 * ends[0];
            let killed = AtomicBool::new(false);
            thread::scope(|scope| {
                let work = |client: &mut Client| {
                    let is_over = || if crashed { killed.load(SeqCst) } else { !busy() };
                    while !is_over() {
                        if world.is_held() {
                            thread::sleep(scaled(0.002));
                        } else {
                            client.step(world, &vmm);
                        }
                    }
                };
                let workers: Vec<_> =
                    clients.iter_mut().map(|it| scope.spawn(move || work(it))).collect();
                sabotage(world, &vmm, mount, &mut rng, || {
                    busy() && !workers.iter().any(|it| it.is_finished())
                });
                let usage = vmm.usage();
                let join = || workers.into_iter().for_each(|worker| worker.join().unwrap());
                if crashed {
                    world.during_brief_fault(|| {
                        vmm.signal(Signal::KILL);
                        killed.store(true, SeqCst);
                        join();
                    });
                } else {
                    world.during_fault(join);
                }
                assert!(usage.descriptors < 500 && usage.threads < 80, "{usage:?}");
            });
            if !crashed {
                vmm.signal(Signal::TERM);
                assert!(vmm.wait_for_exit().success());
            }
            ends[usize::from(crashed)] += 1;
            setup = vmm.stop();
        };

        vmm.sandboxes().iter().for_each(|it| vmm.sandbox(&text(&it["id"])).delete());
        vmm.snapshots()
            .iter()
            .for_each(|it| vmm.delete(&format!("/v1/snapshots/{}", text(&it["id"]))));
        wait_until("every layer to go", || files(&store.join("layers")).is_empty());
        wait_until("all memory to go", || vmm.usage().memfd_bytes < MIB);
        let [requests, failures] =
            [&world.requests, &world.failures].map(|count| count.load(SeqCst));
        println!("{requests} requests, {failures} failed by a fault; [stops, kills]: {ends:?}");
        assert!(failures > 0 && failures < requests / 4);
    });
}

#[test]
fn concurrent_clients_under_faults_agree_with_the_model() {
    agrees_with_the_model(Guest::Probe, 1, rounds(4000, 600), rounds(600, 200));
}

#[test]
#[ignore = "a soak"]
fn a_hundred_thousand_operations_agree_with_the_model() {
    agrees_with_the_model(Guest::Probe, 2, 100_000, 4000);
}

#[test]
#[ignore = "a soak, on hardware KVM"]
fn a_thousand_operations_on_linux_agree_with_the_model() {
    agrees_with_the_model(Guest::Linux, 3, 1000, 500);
}
