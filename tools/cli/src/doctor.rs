//! `doctor`: what this host lacks, and how to get it. It changes nothing.

mod security;

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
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
    let (home, installation) = (folders::home()?, Installation::find()?);
    let mut findings = Vec::new();
    // A monitor that the user named has its own host, folders and images.
    if monitor::named_socket().is_none() {
        findings.extend(virtualisation(&installation)?);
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
    let (mut checks, mut rows) = (Vec::new(), Vec::new());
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

fn virtualisation(installation: &Installation) -> Result<Vec<(&'static str, Finding)>> {
    if !installation.lab_needed()? || installation.check_kvm_access().is_err() {
        return Ok(vec![("kvm", hardware_kvm().into())]);
    }
    let kvm = hardware_kvm().map_or_else(|lack| Finding::Note(format!("{lack:#}")), Finding::Ok);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_qemu =
        std::env::split_paths(&path).any(|folder| folder.join("qemu-system-x86_64").is_file());
    let lab = if has_qemu {
        Finding::Note(
            "sandboxes run in the lab, an emulated host, far slower than on hardware".into(),
        )
    } else {
        let remedy = installation.remedy();
        Finding::Missing(format!("the lab stands in for hardware KVM, and needs QEMU: {remedy}"))
    };
    Ok(vec![("kvm", kvm), ("lab", lab)])
}

fn hardware_kvm() -> Result<String> {
    ensure!(
        installation::cpu_virtualises(),
        "the CPU shows neither VT-x nor AMD-V: turn it on in the firmware, or, in a virtual \
         machine, turn on nested virtualisation"
    );
    installation::open_kvm().map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => installation::JOIN_KVM,
            _ => "load kvm_intel or kvm_amd with modprobe, or give the container --device /dev/kvm",
        };
        anyhow::anyhow!("cannot open /dev/kvm ({error}): {remedy}")
    })?;
    Ok("/dev/kvm has hardware virtualisation".into())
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
    client.get("/version")?;
    let emulated = monitor::named_socket().is_none() && monitor::in_lab(home);
    Ok(format!(
        "answers at {}{}",
        client.socket().display(),
        if emulated { " (emulated)" } else { "" }
    ))
}
