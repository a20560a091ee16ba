//! One of the clients that work at once. It has sandboxes of its own, and shares the snapshots.

use super::guest::{SLOTS, State};
use super::{Snapshot, World};
use crate::support::*;

const MOST_SANDBOXES: usize = 4;
const MOST_SNAPSHOTS: usize = 24;

/// What is known of a sandbox.
#[derive(Clone, Debug)]
pub struct Known {
    pub id: String,
    /// What it holds: one of these, which are several only after a request that failed.
    pub now: Vec<State>,
    /// All that it has held since it was last known to be durable.
    pub lately: Vec<State>,
    pub durable: bool,
    /// Where its default rollback goes, if that is known.
    pub home: Option<State>,
}

impl Known {
    fn new(id: &Value, state: State) -> Self {
        Self {
            id: text(id),
            now: vec![state],
            lately: vec![state],
            durable: false,
            home: Some(state),
        }
    }

    /// It holds `state` if `sure`, and otherwise may.
    fn come_to(&mut self, state: State, sure: bool) {
        self.now.retain(|_| !sure);
        self.now.push(state);
        self.lately.push(state);
    }
}

pub struct Client {
    pub rng: Rng,
    pub sandboxes: Vec<Known>,
}

impl Client {
    pub fn step(&mut self, world: &World, vmm: &Vmm) {
        let roll = self.rng.below(100);
        if self.sandboxes.is_empty() || (roll < 5 && self.sandboxes.len() < MOST_SANDBOXES) {
            return self.create(world, vmm);
        }
        let mut known =
            self.sandboxes.swap_remove(self.rng.below(self.sandboxes.len() as u64) as usize);
        let sandbox = &vmm.sandbox(&known.id);
        let post = |action, body| world.attempt(|| sandbox.try_post(action, body));
        match (roll, &known.now[..]) {
            (0..25, _) | (_, [_, _, ..]) => self.check(world, sandbox, &mut known),
            (25..50, &[state]) => self.write(world, sandbox, &mut known, state),
            (50..60, &[state]) => {
                let name = format!("s{}", world.next_value());
                let reply = post("checkpoint", json!({"name": name}));
                known.home = reply.as_ref().map(|_| state);
                if let Some(reply) = reply {
                    let snapshot = Snapshot { state, doomed: false };
                    world.snapshots.lock().unwrap().insert(text(&reply["id"]), snapshot);
                }
            }
            (60..66, _) if known.home.is_some() => {
                known.come_to(known.home.unwrap(), post("rollback", json!({})).is_some());
            }
            (66..74, _) => {
                if let Some((id, state)) = world.pick_snapshot(&mut self.rng) {
                    let body = json!({"snapshot": id});
                    let done =
                        world.attempt_on(&id, || sandbox.try_post("rollback", body)).is_some();
                    known.come_to(state, done);
                    known.home = done.then_some(state);
                }
            }
            (74..79, &[state]) if self.sandboxes.len() < MOST_SANDBOXES => {
                let body =
                    json!({"count": 1 + self.rng.below(2), "suspended": self.rng.below(3) == 0});
                let reply = post("fork", body);
                let children =
                    reply.iter().flat_map(|reply| reply["sandboxes"].as_array().unwrap());
                self.sandboxes.extend(children.map(|id| Known::new(id, state)));
            }
            (79..83, _) => {
                if post("suspend", json!({})).is_some() {
                    known.durable = true;
                    known.lately = known.now.clone();
                }
            }
            (83, _) if world.may_verify() => {
                post("verify", json!({}))
                    .inspect(|report| assert_eq!(report["clean"], true, "{report}"));
            }
            (84..86, _) => self.meddle(world, vmm),
            (86..94, _) => self.tend_snapshot(world, vmm),
            (94.., _) | (74..79, _) => return world.delete(vmm, &sandbox.path()),
            _ => self.check(world, sandbox, &mut known),
        }
        self.sandboxes.push(known);
    }

    fn create(&mut self, world: &World, vmm: &Vmm) {
        let create = |body| vmm.try_request("POST", "/v1/sandboxes", body);
        let made = match world.pick_snapshot(&mut self.rng).filter(|_| self.rng.below(4) > 0) {
            Some((id, state)) => {
                world.attempt_on(&id, || create(json!({"snapshot": id}))).zip(Some(state))
            }
            None => world
                .attempt(|| create(json!({"memory_mib": world.guest.memory_mib()})))
                .zip(Some(State::default())),
        };
        self.sandboxes.extend(made.map(|(reply, state)| Known::new(&reply["id"], state)));
    }

    fn slot(&mut self) -> usize {
        self.rng.below(10 * SLOTS as u64 - 9) as usize / 10
    }

    fn write(&mut self, world: &World, sandbox: &Sandbox, known: &mut Known, mut state: State) {
        let slot = self.slot();
        let value = world.next_value();
        let (atomic, code) = *self.rng.pick(&[(false, 0), (false, 1), (true, 0), (true, 1)]);
        let command = format!("{}; exit {code}", world.guest.write(slot, value));
        let reply = world
            .attempt(|| sandbox.try_post("exec", json!({"command": command, "atomic": atomic})));
        let undone = atomic && code == 1;
        if let Some(reply) = &reply {
            assert_eq!(
                (&reply["exit_code"], &reply["rolled_back"]),
                (&json!(code), &json!(undone)),
                "{reply}"
            );
        }
        if !undone {
            state.0[slot] = value;
            known.come_to(state, reply.is_some());
        }
    }

    /// Reads a slot, which also settles which state the sandbox has.
    pub fn check(&mut self, world: &World, sandbox: &Sandbox, known: &mut Known) {
        let slot = self.slot();
        let call = json!({"command": world.guest.read(slot)});
        let Some(reply) = world.attempt(|| sandbox.try_post("exec", call)) else { return };
        let first_word = |line: &str| line.split(' ').next()?.parse().ok();
        let lines: Vec<u64> = text(&reply["stdout"]).lines().filter_map(first_word).collect();
        let state = known.now.iter().find(|state| lines.first() == Some(&state.last()));
        let state = *state.unwrap_or_else(|| panic!("{known:?} answered {reply}"));
        assert_eq!(lines[1..], world.guest.shown(state, slot), "slot {slot} of {known:?}");
        known.now = vec![state];
    }

    /// Suspends anyone's sandbox, under whatever its owner is doing.
    fn meddle(&mut self, world: &World, vmm: &Vmm) {
        let Some(all) = world.attempt(|| vmm.try_request("GET", "/v1/sandboxes", Value::Null))
        else {
            return;
        };
        let victim = vmm.sandbox(&text(&self.rng.pick(all["sandboxes"].as_array().unwrap())["id"]));
        world.attempt(|| match victim.try_post("suspend", json!({})) {
            Err(error) if error.code() == Some("not_found") => Ok(Value::Null),
            reply => reply,
        });
    }

    /// Persists or deletes a snapshot, which others may be using.
    fn tend_snapshot(&mut self, world: &World, vmm: &Vmm) {
        let Some((id, _)) = world.pick_snapshot(&mut self.rng) else { return };
        let route = format!("/v1/snapshots/{id}");
        let mark =
            |change: fn(&mut Snapshot)| world.snapshots.lock().unwrap().get_mut(&id).map(change);
        if world.snapshots.lock().unwrap().len() > MOST_SNAPSHOTS || self.rng.below(2) == 0 {
            mark(|snapshot| snapshot.doomed = true);
            world.delete(vmm, &route);
            world.snapshots.lock().unwrap().remove(&id);
        } else {
            world.attempt_on(&id, || {
                vmm.try_request("POST", &format!("{route}/persist"), json!({}))
            });
        }
    }
}
