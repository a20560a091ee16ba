//! One client's work on one sandbox, and all that it has been promised.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Guest {
    Probe,
    Linux,
}

impl Guest {
    /// Puts a value in memory, and then on the disk.
    fn write(self, value: u64) -> String {
        match self {
            Self::Probe => format!("dirty {} 1 {value}; write 0 {value}", 1 + value % 7 * 200),
            Self::Linux => format!(
                "echo {value} >/dev/shm/v; mv /dev/shm/v /dev/shm/value; echo {value} >/v; mv /v /value; sync"
            ),
        }
    }

    fn read(self) -> Value {
        match self {
            Self::Probe => json!({"command": "state; read 0"}),
            Self::Linux => json!({"command": "cat /dev/shm/value /value"}),
        }
    }
}

/// The values in memory and on the disk.
fn values(reply: &Value) -> [u64; 2] {
    let stdout = text(&reply["stdout"]);
    let first = |line: &str| line.split(' ').next().unwrap().parse().unwrap();
    stdout.lines().map(first).collect::<Vec<_>>().try_into().unwrap()
}

/// Values only grow, so a state is older if its value is lower.
pub struct Model {
    guest: Guest,
    id: String,
    rng: Rng,
    last_value: u64,
    /// The values of its timeline, with when each was answered.
    answered: Vec<(u64, Instant)>,
    /// A call that had no answer, and whether it was atomic.
    in_doubt: Option<(u64, bool)>,
    /// What neither a worker's death nor the monitor's may take it below.
    captured: u64,
    durable: u64,
    named: VecDeque<(String, u64)>,
    was_told_of_loss: bool,
    pub requests: u64,
    pub losses: u64,
}

/// A request did not go as it would have without a fault.
pub struct Disturbed(pub String);

impl Model {
    pub fn new(vmm: &Vmm, guest: Guest, seed: u64) -> Self {
        let sandbox = vmm.create();
        sandbox.run(&guest.write(1));
        sandbox.suspend();
        Self {
            guest,
            id: sandbox.id,
            rng: Rng(seed),
            last_value: 1,
            answered: vec![(1, Instant::now())],
            in_doubt: None,
            captured: 1,
            durable: 1,
            named: VecDeque::new(),
            was_told_of_loss: false,
            requests: 0,
            losses: 0,
        }
    }

    pub fn pid(&self, vmm: &Vmm) -> Option<u32> {
        vmm.sandbox(&self.id).info()["pid"].as_u64().map(|pid| pid as u32)
    }

    /// One random request. Unless it `may_sync`, it makes nothing durable.
    pub fn step(&mut self, vmm: &Vmm, may_sync: bool) -> Result<(), Disturbed> {
        let present = self.present();
        match self.rng.below(if may_sync { 20 } else { 17 }) {
            0..8 => self.write(vmm, false)?,
            8..11 => self.write(vmm, true)?,
            11..14 => {
                self.last_value += 1;
                let command = format!("{}; exit 1", self.guest.write(self.last_value));
                let reply = self.call(vmm, json!({"command": command, "atomic": true}))?;
                assert_eq!(reply["rolled_back"], true);
                self.captured = present;
            }
            14 => {
                self.post(vmm, "checkpoint", json!({"ttl_ms": 500}))?;
                self.captured = present;
            }
            15..17 => {
                let fork = self.post(vmm, "fork", json!({"ephemeral": true, "ttl_ms": 60_000}))?;
                self.captured = present;
                let child = vmm.sandbox(&text(&fork["sandboxes"][0]));
                let reply = child.try_post("exec", self.guest.read()).map_err(disturbed);
                vmm.try_request("DELETE", &child.path(), Value::Null).map_err(disturbed)?;
                assert_eq!(values(&undisturbed(reply?)?), [present; 2]);
            }
            17 => {
                self.post(vmm, "suspend", json!({}))?;
                self.captured = present;
                self.durable = present;
            }
            _ => self.name_checkpoint(vmm)?,
        }
        Ok(())
    }

    fn present(&self) -> u64 {
        self.answered.last().unwrap().0
    }

    fn write(&mut self, vmm: &Vmm, atomic: bool) -> Result<(), Disturbed> {
        self.last_value += 1;
        let value = self.last_value;
        self.in_doubt = Some((value, atomic));
        let reply =
            self.call(vmm, json!({"command": self.guest.write(value), "atomic": atomic}))?;
        assert_eq!(reply["exit_code"], 0, "{reply}");
        self.in_doubt = None;
        self.answered.push((value, Instant::now()));
        Ok(())
    }

    fn name_checkpoint(&mut self, vmm: &Vmm) -> Result<(), Disturbed> {
        self.last_value += 1;
        let reply =
            self.post(vmm, "checkpoint", json!({"name": format!("n{}", self.last_value)}))?;
        self.captured = self.present();
        self.named.push_back((text(&reply["id"]), self.present()));
        if self.named.len() > 2 {
            let route = format!("/v1/snapshots/{}", self.named.pop_front().unwrap().0);
            vmm.try_request("DELETE", &route, Value::Null).map_err(disturbed)?;
        }
        Ok(())
    }

    fn call(&mut self, vmm: &Vmm, body: Value) -> Result<Value, Disturbed> {
        undisturbed(self.post(vmm, "exec", body)?)
    }

    fn post(&mut self, vmm: &Vmm, action: &str, body: Value) -> Result<Value, Disturbed> {
        self.requests += 1;
        let reply = vmm.sandbox(&self.id).try_post(action, body);
        self.was_told_of_loss |= reply.as_ref().is_err_and(|it| it.code() == Some("state_lost"));
        reply.map_err(disturbed)
    }

    /// After a monitor's death at `when`: only what is durable is promised, which is all that was
    /// answered over `window` before.
    pub fn note_crash(&mut self, when: Instant, window: Duration) {
        let old = self.answered.iter().rfind(|(_, answered)| *answered + window < when);
        self.durable = self.durable.max(old.map_or(0, |(value, _)| *value));
        self.captured = self.durable;
    }

    /// Checks the sandbox after a fault. Returns whether it noticed that.
    pub fn audit(&mut self, vmm: &Vmm) -> bool {
        let mut attempts = std::iter::repeat_with(|| self.call(vmm, self.guest.read())).take(4);
        let mut has_noticed = false;
        let reply = attempts.find_map(|reply| reply.inspect_err(|_| has_noticed = true).ok());
        let [memory, disk] = values(&reply.expect("the sandbox should answer again"));

        let in_doubt = self.in_doubt.take();
        let is_known = |value| self.answered.iter().any(|(known, _)| *known == value);
        let is_in_doubt = in_doubt.is_some_and(|(value, _)| value == memory);
        assert!(is_known(memory) || is_in_doubt, "{memory} is from no call that was kept");
        let is_half_done = in_doubt == Some((memory, false)) && disk == self.present();
        assert!(disk == memory || is_half_done, "memory has {memory}, and the disk {disk}");
        assert!(memory >= self.captured, "it has {memory}, and was promised {}", self.captured);
        if memory < self.present() {
            assert!(self.was_told_of_loss, "it went from {} to {memory} silently", self.present());
            self.losses += 1;
        }
        self.was_told_of_loss = false;
        self.answered.retain(|(value, _)| *value <= memory);
        if is_in_doubt {
            vmm.sandbox(&self.id).run(&self.guest.write(memory));
            self.answered.push((memory, Instant::now()));
            // What is stored of it may be half of that call.
            vmm.sandbox(&self.id).suspend();
            self.durable = memory;
        }
        has_noticed
    }

    pub fn audit_named_checkpoints(&self, vmm: &Vmm) {
        for (id, value) in &self.named {
            let sandbox = vmm.create_with(json!({"snapshot": id, "ephemeral": true}));
            assert_eq!(values(&sandbox.post("exec", self.guest.read())), [*value; 2], "in {id}");
            sandbox.delete();
        }
    }
}

fn undisturbed(reply: Value) -> Result<Value, Disturbed> {
    match reply["guest_failure"].as_str() {
        Some(failure) => Err(Disturbed(failure.into())),
        None => Ok(reply),
    }
}

fn disturbed(error: Error) -> Disturbed {
    assert!(matches!(error.code(), None | Some("internal" | "state_lost")), "{error:?}");
    Disturbed(error.to_string())
}
