//! The sandboxes and checkpoints of one client.
//!
//! The model knows them by names that mean nothing elsewhere, so it can reach nothing else that the
//! monitor has: not the user's sandbox with an open network, nor a snapshot with their secrets.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_client::{Canceller, Client, Error, Lease, segment};
use serde_json::{Value, json};

/// The sandbox that a session starts with.
pub const MAIN: &str = "main";
/// The checkpoint of it at that time.
const FIRST: &str = "start";

/// Where a session's first sandbox comes from.
pub enum Start {
    /// This body of `POST /v1/sandboxes`. The sandbox ends with the session.
    Create(Value),
    /// The id of one that outlives the session.
    Existing(String),
}

impl Start {
    /// What the model should know of it beforehand.
    pub(crate) fn describe(&self) -> String {
        let Self::Create(body) = self else {
            return "The sandbox is the user's, and keeps what you leave in it.".into();
        };
        let network = reach(&body["network"]);
        format!("The sandbox has {network}, and is deleted when this session ends.")
    }
}

/// A sandbox's network, in words.
pub fn reach(network: &Value) -> String {
    match network {
        Value::Array(_) => format!("a network that reaches only {network}"),
        _ if network == "open" => "an open network".into(),
        _ => "no network".into(),
    }
}

/// The session, which opens at the first call, and again if its monitor has been stopped.
pub struct Sessions {
    start: Start,
    connect: Box<dyn Fn() -> Result<Client> + Send + Sync>,
    current: Mutex<Option<Session>>,
}

pub struct Session {
    pub lease: Lease,
    pub sandboxes: Names,
    pub checkpoints: Names,
}

/// The user's own sandbox would hold the model's checkpoints for as long as it lives.
impl Drop for Session {
    fn drop(&mut self) {
        for (_, id) in &self.checkpoints.all {
            // It may be gone already, or its monitor.
            let _ = self.lease.client().delete(&format!("/v1/snapshots/{}", segment(id)));
        }
    }
}

impl Sessions {
    pub fn new(start: Start, connect: Box<dyn Fn() -> Result<Client> + Send + Sync>) -> Self {
        Self { start, connect, current: Mutex::default() }
    }

    fn open(&self) -> Result<Session> {
        let mut lease = Lease::take((self.connect)()?.socket())?;
        let main = match &self.start {
            Start::Existing(id) => id.clone(),
            Start::Create(body) => {
                let mut body = body.clone();
                (body["lease"], body["labels"]) = (json!(lease.id()), labels());
                id_in(&lease.client().post("/v1/sandboxes", &body)?["id"])?
            }
        };
        let first = checkpoint(lease.client(), &route(&main))?;
        Ok(Session {
            lease,
            sandboxes: Names::new("sandbox", MAIN, main),
            checkpoints: Names::new("checkpoint", FIRST, first),
        })
    }
}

/// One tool call's hold on the session.
pub struct Job {
    sessions: Arc<Sessions>,
    state: Mutex<State>,
}

enum State {
    Waiting,
    Calling(Canceller),
    Cancelled,
}

impl Job {
    pub fn new(sessions: Arc<Sessions>) -> Self {
        Self { sessions, state: State::Waiting.into() }
    }

    /// Other calls wait meanwhile, so `work` must not wait for a guest.
    pub fn session<T>(&self, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let mut current = lock(&self.sessions.current);
        match &mut *current {
            Some(session) => work(session),
            None => work(current.insert(self.sessions.open().context("cannot make a sandbox")?)),
        }
    }

    /// A connection that [`cancel`](Self::cancel) hangs up, and the route of a sandbox.
    pub fn connect(&self, sandbox: Option<&str>) -> Result<(Client, String)> {
        let (client, route) = self.connect_for_good(sandbox)?;
        let mut state = lock(&self.state);
        ensure!(!matches!(*state, State::Cancelled), "the call was cancelled");
        *state = State::Calling(client.canceller()?);
        Ok((client, route))
    }

    /// The same for a request that the monitor goes through with, whose result must get a name.
    pub fn connect_for_good(&self, sandbox: Option<&str>) -> Result<(Client, String)> {
        self.session(|session| {
            let route = route(session.sandboxes.id(sandbox.unwrap_or(MAIN))?);
            Ok((Client::connect(session.lease.client().socket())?, route))
        })
    }

    /// The monitor then kills the command, and rolls an atomic one back.
    pub fn cancel(&self) {
        if let State::Calling(call) = std::mem::replace(&mut *lock(&self.state), State::Cancelled) {
            call.cancel();
        }
    }

    /// If the session's first sandbox or its monitor is gone, says so, and lets the next call start anew.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let is_lost = |session: &mut Session| {
            let main = session.sandboxes.id(MAIN).map(route).unwrap_or_default();
            session
                .lease
                .client()
                .get(&main)
                .is_err_and(|e| e.code().is_none_or(|c| c == "not_found"))
        };
        if error.is::<Error>() && lock(&self.sessions.current).take_if(is_lost).is_some() {
            return error.context(
                "the sandbox was stopped or removed from outside, and this session's forks and \
                 checkpoints are lost. The next call starts afresh",
            );
        }
        error
    }
}

/// The model's names for the monitor's ids, oldest first.
pub struct Names {
    kind: &'static str,
    pub all: Vec<(String, String)>,
    /// Further ids that are shown by one of those names.
    aliases: Vec<(String, String)>,
    made_up: u64,
}

impl Names {
    fn new(kind: &'static str, name: &str, id: String) -> Self {
        Self { kind, all: vec![(name.into(), id)], aliases: Vec::new(), made_up: 0 }
    }

    pub fn id(&self, name: &str) -> Result<&str> {
        let found = self.all.iter().find(|(known, _)| known == name);
        found.map(|(_, id)| id.as_str()).ok_or_else(|| {
            let names: Vec<_> = self.all.iter().map(|(name, _)| name.as_str()).collect();
            anyhow!("there is no {} {name:?}. There are: {}", self.kind, names.join(", "))
        })
    }

    pub fn name(&self, id: &Value) -> Option<&str> {
        let mut all = self.all.iter().chain(&self.aliases);
        all.find(|(_, known)| id == known).map(|(name, _)| name.as_str())
    }

    pub fn alias(&mut self, id: String, name: &str) {
        self.aliases.push((name.into(), id));
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.iter().any(|(known, _)| known == name)
    }

    /// Adds `id` under the `wanted` name if that is free, or else as `STEM-NUMBER`.
    pub fn add(&mut self, id: String, wanted: Option<String>, stem: &str) -> String {
        let mut name = wanted.unwrap_or_default();
        while name.is_empty() || self.has(&name) {
            self.made_up += 1;
            name = format!("{stem}-{}", self.made_up);
        }
        self.all.push((name.clone(), id));
        name
    }
}

pub fn route(sandbox: &str) -> String {
    format!("/v1/sandboxes/{}", segment(sandbox))
}

/// What tells a session's sandboxes apart in `coppice ls`.
pub fn labels() -> Value {
    json!({"coppice": "mcp"})
}

/// Takes one of the sandbox at `route`, and returns its id.
pub fn checkpoint(client: &mut Client, route: &str) -> Result<String> {
    id_in(&client.post(&format!("{route}/checkpoint"), &json!({"labels": labels()}))?["id"])
}

pub fn id_in(field: &Value) -> Result<String> {
    field.as_str().map(Into::into).context("the monitor's reply has no id")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
