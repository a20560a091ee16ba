//! `doctor`: what this host lacks, and how to get it. It changes nothing.

mod kvm;
mod security;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use coppice_api::routes;
use coppice_client::folders;
use rustix::fs::Access;
use serde_json::json;

use crate::installation::{self, Installation};
use crate::monitor;
use crate::output::{Output, escape, table};

enum Finding {
    Ok(String),
    /// Coppice works, but the user should know.
    Note(String),
    /// What is wrong, and the remedy.
    Missing(String),
}

impl From<Result<String>> for Finding {
    fn from(result: Result<String>) -> Self {
        result.map_or_else(|error| Self::Missing(format!("{error:#}")), Self::Ok)
    }
}

pub fn run(out: Output) -> Result<ExitCode> {
    let home = folders::home()?;
    let installation = Installation::find()?;
    let mut findings = Vec::new();
    // A monitor that the user named has its own host, folders and images.
    if monitor::named()?.is_none() {
        findings.extend(kvm::findings(&installation)?);
        findings.extend([
            ("home", writable(&home, "COPPICE_HOME").into()),
            ("cache", writable(&folders::cache()?, "COPPICE_CACHE").into()),
            ("build", made(&installation, &home, built(&installation.monitor))),
            ("image", made(&installation, &home, installation::check_image(&home))),
        ]);
        findings.extend(security::findings());
    }
    findings.push(("monitor", running(&home).into()));

    let healthy = !findings.iter().any(|(_, finding)| matches!(finding, Finding::Missing(_)));
    let mut checks = Vec::new();
    let mut rows = Vec::new();
    for (name, finding) in findings {
        let (status, detail) = match finding {
            Finding::Ok(detail) => ("ok", detail),
            Finding::Note(detail) => ("note", detail),
            Finding::Missing(detail) => ("missing", detail),
        };
        rows.push([status.into(), name.into(), escape(detail.as_bytes())]);
        checks.push(json!({"name": name, "status": status, "detail": detail}));
    }
    out.result(&json!({"ok": healthy, "checks": checks}), table(&rows))?;
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn writable(folder: &Path, variable: &str) -> Result<String> {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    ensure!(
        existing.is_dir() && rustix::fs::access(existing, Access::WRITE_OK).is_ok(),
        "{} is not a folder that you can write to: set {variable} to one",
        existing.display()
    );
    Ok(folder.display().to_string())
}

/// Something that the set-up makes. It is no fault that an installation has not been used yet.
fn made(installation: &Installation, home: &Path, check: Result<String>) -> Finding {
    match check {
        Ok(detail) => Finding::Ok(detail),
        Err(_) if installation.is_installed() && !home.join(installation::IMAGE).exists() => {
            Finding::Note("not set up yet: the first `coppice up` does that".into())
        }
        Err(lack) => Finding::Missing(format!("{lack:#}: {}", installation.remedy())),
    }
}

fn built(program: &Path) -> Result<String> {
    ensure!(program.is_file(), "{} is not built", program.display());
    Ok(program.display().to_string())
}

fn running(home: &Path) -> Result<String> {
    let Some(mut client) = monitor::find()? else {
        return Ok("not running: `coppice up` starts it".into());
    };
    client.call(routes::LIST_IMAGES.at([]), &())?;
    let emulated = monitor::named()?.is_none() && monitor::in_lab(home);
    Ok(format!("answers at {}{}", client.endpoint(), if emulated { " (emulated)" } else { "" }))
}
