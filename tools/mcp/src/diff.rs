//! The tool that shows what has changed.

use anyhow::{Result, anyhow};
use coppice_api::{DiffRequest, routes};
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::report::Report;
use crate::session::Job;
use crate::tool::{Effect, Tool, say};

/// What Python and its tools leave behind in a folder that has no `.gitignore`.
pub const CACHES: [&str; 2] = ["__pycache__", ".pytest_cache"];

/// Show how the files in a folder have changed, as a patch that `git apply` takes, with new, deleted,
/// binary and executable files. It needs no repository. It leaves out .git, Python's caches, and
/// what .gitignore says.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// The checkpoint to compare with, such as the one that `fork` named; or another sandbox.
    since: String,
    /// The folder, which the patch's paths are relative to: give the project's own, so that the patch
    /// applies to the user's. Default: where commands start.
    path: Option<String>,
    /// Write the patch to this file of the user's, as `copy_out` would. Default: show it.
    save_as: Option<String>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for Diff {
    const NAME: &str = "diff";
    /// It may write a file of the user's.
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let from = job.workspace(|all| {
            let found = all.checkpoints.id(&self.since);
            found.or_else(|error| all.sandboxes.id(&self.since).map_err(|_| error)).map(Into::into)
        })?;
        let (mut client, to) = job.connect(self.sandbox.as_deref())?;
        let request = DiffRequest {
            from: Some(from),
            to,
            path: self.path.or(Some(".".into())),
            exclude: Some(CACHES.map(String::from).into()),
            gitignore: None,
        };
        let patch = client.call_for_bytes(routes::PATCH.at([]), &request)?;
        if patch.is_empty() {
            return say("[no changes]");
        }
        let mut report = Report::new(job, self.sandbox.as_deref());
        match self.save_as {
            None => report.verbatim(&patch),
            Some(path) => {
                let saved = job.host()?.within(&path, |place| {
                    place.parent().map(std::fs::create_dir_all).transpose()?;
                    Ok(std::fs::write(place, &patch)?)
                });
                saved.map_err(|error| anyhow!("cannot write {path:?}: {error:#}"))?;
                report.section(None, &format!("Wrote {} bytes to {path:?}:", patch.len()));
                let patch = String::from_utf8_lossy(&patch);
                let heads = patch.lines().filter(|line| line.starts_with("diff --git "));
                report.section(None, &heads.collect::<Vec<_>>().join("\n"));
            }
        }
        say(report.into_text())
    }
}
