//! The jailer: sets up cgroups, enters the jail, gives up root, and becomes the monitor.
//!
//! The jail's root belongs to the tenant, who may have left anything in it. So all that is needed
//! from the host is opened first, and nothing in the root is touched until the host is out of reach.

mod cgroups;
mod flags;
mod folder;
mod images;
mod launch;
mod mounts;
mod network;
mod root;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use flags::Flags;
use folder::Folder;
use images::Images;
use launch::Launch;
use network::Network;
use root::Root;

/// The release of Firecracker whose API the monitor follows. Clients compare the two.
const FOLLOWS: &str = "1.12.0";

fn main() -> ExitCode {
    let Err(error) = Flags::read().and_then(|flags| run(&flags)) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "jailer: {error:#}");
    ExitCode::FAILURE
}

fn run(flags: &Flags) -> Result<()> {
    if flags.version {
        return Ok(writeln!(io::stdout(), "Jailer v{FOLLOWS}\n\nThis is the jailer of Coppice.")?);
    }
    flags.check_id()?;
    let (exec_file, name) = flags.exec_file()?;
    ensure!(rustix::process::geteuid().is_root(), "it must be run as root");
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    let folder = Folder::new(&flags.chroot_base_dir, &name, &flags.id)?;
    if flags.cleanup {
        return folder.clean_up();
    }

    // A wrong flag is refused before anything is made.
    flags.owner()?;
    ensure!(exec_file.is_file(), "--exec-file {exec_file:?} is not a file");
    for limit in &flags.cgroup_limits {
        cgroups::hierarchy_of(&limit.controller, flags.cgroup_version)?;
    }
    let root = folder.root();
    fs::create_dir_all(&root).with_context(|| format!("cannot make {root:?}"))?;
    let _lock = folder.lock()?;
    if let Some(pid) = folder.monitor() {
        bail!("the jail '{}' is running, as process {pid}", flags.id);
    }
    // No limit of an earlier start may linger.
    cgroups::remove(&folder.cgroups_record())?;
    cgroups::join(flags, &name, &folder.cgroups_record())?;
    enter(flags, &folder)
}

fn enter(flags: &Flags, folder: &Folder) -> Result<()> {
    let (exec_file, name) = flags.exec_file()?;
    let (uid, gid) = flags.owner()?;
    let program = Path::new("/").join(name);
    let mut launch = Launch::new(flags, &program)?;
    if let Some(path) = &flags.netns {
        File::open(path)
            .and_then(|ns| {
                Ok(move_into_link_name_space(ns.as_fd(), Some(LinkNameSpaceType::Network))?)
            })
            .with_context(|| format!("cannot join the network namespace {path:?}"))?;
    }

    root::unshare()?;
    let original = File::open(exec_file).with_context(|| format!("cannot open {exec_file:?}"))?;
    let images = flags.images.as_deref().map(|path| Images::open(path, flags.golden.as_deref()));
    let images = images.transpose()?;
    let network = Network::open(flags)?;
    let devices = root::host_devices();
    let record = folder.pid_record();
    let record = File::create(&record).with_context(|| format!("cannot create {record:?}"))?;

    let root = Root::enter(&folder.root(), uid, gid)?;
    root.make_devices(&devices)?;
    root.make_folders(Path::new("/run"))?;
    root.install(original, &program, 0o555)?;
    network.install(&root)?;
    let pid_file = root.replace(&program.with_added_extension("pid"), 0o644)?;
    if let Some(images) = &images {
        images.mount(&root)?;
        launch.command.args(images::MONITOR_FLAGS);
    }

    launch.give_up_root()?;
    images.as_ref().map(Images::check_readable).transpose()?;
    launch.start([record, pid_file])
}
