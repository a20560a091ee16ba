//! The second half of `tools/jailer`: enters the jail, gives up root, and becomes the monitor.
//!
//! The jail's root belongs to the tenant, who may have left anything in it. So all that is needed
//! from the host is opened first, and nothing in the root is touched until the host is out of reach.
//! Its flags are the script's business, and may change.

mod images;
mod launch;
mod network;
mod root;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use images::Images;
use launch::Launch;
use network::Network;
use root::Root;

/// Part of tools/jailer: run that instead
#[derive(Parser)]
#[command(args_override_self = true)]
struct Flags {
    /// The folder that holds `root`, with no symbolic link in its path
    #[arg(long)]
    jail: PathBuf,
    #[arg(long)]
    id: String,
    #[arg(long)]
    exec_file: PathBuf,
    #[arg(long)]
    uid: u32,
    #[arg(long)]
    gid: u32,
    #[arg(long)]
    netns: Option<PathBuf>,
    #[arg(long)]
    new_pid_ns: bool,
    #[arg(long)]
    daemonize: bool,
    #[arg(long, default_value_t = 2048)]
    no_file: u64,
    #[arg(long)]
    fsize: Option<u64>,
    #[arg(long)]
    images: Option<PathBuf>,
    #[arg(long, requires = "images")]
    golden: Option<PathBuf>,
    #[arg(last = true)]
    monitor_flags: Vec<OsString>,
}

fn main() -> ExitCode {
    let Err(error) = run(&Flags::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "jailer: {error:#}");
    ExitCode::FAILURE
}

fn run(flags: &Flags) -> Result<()> {
    let name = flags.exec_file.file_name().context("--exec-file must name a file")?;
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
    let original = File::open(&flags.exec_file)
        .with_context(|| format!("cannot open {:?}", flags.exec_file))?;
    let images = flags.images.as_deref().map(|path| Images::open(path, flags.golden.as_deref()));
    let images = images.transpose()?;
    let network = Network::open(flags)?;
    let devices = root::host_devices();
    let record = flags.jail.join("pid");
    let record = File::create(&record).with_context(|| format!("cannot create {record:?}"))?;

    let root = Root::enter(&flags.jail.join("root"), flags.uid, flags.gid)?;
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
