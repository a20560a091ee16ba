//! The tools that reach the user's computer. A server has them only if it runs there.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_api::{FileKind, PathQuery, routes};
use coppice_protocol::Selection;
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::clip;
use crate::diff::CACHES;
use crate::session::Job;
use crate::survey::Survey;
use crate::tool::{Effect, Tool, say};

/// Copy a file or a folder from the user's computer into a sandbox. What .gitignore says is left out,
/// and .git is not. Then take a `checkpoint`, for `diff` to compare with, and give it this `to` as its `path`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyIn {
    /// Relative to the user's folder. "." is all of it.
    from: String,
    /// The path that the copy gets in the sandbox, such as "/root/project".
    to: String,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for CopyIn {
    const NAME: &str = "copy_in";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let host = job.host()?;
        let (client, id) = job.connect(self.sandbox.as_deref())?;
        let selection = Selection { gitignore: true, ..Selection::default() };
        host.within(&self.from, |place| {
            let source = contents(place, place.is_dir());
            (host.upload)(client, &source, (&id, self.to.as_ref()), &selection)
        })?;
        say(format!("Copied {:?} to {:?} in the sandbox.", self.from, self.to))
    }
}

/// Copy a file or a folder from a sandbox to the user's computer, over what is there. This cannot be
/// rolled back. It leaves out .git, Python's caches, and what .gitignore says. It lists the files that it has
/// changed there. To see your changes first, use `diff`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyOut {
    /// The path in the sandbox.
    from: String,
    /// The path that the copy gets, relative to the user's folder. "." is that folder itself.
    to: String,
    /// Also delete the user's files there that the sandbox's folder lacks. Default: false.
    mirror: Option<bool>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for CopyOut {
    const NAME: &str = "copy_out";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let host = job.host()?;
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let query = PathQuery { path: self.from.clone().into(), ..PathQuery::default() };
        let kind = client.call(routes::STAT_FILE.at([&id]).with_query(&query), &())?.kind;
        let source = contents(&query.path, kind == FileKind::Folder);
        let selection = Selection {
            exclude: CACHES.into_iter().chain([".[gG][iI][tT]"]).map(Into::into).collect(),
            gitignore: true,
            mirror: self.mirror.unwrap_or_default(),
        };
        let changes = host.within(&self.to, |place| {
            // Inside it, the copy would take a name that has not been checked.
            let is_misplaced = kind != FileKind::Folder && place.is_dir();
            anyhow::ensure!(!is_misplaced, "{:?} is a folder: give the file's own path", self.to);
            let before = Survey::of(place, &selection);
            (host.download)(client, (&id, &source), place, &selection)?;
            Ok(Survey::of(place, &selection).changes_since(&before, self.to.as_ref()))
        })?;
        let changes = if changes.is_empty() { "[no changes]".into() } else { changes.join("\n") };
        let Self { from, to, .. } = self;
        say(clip::text(&format!("Copied {from:?} to {to:?} in the user's folder:\n{changes}")))
    }
}

/// As `cp` has it, so that a folder's copy does not go inside one that is there already.
fn contents(path: &Path, is_folder: bool) -> PathBuf {
    if is_folder { path.join(".") } else { path.into() }
}

/// Let the user open a server that runs in a sandbox. Returns an address on their computer, which works
/// for them alone. You need none yourself: `run` curl with localhost.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForwardPort {
    /// The TCP port in the sandbox.
    #[schemars(range(min = 1, max = 65535))]
    port: u16,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for ForwardPort {
    const NAME: &str = "forward_port";
    const EFFECT: Effect = Effect::Adds;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        anyhow::ensure!(self.port > 0, "a port is 1 to 65535");
        let (client, id) = job.connect_for_good(self.sandbox.as_deref())?;
        let address = job.host()?.forward(&client, id, self.port)?;
        say(format!("The user reaches port {} at http://{address}", self.port))
    }
}
