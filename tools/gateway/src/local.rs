//! Starting tenants' monitors, which outlive the gateway.
//!
//! The default tenant has the user's own. Each other one has a home under `tenants`, where its
//! monitor runs in a jail if the gateway had the means when that home was made.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::folders;
use rustix::process::{Resource, geteuid, getrlimit};
use serde::Deserialize;

use crate::config::DEFAULT_TENANT;
use crate::launch::{Monitors, coppice_program};

const SOCKET: &str = "api.sock";
/// In a tenant's home. It belongs to the user that the jail runs as.
const JAIL_USER: &str = "jail-user";
/// Above the ranges that systemd and `useradd` hand out.
const FIRST_JAIL_USER: u32 = 2_000_000_000;
const START_LIMIT: Duration = Duration::from_secs(120);

/// Whether tenants other than the default one are jailed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Jailing {
    /// That takes root, and a real KVM.
    WherePossible,
    /// They run as this user.
    Never,
}

/// The monitors of this host.
pub struct LocalMonitors {
    home: PathBuf,
    /// The `coppice` command.
    command: PathBuf,
    /// The folder of the jailer and the monitor.
    programs: PathBuf,
    default_socket: PathBuf,
    can_jail: bool,
}

/// What `coppice serve` prints.
#[derive(Deserialize)]
struct Served {
    socket: PathBuf,
    emulated: bool,
}

impl LocalMonitors {
    /// Starts the default tenant's monitor with these flags, unless it runs.
    pub fn start(home: &Path, flags: &[String], jailing: Jailing) -> Result<Self> {
        let programs = env::current_exe()?.with_file_name("");
        let command = coppice_program()?;
        let served = serve(Command::new(&command), flags)?;
        let can_jail = jailing == Jailing::WherePossible && geteuid().is_root() && !served.emulated;
        Ok(Self { home: home.into(), command, programs, default_socket: served.socket, can_jail })
    }
}

impl Monitors for LocalMonitors {
    fn socket(&self, tenant: &str) -> PathBuf {
        match tenant {
            DEFAULT_TENANT => self.default_socket.clone(),
            _ => self.home_of(tenant).join(SOCKET),
        }
    }

    fn exists(&self, tenant: &str) -> bool {
        self.socket(tenant).parent().is_some_and(Path::is_dir)
    }

    fn moves_sandboxes(&self) -> bool {
        false
    }

    fn start(&self, tenant: &str, flags: &[String]) -> Result<()> {
        let mut command = Command::new(&self.command);
        if tenant == DEFAULT_TENANT {
            return serve(command, flags).map(drop);
        }
        let home = self.home_of(tenant);
        self.make_home(&home).with_context(|| format!("cannot make {home:?}"))?;
        if let Ok(owner) = home.join(JAIL_USER).metadata() {
            return self.jail(tenant, &home, owner.uid(), flags);
        }
        command.env("COPPICE_HOME", home).env_remove("COPPICE_SOCKET");
        serve(command, flags).map(drop)
    }
}

impl LocalMonitors {
    fn home_of(&self, tenant: &str) -> PathBuf {
        self.home.join(folders::TENANTS).join(tenant)
    }

    fn make_home(&self, home: &Path) -> Result<()> {
        let all = self.home.join(folders::TENANTS);
        DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
        let lock = File::open(&all)?;
        lock.lock()?;
        if home.exists() {
            return Ok(());
        }
        let new = tempfile::TempDir::with_prefix_in(".", &all)?;
        if self.can_jail {
            let owners =
                fs::read_dir(&all)?.flatten().map(|it| it.path().join(JAIL_USER).metadata());
            let user = owners.flatten().map(|it| it.uid() + 1).fold(FIRST_JAIL_USER, u32::max);
            File::create(new.path().join(JAIL_USER))?;
            chown(new.path().join(JAIL_USER), Some(user), Some(user))?;
        } else {
            symlink("../../images", new.path().join("images"))?;
        }
        File::open(new.path())?.sync_all()?;
        fs::rename(new.keep(), home)?;
        Ok(lock.sync_all()?)
    }

    fn jail(&self, tenant: &str, home: &Path, user: u32, flags: &[String]) -> Result<()> {
        let lock = File::create(home.join("vmm.lock"))?;
        lock.lock()?;
        let socket = home.join(SOCKET);
        if coppice_client::connect(&socket).is_ok() {
            return Ok(());
        }
        let inside = home.join("coppice-vmm").join(tenant).join("root").join(SOCKET);
        if coppice_client::connect(&inside).is_err() {
            remove_if_there(&inside)?;
            self.run_jailer(tenant, home, user, flags)?;
        }
        let began = Instant::now();
        while coppice_client::connect(&inside).is_err() {
            ensure!(began.elapsed() < START_LIMIT, "it does not answer: see vmm.log in {home:?}");
            thread::sleep(Duration::from_millis(10));
        }
        // The tenant's monitor could put a link to another's socket in the place of its own. A hard
        // link follows none, and the monitor cannot change it.
        let unchecked = home.join("api.sock.new");
        remove_if_there(&unchecked)?;
        fs::hard_link(&inside, &unchecked)?;
        ensure!(unchecked.symlink_metadata()?.file_type().is_socket(), "{inside:?} is no socket");
        Ok(fs::rename(unchecked, socket)?)
    }

    fn run_jailer(&self, tenant: &str, home: &Path, user: u32, flags: &[String]) -> Result<()> {
        let user = user.to_string();
        let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(1 << 20);
        let golden = folders::cache()?.join("golden");
        let log = File::options().create(true).append(true).open(home.join("vmm.log"))?;
        let mut jailer = Command::new(self.programs.join("coppice-jail"));
        jailer.args(["--id", tenant, "--uid", &user, "--gid", &user, "--new-pid-ns"]);
        jailer.arg("--exec-file").arg(self.programs.join("coppice-vmm"));
        jailer.arg("--chroot-base-dir").arg(home).arg("--images").arg(self.home.join("images"));
        if golden.is_dir() {
            jailer.arg("--golden").arg(golden);
        }
        jailer.args(["--resource-limit", &format!("no-file={descriptors}")]);
        jailer.args(["--", "--api-sock", SOCKET, "--store", "store"]).args(flags);
        jailer.args(env::var("COPPICE_TIME_SCALE").map(|scale| format!("--time-scale={scale}")));
        jailer.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        let status = jailer.status().context("cannot run coppice-jail")?;
        ensure!(status.success(), "the jailer failed ({status}): see vmm.log in {home:?}");
        Ok(())
    }
}

fn serve(mut command: Command, flags: &[String]) -> Result<Served> {
    command.args(["serve", "--json", "--"]).args(flags).env_remove("COPPICE_URL");
    let output = command.stderr(Stdio::inherit()).output().context("cannot run `coppice serve`")?;
    if !output.status.success() {
        bail!("`coppice serve` failed ({})", output.status);
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn remove_if_there(path: &Path) -> std::io::Result<()> {
    fs::remove_file(path).or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}
