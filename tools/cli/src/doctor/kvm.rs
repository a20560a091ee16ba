//! The part of `doctor` on KVM: which kind this host has, and whether the monitor can use it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Finding;
use crate::installation::{self, Installation};

const NO_EXTENSION: &str = "the CPU shows neither VT-x nor AMD-V: turn it on in the firmware, or, \
    in a virtual machine, turn on nested virtualisation";

/// What `coppice-vmm --check-kvm` prints.
#[derive(Deserialize)]
struct Report {
    capabilities: BTreeMap<String, bool>,
    shadow_paging: Option<bool>,
    error: Option<String>,
}

pub fn findings(installation: &Installation) -> Result<Vec<(&'static str, Finding)>> {
    let uses_lab = installation.lab_needed()? && installation.check_kvm_access().is_ok();
    // What this host lacks is no obstacle to a monitor that runs in the lab.
    let judge = |check: Result<String>| match check {
        Err(lack) if uses_lab => Finding::Note(format!("{lack:#}")),
        check => check.into(),
    };
    let device = installation::open_kvm().map(drop);
    let can_ask = device.is_ok() && installation.monitor.is_file();
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();

    let mut findings = vec![("kvm", judge(kind(&cpu_info, device)))];
    if can_ask {
        findings.push(("capabilities", judge(ask(&installation.monitor).and_then(capabilities))));
    }
    if uses_lab {
        let note = "sandboxes run in the lab, an emulated host, far slower than on hardware";
        findings.push(("lab", Finding::Note(note.into())));
    }
    Ok(findings)
}

/// Names the kind of KVM, and fails unless it can run Linux guests.
fn kind(cpu_info: &str, device: io::Result<()>) -> Result<String> {
    let has = |wanted| cpu_info.split_whitespace().any(|flag| flag == wanted);
    let (extension, module) = if has("vmx") {
        ("Intel VT-x", "kvm_intel")
    } else if has("svm") {
        ("AMD-V", "kvm_amd")
    } else if device.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        bail!("no KVM, since {NO_EXTENSION}");
    } else {
        bail!("software KVM, which cannot run Coppice's Linux, since {NO_EXTENSION}");
    };
    match device {
        Ok(()) if has("hypervisor") => Ok(format!("hardware KVM, on {extension}, nested in a VM")),
        Ok(()) => Ok(format!("hardware KVM, on {extension}")),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("cannot open /dev/kvm ({error}): {}", installation::JOIN_KVM)
        }
        Err(error) => bail!(
            "cannot open /dev/kvm ({error}): load {module} with modprobe, or give the container \
             --device /dev/kvm"
        ),
    }
}

fn ask(monitor: &Path) -> Result<Report> {
    let output = Command::new(monitor).arg("--check-kvm").output();
    let output = output.with_context(|| format!("cannot run {}", monitor.display()))?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| format!("{} gave no report ({})", monitor.display(), output.status))
}

fn capabilities(report: Report) -> Result<String> {
    let lacked = report.capabilities.iter().filter(|&(_, &present)| !present);
    let lacked: Vec<_> = lacked.map(|(name, _)| name.as_str()).collect();
    ensure!(lacked.is_empty(), "KVM lacks {}: use Linux 5.16 or later", lacked.join(", "));
    if let Some(error) = report.error {
        bail!("the monitor cannot make a VM: {error}");
    }
    let paging = match report.shadow_paging {
        Some(true) => "shadow paging, which is slower than EPT or NPT",
        _ => "EPT or NPT",
    };
    Ok(format!("KVM has all {} that the monitor needs, and {paging}", report.capabilities.len()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_kvm_is_named() {
        let absent = || Err(ErrorKind::NotFound.into());
        let denied = || Err(ErrorKind::PermissionDenied.into());
        let lack = |flags, device| kind(flags, device).unwrap_err().to_string();
        assert_eq!(kind("fpu vmx", Ok(())).unwrap(), "hardware KVM, on Intel VT-x");
        assert_eq!(
            kind("svm hypervisor", Ok(())).unwrap(),
            "hardware KVM, on AMD-V, nested in a VM"
        );
        assert!(lack("fpu hypervisor", Ok(())).starts_with("software KVM"));
        assert!(lack("fpu svm_lock", absent()).starts_with("no KVM"));
        assert!(lack("vmx", absent()).contains("load kvm_intel"));
        assert!(lack("svm", denied()).contains("usermod"));
    }

    #[test]
    fn every_capability_that_is_lacking_is_named() {
        let check = |report| capabilities(serde_json::from_value(report).unwrap());
        let lacking = check(json!({"capabilities": {"A": false, "B": true, "C": false}}));
        assert!(lacking.unwrap_err().to_string().starts_with("KVM lacks A, C:"));
        let busy = check(json!({"capabilities": {"A": true}, "error": "it is busy"}));
        assert!(busy.unwrap_err().to_string().ends_with("it is busy"));
        let whole = check(json!({"capabilities": {"A": true}, "shadow_paging": true}));
        assert!(whole.unwrap().starts_with("KVM has all 1 that the monitor needs, and shadow"));
    }
}
