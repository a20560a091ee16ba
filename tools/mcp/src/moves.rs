//! The tools that move about the tree.

use anyhow::{Result, bail, ensure};
use coppice_api::routes::{self, Route};
use coppice_api::{ErrorKind, RollbackRequest};
use coppice_client::Client;
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::clip;
use crate::names::Names;
use crate::session::{Job, reach};
use crate::tool::{Effect, Tool, say};
use crate::workspace::{MAIN, Workspace};

const MAX_NAME: usize = 64;
const MAX_FORKS: u32 = 16;

/// Make a fresh sandbox that is yours alone, with its own checkpoints and forks. Returns a handle:
/// give that as `workspace` to every other tool. It lasts a day, even if this server is restarted.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("properties" = {}))]
pub struct NewWorkspace {}

impl Tool for NewWorkspace {
    const NAME: &str = "new_workspace";
    const EFFECT: Effect = Effect::Adds;
    const TAKES_WORKSPACE: bool = false;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let handle = job.new_workspace()?;
        say(format!("Made the workspace \"{handle}\". When you are done, `remove` its \"{MAIN}\"."))
    }
}

/// Save a sandbox's whole state: files, memory and running programs. It is quick and cheap, so
/// take one before any risky step. Returns its name, for `rollback`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    /// A new name for it, such as "tests-pass". Default: one is made up.
    name: Option<String>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for Checkpoint {
    const NAME: &str = "checkpoint";
    const EFFECT: Effect = Effect::Adds;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        if let Some(name) = &self.name {
            let fits = name.chars().count() <= MAX_NAME && !name.contains(char::is_control);
            ensure!(fits, "a name is one line of up to {MAX_NAME} characters");
            let is_taken = job.workspace(|all| Ok(all.checkpoints.has(name)))?;
            ensure!(!is_taken, "there is a checkpoint {name:?} already: choose another name");
        }
        let (mut client, sandbox) = job.connect_for_good(self.sandbox.as_deref())?;
        let terms = job.workspace(|all| Ok(all.terms()))?;
        let id = terms.checkpoint(&mut client, &sandbox, self.name.as_deref(), false)?;
        let name = job.workspace(|all| Ok(all.checkpoints.add(id, self.name, "checkpoint")))?;
        say(format!("Saved the checkpoint \"{name}\"."))
    }
}

/// Put a sandbox back to a checkpoint: files, memory and running programs. What it did since is
/// lost, unless you saved that too. Every checkpoint stays, so you can go forward again, or to one
/// that a fork took. The checkpoint "start" is the state before your first call.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// Its name. Default: the last checkpoint that this sandbox took or rolled back to.
    checkpoint: Option<String>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for Rollback {
    const NAME: &str = "rollback";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let id = |name| job.workspace(|all| all.checkpoints.id(name).map(str::to_owned));
        let snapshot = self.checkpoint.as_deref().map(id).transpose()?;
        let (mut client, sandbox) = job.connect(self.sandbox.as_deref())?;
        let request = RollbackRequest { snapshot, aside: None };
        let reply = match (client.call(routes::ROLLBACK.at([&sandbox]), &request), &self.checkpoint)
        {
            (Err(error), Some(name)) if error.is(ErrorKind::NotFound) => {
                client.call(routes::GET_SANDBOX.at([&sandbox]), &())?;
                bail!("the checkpoint {name:?} is gone: `tree` lists those that are left")
            }
            (reply, _) => reply?,
        };
        job.workspace(|all| match all.checkpoints.name(reply.snapshot) {
            Some(name) => say(format!("Rolled back to \"{name}\".")),
            None => say("Rolled back to where it was forked, or to a checkpoint of the user's."),
        })
    }
}

/// Make copies of a sandbox as it is now, running programs included. Each then goes its own way,
/// so you can try several approaches side by side: give its name as `sandbox` to the other tools.
/// To adopt a fork's work, `checkpoint` the fork and `rollback` "main" to that checkpoint.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// How many copies. Default: 1.
    #[schemars(range(min = 1, max = MAX_FORKS))]
    count: Option<u32>,
    /// The one to copy. Default: "main".
    sandbox: Option<String>,
}

impl Tool for Fork {
    const NAME: &str = "fork";
    const EFFECT: Effect = Effect::Adds;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let count = self.count.unwrap_or(1);
        ensure!((1..=MAX_FORKS).contains(&count), "count must be from 1 to {MAX_FORKS}");
        let terms = job.workspace(|all| Ok(all.terms()))?;
        let (mut client, sandbox) = job.connect_for_good(self.sandbox.as_deref())?;
        // The fork's own snapshot would go with the forks.
        let point = terms.checkpoint(&mut client, &sandbox, None, true)?;
        let reply =
            client.call(routes::FORK.at([&sandbox]), &terms.fork_request(count as usize))?;
        job.workspace(|Workspace { sandboxes, checkpoints, .. }| {
            let mut names = Vec::new();
            for id in reply.sandboxes {
                names.push(format!("\"{}\"", sandboxes.add(id.to_string(), None, "fork")));
            }
            let point = checkpoints.add(point, None, "checkpoint");
            checkpoints.alias(reply.snapshot.to_string(), &point);
            say(format!("Forked at the checkpoint \"{point}\" into {}.", names.join(", ")))
        })
    }
}

/// Delete a fork that you are done with, to free its memory. Its checkpoints stay. Removing
/// "main" deletes a whole workspace that has a handle.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    /// The fork's name.
    sandbox: String,
}

impl Tool for Remove {
    const NAME: &str = "remove";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        if self.sandbox == MAIN && job.delete_workspace()? {
            return say("Removed the workspace.");
        }
        ensure!(self.sandbox != MAIN, "only forks can be removed. To begin again, use `rollback`");
        let (mut client, sandbox) = job.connect(Some(&self.sandbox))?;
        client.call(routes::DELETE_SANDBOX.at([&sandbox]), &())?;
        job.workspace(|workspace| {
            workspace.sandboxes.all.retain(|(name, _)| *name != self.sandbox);
            say(format!("Removed \"{}\".", self.sandbox))
        })
    }
}

/// List the checkpoints, each with the one that it follows, and the sandboxes, each with its size,
/// its network and the checkpoint that it stands on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("properties" = {}))]
pub struct Tree {}

impl Tool for Tree {
    const NAME: &str = "tree";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        job.workspace(|Workspace { lease, sandboxes, checkpoints, .. }| {
            // If it is gone, so is the workspace.
            lease.client().call(routes::GET_SANDBOX.at([sandboxes.id(MAIN)?]), &())?;
            let mut lines = vec!["Checkpoints, oldest first:".to_owned()];
            for (name, snapshot) in survivors(lease.client(), checkpoints, routes::GET_SNAPSHOT)? {
                let parent = checkpoints.name(snapshot.parent);
                let parent = parent.map(|parent| format!(", after {parent}")).unwrap_or_default();
                lines.push(format!("- {name}{parent}"));
            }
            lines.push("Sandboxes:".into());
            for (name, sandbox) in survivors(lease.client(), sandboxes, routes::GET_SANDBOX)? {
                let on = checkpoints.name(sandbox.snapshot);
                lines.push(format!(
                    "- {name}{}: {}, {} vCPU, {} MiB, {}",
                    on.map(|on| format!(", on {on}")).unwrap_or_default(),
                    sandbox.state,
                    sandbox.vcpus,
                    sandbox.memory_mib,
                    reach(Some(&sandbox.network)),
                ));
            }
            say(clip::text(&lines.join("\n")))
        })
    }
}

/// Describes those that the monitor still has, and forgets the rest.
fn survivors<T: DeserializeOwned>(
    client: &mut Client,
    names: &mut Names,
    route: Route<1, (), T>,
) -> Result<Vec<(String, T)>> {
    let mut found = Vec::new();
    for (name, id) in names.all.clone() {
        match client.call(route.at([&id]), &()) {
            Err(error) if error.is(ErrorKind::NotFound) && name != MAIN => {
                names.all.retain(|(known, _)| *known != name);
            }
            described => found.push((name, described?)),
        }
    }
    Ok(found)
}
