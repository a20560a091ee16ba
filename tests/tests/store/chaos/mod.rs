//! Seeded kills of each of the monitor's processes, and power cuts, while clients are at work.

mod client;

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::mounts::Mount;
use crate::support::*;
use client::{Disturbed, Guest, Model};

/// The most of its answered calls that a crash may cost a sandbox, before the time scale.
const WINDOW: Duration = Duration::from_secs(5);
/// One crash in so many comes after longer than that, in which nothing is asked to be durable.
const LONG_EVERY: u64 = 25;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Monitor,
    /// That of a client's sandbox; and any, which may be a spare or a fork's.
    OwnWorker,
    AnyWorker,
    Spawner,
    NetworkHelper,
}

const EVERY_VICTIM: &[Victim] = &[
    Victim::Monitor,
    Victim::OwnWorker,
    Victim::AnyWorker,
    Victim::Spawner,
    Victim::NetworkHelper,
];

struct Trial<'a> {
    guest: Guest,
    seed: u64,
    kills: u64,
    victims: &'a [Victim],
    store: &'a Path,
    /// Comes after each of the monitor's deaths.
    aftermath: &'a dyn Fn(),
}

/// Every process that has inherited this limit on file locks, which the kernel ignores. An orphan
/// could not be told from its parent.
fn family(mark: u64) -> Vec<u32> {
    let is_marked = |&pid: &u32| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it only writes that one structure.
        unsafe {
            libc::prlimit(pid.cast_signed(), libc::RLIMIT_LOCKS, std::ptr::null(), &raw mut limit)
        };
        limit.rlim_cur == mark && is_alive(pid)
    };
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(is_marked).collect()
}

fn named(mark: u64, name: &str) -> Vec<u32> {
    family(mark).into_iter().filter(|&pid| name_of_process(pid) == name).collect()
}

impl Trial<'_> {
    fn run(&self) {
        let mark = u64::from(std::process::id()) << 16 | self.seed;
        let time_scale = scaled(1.0).as_secs().min(3) as u32;
        let setup = if self.guest == Guest::Probe { with_drive() } else { Vmm::linux() };
        let setup = setup.path_flag("--store", self.store).flag("--time-scale", time_scale);
        let mut vmm = setup.under(&["prlimit", &format!("--locks={mark}")]).start();
        let clients = if self.guest == Guest::Probe { 3 } else { 1 };
        let new_model = |index| Model::new(&vmm, self.guest, self.seed * 10 + index);
        let mut models: Vec<_> = (0..clients).map(new_model).collect();
        let mut rng = Rng(self.seed);
        let mut crashes = 0;
        let mut kills = 0;
        while kills < self.kills {
            let victim = self.victims[kills as usize % self.victims.len()];
            let is_long = victim == Victim::Monitor && crashes % LONG_EVERY == 1;
            let pause = match self.guest {
                _ if is_long => (WINDOW + Duration::from_secs(1)) * time_scale,
                Guest::Probe => scaled(0.03).mul_f64(rng.below(1000) as f64 / 1e3),
                Guest::Linux => scaled(0.3).mul_f64(rng.below(1000) as f64 / 1e3),
            };
            let own_worker = rng.pick(&models).pid(&vmm);
            let mut strike = || {
                let candidates = match victim {
                    Victim::Monitor => vec![vmm.pid()],
                    Victim::OwnWorker => {
                        own_worker.into_iter().filter(|pid| family(mark).contains(pid)).collect()
                    }
                    Victim::AnyWorker => named(mark, WORKER),
                    Victim::Spawner => named(mark, "coppice-spawner"),
                    Victim::NetworkHelper => named(mark, "coppice-net"),
                };
                let pid = (!candidates.is_empty()).then(|| *rng.pick(&candidates));
                pid.filter(|&pid| signal(pid, Signal::KILL)).map(|pid| (pid, Instant::now()))
            };
            let (struck, disturbed) = under_load(&vmm, &mut models, !is_long, || {
                thread::sleep(pause);
                strike()
            });
            if let Some((pid, _)) = struck {
                wait_until("it to end", || !is_alive(pid));
                kills += 1;
            }

            if let (Victim::Monitor, Some((_, when))) = (victim, struck) {
                crashes += 1;
                let setup = vmm.stop();
                wait_until("all of its processes to end", || family(mark).is_empty());
                (self.aftermath)();
                vmm = setup.start();
                models.iter_mut().for_each(|model| model.note_crash(when, WINDOW * time_scale));
                models.iter().for_each(|model| model.audit_named_checkpoints(&vmm));
            }
            let noticed = models.iter_mut().map(|model| model.audit(&vmm));
            let harmed = noticed.zip(&disturbed).filter(|(noticed, it)| *noticed || it.is_some());
            let most = match victim {
                Victim::Monitor => clients as usize,
                Victim::OwnWorker | Victim::AnyWorker => usize::from(struck.is_some()),
                Victim::Spawner | Victim::NetworkHelper => 0,
            };
            assert!(harmed.count() <= most, "kill {kills}, of {victim:?}: {disturbed:?}");
            // This needs the helper, and so has it started again.
            vmm.create_with(json!({"network": "open", "suspended": true})).delete();
            wait_until("a standby", || named(mark, "coppice-spawner").len() == 2);
        }

        assert_eq!(vmm.post("/v1/store/check", json!({}))["damage"], json!([]));
        let requests: u64 = models.iter().map(|model| model.requests).sum();
        let losses: u64 = models.iter().map(|model| model.losses).sum();
        println!(
            "{kills} kills, {crashes} of the monitor; {requests} requests; {losses} losses told"
        );
        drop(vmm);
        wait_until("all of its processes to end", || family(mark).is_empty());
    }
}

/// Has every client make requests while `fault` runs. Returns why each stopped early, if it did.
fn under_load<T>(
    vmm: &Vmm,
    models: &mut [Model],
    may_sync: bool,
    fault: impl FnOnce() -> T,
) -> (T, Vec<Option<String>>) {
    let is_over = AtomicBool::new(false);
    let work = |model: &mut Model| -> Result<(), Disturbed> {
        while !is_over.load(Ordering::Relaxed) {
            model.step(vmm, may_sync)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let clients: Vec<_> = models.iter_mut().map(|model| scope.spawn(|| work(model))).collect();
        let outcome = fault();
        thread::sleep(scaled(0.005));
        is_over.store(true, Ordering::Relaxed);
        let why = clients.into_iter().map(|client| client.join().unwrap().err().map(|it| it.0));
        (outcome, why.collect())
    })
}

fn kill_everything(guest: Guest, seed: u64, kills: u64) {
    let folder = tempfile::tempdir().unwrap();
    let store = &folder.path().join("store");
    Trial { guest, seed, kills, victims: EVERY_VICTIM, store, aftermath: &|| () }.run();
}

fn cut_the_power(seed: u64, kills: u64) {
    Mount::ext4(|mount| {
        let store = &mount.path().join("store");
        let aftermath = &|| mount.lose_power();
        Trial { guest: Guest::Probe, seed, kills, victims: &[Victim::Monitor], store, aftermath }
            .run();
    });
}

#[test]
fn kills_of_every_process_lose_nothing_that_was_promised() {
    kill_everything(Guest::Probe, 1, rounds(100, 10));
}

#[test]
#[ignore = "a soak"]
fn two_thousand_kills_of_every_process_lose_nothing_that_was_promised() {
    kill_everything(Guest::Probe, 2, 2000);
}

#[test]
fn kills_on_linux_lose_nothing_that_was_promised() {
    kill_everything(Guest::Linux, 3, rounds(25, 5));
}

#[test]
fn power_cuts_lose_nothing_that_was_promised() {
    cut_the_power(4, rounds(15, 3));
}

#[test]
#[ignore = "a soak"]
fn two_hundred_power_cuts_lose_nothing_that_was_promised() {
    cut_the_power(5, 200);
}
