//! The workspaces that this server has open, and each call's hold on one of them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use coppice_api::{CreateRequest, ErrorKind, Network, routes};
use coppice_client::{Canceller, Client, Error};

use crate::workspace::{MAIN, Workspace};

/// Where a workspace's first sandbox comes from.
pub enum Start {
    /// This request.
    Create(Box<CreateRequest>),
    /// The id of one that outlives the server.
    Existing(String),
}

impl Start {
    /// What the model should know of it beforehand.
    pub(crate) fn describe(&self) -> String {
        let Self::Create(request) = self else {
            return "The sandbox is the user's, and keeps what you leave in it.".into();
        };
        let network = reach(request.network.as_ref());
        format!(
            "The sandbox has {network}. Begin with `new_workspace`, and give its handle as \
             `workspace` to every other tool: then your work is yours alone, and lasts a day. Calls \
             with no handle share one sandbox with this server's other conversations, which is \
             deleted when the server ends."
        )
    }
}

/// A sandbox's network, in words.
pub fn reach(network: Option<&Network>) -> String {
    match network {
        Some(Network::List(rules)) => {
            format!("a network that reaches only {}", serde_json::json!(rules))
        }
        Some(Network::Word(word)) if word == "open" => "an open network".into(),
        _ => "no network".into(),
    }
}

pub struct Workspaces {
    start: Start,
    connect: Box<dyn Fn() -> Result<Client> + Send + Sync>,
    /// By handle. The default one opens again if its monitor has been stopped.
    open: Mutex<HashMap<Option<String>, Workspace>>,
}

impl Workspaces {
    pub fn new(start: Start, connect: Box<dyn Fn() -> Result<Client> + Send + Sync>) -> Self {
        Self { start, connect, open: Mutex::default() }
    }

    /// Does the slow part of a first call: the set-up, the monitor's start and the image's boot.
    pub fn prepare(&self) {
        if let Start::Create(_) = self.start {
            // The first call tries again, and reports the cause.
            let _ = self.with(None, |_| Ok(()));
        }
    }

    fn with<T>(
        &self,
        handle: Option<&str>,
        work: impl FnOnce(&mut Workspace) -> Result<T>,
    ) -> Result<T> {
        match lock(&self.open).entry(handle.map(Into::into)) {
            Entry::Occupied(found) => work(found.into_mut()),
            Entry::Vacant(place) => work(place.insert(self.find_or_create(handle)?)),
        }
    }

    fn find_or_create(&self, handle: Option<&str>) -> Result<Workspace> {
        let client = (self.connect)().context("cannot make a sandbox")?;
        match (&self.start, handle) {
            (Start::Create(_), Some(handle)) => Workspace::find(client.socket(), handle),
            (Start::Create(request), None) => {
                Workspace::create(client.socket(), request, false).context("cannot make a sandbox")
            }
            (Start::Existing(id), None) => Workspace::around(client.socket(), id),
            (Start::Existing(_), Some(_)) => bail!(ONLY_THE_USERS),
        }
    }
}

const ONLY_THE_USERS: &str =
    "this server works only in the user's own sandbox: give no `workspace`";

/// One tool call's hold on its workspace.
pub struct Job {
    workspaces: Arc<Workspaces>,
    handle: Option<String>,
    state: Mutex<State>,
}

enum State {
    Waiting,
    Calling(Canceller),
    Cancelled,
}

impl Job {
    pub fn new(workspaces: Arc<Workspaces>, handle: Option<String>) -> Self {
        Self { workspaces, handle, state: State::Waiting.into() }
    }

    /// Other calls wait meanwhile, so `work` must not wait for a guest.
    pub fn workspace<T>(&self, work: impl FnOnce(&mut Workspace) -> Result<T>) -> Result<T> {
        self.workspaces.with(self.handle.as_deref(), work)
    }

    /// Makes a workspace, and returns its handle.
    pub fn new_workspace(&self) -> Result<String> {
        let Start::Create(request) = &self.workspaces.start else { bail!(ONLY_THE_USERS) };
        let client = (self.workspaces.connect)()?;
        let created =
            Workspace::create(client.socket(), request, true).context("cannot make a sandbox")?;
        created.handle.clone().context("it has no handle")
    }

    /// Deletes all that its workspace has, if that has a handle. Returns whether it did.
    pub fn delete_workspace(&self) -> Result<bool> {
        if self.handle.is_none() {
            return Ok(false);
        }
        self.workspace(|workspace| {
            workspace.delete_sandboxes();
            workspace.delete_checkpoints();
            Ok(())
        })?;
        lock(&self.workspaces.open).remove(&self.handle);
        Ok(true)
    }

    /// A connection that [`cancel`](Self::cancel) hangs up, and the id of a sandbox.
    pub fn connect(&self, sandbox: Option<&str>) -> Result<(Client, String)> {
        let (client, id) = self.connect_for_good(sandbox)?;
        let mut state = lock(&self.state);
        ensure!(!matches!(*state, State::Cancelled), "the call was cancelled");
        *state = State::Calling(client.canceller()?);
        Ok((client, id))
    }

    /// The same for a request that the monitor goes through with, whose result must get a name.
    pub fn connect_for_good(&self, sandbox: Option<&str>) -> Result<(Client, String)> {
        self.workspace(|workspace| {
            let id = workspace.sandboxes.id(sandbox.unwrap_or(MAIN))?.to_owned();
            Ok((Client::connect(workspace.lease.client().socket())?, id))
        })
    }

    /// The monitor then kills the command, and rolls an atomic one back.
    pub fn cancel(&self) {
        if let State::Calling(call) = std::mem::replace(&mut *lock(&self.state), State::Cancelled) {
            call.cancel();
        }
    }

    /// If the workspace's first sandbox or its monitor is gone, says so, and lets the next call open
    /// it anew.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let is_lost = |workspace: &mut Workspace| {
            let main = workspace.sandboxes.id(MAIN).unwrap_or_default();
            let described = workspace.lease.client().call(routes::GET_SANDBOX.at([main]), &());
            described.is_err_and(|error| error.code().is_none() || error.is(ErrorKind::NotFound))
        };
        let mut open = lock(&self.workspaces.open);
        if !error.is::<Error>() || !open.get_mut(&self.handle).is_some_and(is_lost) {
            return error;
        }
        open.remove(&self.handle);
        error.context(match self.handle {
            Some(_) => "the monitor was stopped, or the workspace has ended. The next call looks for it again",
            None => {
                "the sandbox was stopped or removed from outside, and its forks and checkpoints are \
                 lost. The next call starts afresh"
            }
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
