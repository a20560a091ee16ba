//! The workspaces that this server has open, and each call's hold on one of them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coppice_api::{CreateRequest, ErrorKind, routes};
use coppice_client::{Canceller, Client, Error, Lease};

use crate::host::Host;
use crate::sync::lock;
use crate::workspace::{MAIN, Workspace};

/// How often a lease whose monitor has ended is offered to the next.
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// How long a call waits for a monitor that is being restarted.
const RESTART_LIMIT: Duration = Duration::from_secs(30);

/// Where a workspace's first sandbox comes from.
pub enum Start {
    /// This request.
    Create(Box<CreateRequest>),
    /// The same, for a server that keeps nothing between calls. Every workspace has a handle.
    Stateless(Box<CreateRequest>),
    /// The id of one that outlives the server.
    Existing(String),
}

pub struct Workspaces {
    start: Start,
    host: Option<Host>,
    connect: Box<dyn Fn() -> Result<Client> + Send + Sync>,
    /// By handle. The default one opens again if its first sandbox is gone.
    open: Mutex<HashMap<Option<String>, Workspace>>,
}

impl Workspaces {
    pub fn new(
        start: Start,
        host: Option<Host>,
        connect: Box<dyn Fn() -> Result<Client> + Send + Sync>,
    ) -> Self {
        Self { start, host, connect, open: Mutex::default() }
    }

    /// Does the slow part of a first call: the set-up, the monitor's start and the image's boot.
    pub fn prepare(&self) {
        if let Start::Create(_) = self.start {
            // The first call tries again, and reports the cause.
            let _ = self.with(None, |_| Ok(()));
        }
    }

    /// Keeps the sandboxes through a restart of the monitor, however long the model is silent.
    pub fn keep_leases(this: &Weak<Self>) {
        while let Some(this) = this.upgrade() {
            for workspace in lock(&this.open).values_mut() {
                // There may be no monitor yet.
                let _ = workspace.lease.renew();
            }
            drop(this);
            thread::sleep(RENEW_EVERY);
        }
    }

    /// If the monitor has ended, starts another if that is ours to do, or else waits for one.
    fn await_monitor(&self, lease: &mut Lease) -> Result<()> {
        let began = Instant::now();
        while !lease.is_held() {
            match (self.connect)().and_then(|_| Ok(lease.renew()?)) {
                Err(error) if began.elapsed() > RESTART_LIMIT => {
                    return Err(error.context("the monitor is not back yet, so try again later"));
                }
                Err(_) => thread::sleep(RENEW_EVERY / 10),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn with<T>(
        &self,
        handle: Option<&str>,
        work: impl FnOnce(&mut Workspace) -> Result<T>,
    ) -> Result<T> {
        match lock(&self.open).entry(handle.map(Into::into)) {
            Entry::Occupied(found) => {
                let workspace = found.into_mut();
                self.await_monitor(&mut workspace.lease)?;
                work(workspace)
            }
            Entry::Vacant(place) => work(place.insert(self.find_or_create(handle)?)),
        }
    }

    fn find_or_create(&self, handle: Option<&str>) -> Result<Workspace> {
        let client = (self.connect)().context("cannot make a sandbox")?;
        match (&self.start, handle) {
            (Start::Stateless(_), None) => bail!("give `workspace`, which `new_workspace` makes"),
            (Start::Create(_) | Start::Stateless(_), Some(handle)) => {
                Workspace::find(client.endpoint(), handle)
            }
            (Start::Create(request), None) => Workspace::create(client.endpoint(), request, false)
                .context("cannot make a sandbox"),
            (Start::Existing(id), None) => Workspace::around(client.endpoint(), id),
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

    pub fn host(&self) -> Result<&Host> {
        self.workspaces.host.as_ref().context("this server does not run on the user's computer")
    }

    /// Makes a workspace, and returns its handle.
    pub fn new_workspace(&self) -> Result<String> {
        let (Start::Create(request) | Start::Stateless(request)) = &self.workspaces.start else {
            bail!(ONLY_THE_USERS)
        };
        let client = (self.workspaces.connect)()?;
        let created =
            Workspace::create(client.endpoint(), request, true).context("cannot make a sandbox")?;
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
        let (mut client, id) = self.connect_for_good(sandbox)?;
        let mut state = lock(&self.state);
        ensure!(!matches!(*state, State::Cancelled), "the call was cancelled");
        *state = State::Calling(client.canceller()?);
        Ok((client, id))
    }

    /// The same for a request that the monitor goes through with, whose result must get a name.
    pub fn connect_for_good(&self, sandbox: Option<&str>) -> Result<(Client, String)> {
        self.workspace(|workspace| {
            let id = workspace.sandboxes.id(sandbox.unwrap_or(MAIN))?.to_owned();
            Ok((Client::connect(workspace.lease.client().endpoint())?, id))
        })
    }

    /// The monitor then kills the command, and rolls an atomic one back.
    pub fn cancel(&self) {
        if let State::Calling(call) = std::mem::replace(&mut *lock(&self.state), State::Cancelled) {
            call.cancel();
        }
    }

    /// If the monitor has ended under a call, says so. So it does if the workspace's first sandbox is
    /// gone, and then lets the next call open it anew.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let mut open = lock(&self.workspaces.open);
        let (Some(cause), Some(workspace)) =
            (error.downcast_ref::<Error>(), open.get_mut(&self.handle))
        else {
            return error;
        };
        if cause.code().is_none() || !workspace.lease.is_held() {
            return error.context(
                "the monitor was stopped during this call, which may have been carried out in part. \
                 The next call reconnects: check what is there",
            );
        }
        let main = workspace.sandboxes.id(MAIN).unwrap_or_default();
        let described = workspace.lease.client().call(routes::GET_SANDBOX.at([main]), &());
        if !described.is_err_and(|error| error.is(ErrorKind::NotFound)) {
            return error;
        }
        open.remove(&self.handle);
        error.context(match self.handle {
            Some(_) => "the workspace has ended",
            None => {
                "the sandbox was removed from outside, and its forks and checkpoints are lost. The \
                 next call starts afresh"
            }
        })
    }
}
