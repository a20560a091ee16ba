//! How this executable came here, and so where its monitor and scripts are. See docs/install.md.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::folders;
use serde_json::Value;

use crate::output::notice;

/// The default image, in the home folder.
pub const IMAGE: &str = "images/default.json";
pub const JOIN_KVM: &str = "run `sudo usermod -aG kvm $USER`, and log in again";
/// In the home folder: which executable last set it up. `tools/setup` removes it.
const STAMP: &str = "installed";

pub struct Installation {
    /// The monitor's executable, which may not be built yet.
    pub monitor: PathBuf,
    executable: PathBuf,
    kind: Kind,
}

/// Each `root` has the scripts under `tools`.
enum Kind {
    /// Built in a checkout, whose user runs the set-up again after a change.
    Checkout { root: PathBuf },
    /// From the .deb or the tarball, under any prefix.
    Package { root: PathBuf },
    /// From `cargo install --git`, which keeps only this executable. The rest is built in `root`, a
    /// copy of the source, since Cargo may delete its own.
    Cargo { root: PathBuf, source: &'static Path },
    /// Copied somewhere, with the monitor beside it.
    Loose,
}

impl Installation {
    pub fn find() -> Result<Self> {
        let executable = std::env::current_exe().context("cannot tell where this executable is")?;
        let mut monitor = executable.with_file_name("coppice-vmm");
        // Only in our own layouts: a script in any other folder above is not ours to run.
        let above = |name| executable.ancestors().nth(2).filter(|folder| folder.ends_with(name));
        let has_tools = |root: &&Path| root.join("tools/lab").is_file();
        let kind = if let Some(root) = above("target").and_then(Path::parent).filter(has_tools) {
            Kind::Checkout { root: root.into() }
        } else if let Some(root) = above("lib/coppice").filter(has_tools) {
            Kind::Package { root: root.into() }
        } else if let Some(source) = cargos_source() {
            let root =
                folders::cache()?.join("source").join(source.file_name().unwrap_or_default());
            monitor = root.join("target/release/coppice-vmm");
            Kind::Cargo { root, source }
        } else {
            Kind::Loose
        };
        Ok(Self { monitor, executable, kind })
    }

    /// Whether it sets itself up, at its first use and after an upgrade.
    pub fn is_installed(&self) -> bool {
        matches!(self.kind, Kind::Package { .. } | Kind::Cargo { .. })
    }

    /// What to do about something that the set-up should have made.
    pub fn remedy(&self) -> &'static str {
        match self.kind {
            Kind::Checkout { .. } => "run tools/setup",
            Kind::Package { .. } | Kind::Cargo { .. } => "run `coppice down`, then `coppice serve`",
            Kind::Loose => {
                "this coppice is on its own. Install the package, use `cargo install --git`, or \
                 run it in a checkout's target/release"
            }
        }
    }

    /// Whether this release has yet to set `home` up, or the cache has lost what that made.
    pub fn is_newer_than(&self, home: &Path) -> bool {
        let stamped = || fs::read_to_string(home.join(STAMP)).is_ok_and(|old| old == self.stamp());
        self.is_installed() && !(stamped() && self.monitor.is_file() && check_image(home).is_ok())
    }

    /// Makes the default image, and the monitor and the lab where those are lacking.
    pub fn set_up(&self, home: &Path) -> Result<()> {
        self.check_kvm_access()?;
        match &self.kind {
            Kind::Checkout { .. } => notice(
                "the default image is not built yet: running tools/setup, which takes minutes",
            ),
            Kind::Cargo { root, source } if !root.exists() => {
                notice("building the monitor and the default image, which takes minutes and root");
                copy_source(source, root)?;
            }
            _ => {}
        }
        run(&mut self.tool("setup")?)?;
        if self.is_installed() {
            let stamp = home.join(STAMP);
            fs::write(&stamp, self.stamp()).with_context(|| format!("cannot write {stamp:?}"))?;
        }
        Ok(())
    }

    fn stamp(&self) -> String {
        let file = self.executable.metadata().map(|file| (file.len(), file.mtime()));
        format!("{:?} {:?}\n", self.executable, file.unwrap_or_default())
    }

    /// A script under `tools`, with no input, and with its output among our notices.
    pub fn tool(&self, name: &str) -> Result<Command> {
        let root = match &self.kind {
            Kind::Cargo { root, source } if !root.exists() => still_there(source)?,
            Kind::Checkout { root } | Kind::Package { root } | Kind::Cargo { root, .. } => root,
            Kind::Loose => bail!("this needs tools/{name}, but {}", self.remedy()),
        };
        let mut command = Command::new(root.join("tools").join(name));
        command.stdin(Stdio::null()).stdout(io::stderr());
        Ok(command)
    }

    /// Whether the monitor should run in the lab, for lack of hardware KVM.
    pub fn lab_needed(&self) -> Result<bool> {
        if matches!(self.kind, Kind::Loose) {
            return Ok(false);
        }
        let status = self.tool("lab")?.arg("needed").status().context("cannot run tools/lab")?;
        match status.code() {
            Some(0) => Ok(true),
            Some(1) => Ok(false),
            _ => bail!("tools/lab needed failed ({status})"),
        }
    }

    /// A new user who lacks only a group wants to hear that, and not to be given an emulator.
    pub fn check_kvm_access(&self) -> Result<()> {
        let chosen = folders::from_env("COPPICE_LAB").is_some_and(|lab| lab != Path::new("auto"));
        let denied = || open_kvm().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        ensure!(
            !self.is_installed() || chosen || !denied() || !cpu_virtualises(),
            "you may not open /dev/kvm: {JOIN_KVM}. Or set COPPICE_LAB=always, to emulate it"
        );
        Ok(())
    }
}

/// Runs a script that must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let status = command.status().with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(status.success(), "{} failed ({status})", program.display());
    Ok(())
}

/// Whether the default image is missing, and `image` is that or boots with its kernel.
pub fn lacks_default_for(home: &Path, image: &str) -> bool {
    let path = home.join(IMAGE).with_file_name(format!("{image}.json"));
    let borrows = || read_image(&path).is_ok_and(|image| image["kernel"].is_null());
    !home.join(IMAGE).exists() && (image == "default" || borrows())
}

fn read_image(path: &Path) -> Result<Value> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?)
}

/// Returns the default image's path, if the files that it names are there.
pub fn check_image(home: &Path) -> Result<String> {
    let path = home.join(IMAGE);
    let check = || {
        let image = read_image(&path)?;
        ensure!(image["kernel"].is_string(), "it names no kernel");
        for file in ["kernel", "initrd", "rootfs"].iter().filter_map(|part| image[part].as_str()) {
            ensure!(path.with_file_name("").join(file).exists(), "{file} is gone");
        }
        Ok(path.display().to_string())
    };
    check().with_context(|| path.display().to_string())
}

pub fn cpu_virtualises() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

pub fn open_kvm() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/kvm")
}

/// What this was compiled from, if that is Cargo's `git/checkouts/REPOSITORY/COMMIT`.
fn cargos_source() -> Option<&'static Path> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2)?;
    source.ancestors().nth(2)?.ends_with("git/checkouts").then_some(source)
}

fn still_there(source: &Path) -> Result<&Path> {
    let advice = "run `cargo install --force` with the same --git";
    ensure!(source.is_dir(), "Cargo's copy of the source, {source:?}, is gone: {advice}");
    Ok(source)
}

fn copy_source(source: &Path, root: &Path) -> Result<()> {
    let folder = root.with_file_name("");
    let partial = fs::create_dir_all(&folder).and_then(|()| tempfile::tempdir_in(&folder));
    let partial = partial.with_context(|| format!("cannot write to {folder:?}"))?;
    let copy = partial.path().join("copy");
    run(Command::new("cp").args(["-R", "--"]).arg(still_there(source)?).arg(&copy))?;
    match fs::rename(&copy, root) {
        // Another home that shares the cache may have been quicker.
        Err(_) if root.is_dir() => Ok(()),
        renamed => renamed.with_context(|| format!("cannot create {root:?}")),
    }
}
