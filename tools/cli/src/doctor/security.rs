//! The part of `doctor` on what this host does to keep guests apart. None of it stops Coppice.

use std::fs;
use std::path::Path;

use super::Finding;

pub fn findings() -> [(&'static str, Finding); 3] {
    [
        ("confinement", confinement()),
        ("speculation", speculation(Path::new("/sys/devices/system/cpu/vulnerabilities"))),
        ("smt", smt()),
    ]
}

fn confinement() -> Finding {
    const ASK_VERSION: libc::c_uint = 1;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    if !status.lines().any(|line| line.starts_with("Seccomp_filters:")) {
        return Finding::Note("the kernel has no seccomp: the monitor needs --no-seccomp".into());
    }
    // SAFETY: with this flag it reads no memory and creates nothing.
    match unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_VERSION) }
    {
        version @ 1.. => Finding::Ok(format!("seccomp, and version {version} of Landlock")),
        _ => Finding::Note("seccomp, but no Landlock: add it to the kernel's lsm= list".into()),
    }
}

/// The kernel's own verdict on each flaw.
fn speculation(folder: &Path) -> Finding {
    let flaws = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|flaw| {
        Some((flaw.file_name().into_string().ok()?, fs::read_to_string(flaw.path()).ok()?))
    });
    let mut flaws: Vec<_> = flaws.map(|(name, state)| (name, state.to_lowercase())).collect();
    if flaws.is_empty() {
        return Finding::Note(format!("unknown, since {} cannot be read", folder.display()));
    }
    flaws.retain(|(_, state)| !state.starts_with("not affected"));
    flaws.sort();
    // A mitigation can be partial, as in "Mitigation: Clear CPU buffers; SMT vulnerable".
    let (open, mitigated): (Vec<_>, Vec<_>) = flaws
        .iter()
        .partition(|(_, state)| state.contains("vulnerable") || !state.contains("mitigation"));
    let names = |flaws: &[&(String, String)]| {
        flaws.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
    };
    match (&open[..], &mitigated[..]) {
        ([], []) => Finding::Ok("the CPU has no flaw that the kernel knows of".into()),
        ([], _) => Finding::Ok(format!("the kernel mitigates {}", names(&mitigated))),
        _ => Finding::Note(format!(
            "not fully mitigated: {}; see {}, and update the kernel and microcode",
            names(&open),
            folder.display()
        )),
    }
}

fn smt() -> Finding {
    let active = fs::read_to_string("/sys/devices/system/cpu/smt/active");
    match active.is_ok_and(|value| value.trim() == "1") {
        true => Finding::Note("on, so two tenants can share a core: see docs/security.md".into()),
        false => Finding::Ok("off, as far as this kernel can see".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flaw_that_is_open_partly_open_or_unknown_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let with = |name: &str, state: &str| {
            fs::write(folder.path().join(name), format!("{state}\n")).unwrap();
            speculation(folder.path())
        };
        assert!(matches!(speculation(folder.path()), Finding::Note(_)));
        assert!(matches!(with("a", "Not affected"), Finding::Ok(_)));
        assert!(matches!(with("b", "Mitigation: PTI"), Finding::Ok(text) if text.ends_with(" b")));
        with("c", "Vulnerable");
        with("d", "Mitigation: Clear CPU buffers; SMT vulnerable");
        let finding = with("e", "Unknown: Dependent on hypervisor status");
        assert!(matches!(finding, Finding::Note(text) if text.contains(": c, d, e;")));
    }
}
