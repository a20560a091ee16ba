//! The tools that move about the tree.

use anyhow::{Result, bail, ensure};
use coppice_api::routes::{self, Route};
use coppice_api::{AdoptRequest, ErrorKind, RollbackRequest};
use coppice_client::Client;
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::clip;
use crate::instructions::reach;
use crate::names::Names;
use crate::session::Job;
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
            check_name(name)?;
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

fn check_name(name: &str) -> Result<()> {
    let fits = name.chars().count() <= MAX_NAME && !name.contains(char::is_control);
    ensure!(fits, "a name is one line of up to {MAX_NAME} characters");
    Ok(())
}

/// Put a sandbox back to a checkpoint: files, memory and running programs. What it did since is
/// lost, unless you saved that too. Every checkpoint stays, so you can go forward again, or to one
/// that a fork took. The checkpoint "start" is the state before your first call.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// Its name. Default: the last checkpoint that this sandbox took or rolled back to. That of an
    /// `adopt` counts, and that of a `fork` does not.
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
/// Then `adopt` the best.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// A new name for each copy, such as ["retry", "rewrite"].
    #[schemars(length(min = 1, max = MAX_FORKS))]
    names: Option<Vec<String>>,
    /// Or how many copies, whose names are made up. Default: 1.
    #[schemars(range(min = 1, max = MAX_FORKS))]
    count: Option<u32>,
    /// The one to copy. Default: "main".
    sandbox: Option<String>,
}

impl Fork {
    /// The count and name for each request to the monitor, which labels all of one request alike.
    fn batches(&self, job: &Job) -> Result<Vec<(usize, Option<&str>)>> {
        let count = self.count.map(|count| count as usize);
        let total = self.names.as_ref().map(Vec::len).or(count).unwrap_or(1);
        ensure!((1..=MAX_FORKS as usize).contains(&total), "count must be from 1 to {MAX_FORKS}");
        ensure!(count.is_none_or(|count| count == total), "there must be a name for each copy");
        let Some(names) = &self.names else { return Ok(vec![(total, None)]) };
        for (index, name) in names.iter().enumerate() {
            check_name(name)?;
            let is_taken = job.workspace(|all| Ok(all.sandboxes.has(name)))?;
            let is_new = !is_taken && !names[..index].contains(name);
            ensure!(is_new, "there is a sandbox {name:?} already: choose another name");
        }
        Ok(names.iter().map(|name| (1, Some(name.as_str()))).collect())
    }
}

impl Tool for Fork {
    const NAME: &str = "fork";
    const EFFECT: Effect = Effect::Adds;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let batches = self.batches(job)?;
        let terms = job.workspace(|all| Ok(all.terms()))?;
        let (mut client, sandbox) = job.connect_for_good(self.sandbox.as_deref())?;
        // The fork's own snapshot would go with the forks.
        let point = terms.checkpoint(&mut client, &sandbox, None, true)?;
        let point = job.workspace(|all| Ok(all.checkpoints.add(point, None, "checkpoint")))?;
        let mut names = Vec::new();
        for (count, wanted) in batches {
            let request = terms.fork_request(count, wanted);
            let reply = match client.call(routes::FORK.at([&sandbox]), &request) {
                Err(error) if !names.is_empty() => {
                    bail!("it made only {}: {error}", names.join(", "))
                }
                reply => reply?,
            };
            job.workspace(|Workspace { sandboxes, checkpoints, .. }| {
                for id in reply.sandboxes {
                    let name = sandboxes.add(id.to_string(), wanted.map(Into::into), "fork");
                    names.push(format!("\"{name}\""));
                }
                checkpoints.alias(reply.snapshot.to_string(), &point);
                Ok(())
            })?;
        }
        say(format!("Forked at the checkpoint \"{point}\" into {}.", names.join(", ")))
    }
}

/// Make a sandbox become what one of its forks is now, and take a checkpoint of that: files, memory and
/// running programs, so a server has the code that it had in the fork until you restart it. What the
/// sandbox itself did since the fork is lost. The fork stays until you `remove` it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Adopt {
    /// The fork's name.
    fork: String,
    /// The one to change. Default: "main".
    sandbox: Option<String>,
}

impl Tool for Adopt {
    const NAME: &str = "adopt";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let fork = job.workspace(|all| all.sandboxes.id(&self.fork).map(str::to_owned))?;
        let (mut client, sandbox) = job.connect(self.sandbox.as_deref())?;
        client.call(routes::ADOPT.at([&sandbox]), &AdoptRequest { fork })?;
        // Or the next plain rollback would throw the winner away.
        let wanted = format!("adopted-{}", self.fork);
        let terms = job.workspace(|all| Ok(all.terms()))?;
        let id = terms.checkpoint(&mut client, &sandbox, Some(&wanted), false)?;
        let point = job.workspace(|all| Ok(all.checkpoints.add(id, Some(wanted), "checkpoint")))?;
        let name = self.sandbox.as_deref().unwrap_or(MAIN);
        say(format!("\"{name}\" is now as \"{}\" is, at the checkpoint \"{point}\".", self.fork))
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
