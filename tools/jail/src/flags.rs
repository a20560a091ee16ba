//! The command line, which is that of Firecracker's jailer.

use std::ffi::OsString;
use std::path::{Component, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use clap::error::{ContextKind, ErrorKind};

const MAX_ID: usize = 64;
const DEFAULT_NO_FILE: u64 = 2048;

/// Runs one tenant's monitor in a jail
#[derive(Parser)]
#[command(name = "jailer", args_override_self = true)]
pub struct Flags {
    /// The jail's name: up to 64 letters, digits and hyphens
    #[arg(long, default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    pub id: String,
    /// coppice-vmm, under any name
    #[arg(long, value_name = "PATH", allow_hyphen_values = true)]
    exec_file: Option<PathBuf>,
    /// Who it runs as; give each tenant its own
    #[arg(long, value_parser = clap::value_parser!(u32).range(..i64::from(u32::MAX)))]
    uid: Option<u32>,
    /// Its group
    #[arg(long, value_parser = clap::value_parser!(u32).range(..i64::from(u32::MAX)))]
    gid: Option<u32>,
    /// The root is DIR/NAME/ID/root
    #[arg(long, value_name = "DIR", default_value = "/srv/jailer", allow_hyphen_values = true)]
    pub chroot_base_dir: PathBuf,
    /// A network namespace to join
    #[arg(long, value_name = "PATH")]
    pub netns: Option<PathBuf>,
    /// Run it as PID 1 of a new namespace, and return
    #[arg(long)]
    pub new_pid_ns: bool,
    /// Run it in a new session with no input or output, and return
    #[arg(long)]
    pub daemonize: bool,
    /// A limit, such as pids.max=500; can be repeated
    #[arg(long = "cgroup", value_name = "FILE=VALUE", value_parser = cgroup_limit)]
    pub cgroup_limits: Vec<CgroupLimit>,
    /// Which cgroups the host has
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u8).range(1..=2))]
    pub cgroup_version: u8,
    /// The jail's cgroup is PATH/ID [default: NAME]
    #[arg(long, value_name = "PATH", value_parser = relative_path)]
    pub parent_cgroup: Option<PathBuf>,
    /// no-file [default: 2048] or fsize; can be repeated
    #[arg(long = "resource-limit", value_name = "KEY=N", value_parser = resource_limit)]
    resource_limits: Vec<(String, u64)>,
    /// Mount the files of these images in the jail, read-only
    #[arg(long, value_name = "DIR")]
    pub images: Option<PathBuf>,
    /// And their golden snapshots
    #[arg(long, value_name = "DIR", requires = "images")]
    pub golden: Option<PathBuf>,
    /// Stop the jail, and remove its cgroups and all its files
    #[arg(long)]
    pub cleanup: bool,
    /// Print the release of Firecracker whose jailer this follows
    #[arg(long)]
    pub version: bool,
    /// For the monitor
    #[arg(last = true, value_name = "MONITOR_FLAG")]
    pub monitor_flags: Vec<OsString>,
}

/// A value for one of a cgroup's files.
#[derive(Clone)]
pub struct CgroupLimit {
    pub controller: String,
    pub file: String,
    pub value: String,
}

impl Flags {
    /// Exits after printing the help, if that is asked for.
    pub fn read() -> Result<Self> {
        let words: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
        for (flag, value) in words.iter().zip(&words[1..]) {
            ensure!(!value.is_empty(), "{} needs a value", flag.display());
            let has_break = value.as_encoded_bytes().contains(&b'\n');
            ensure!(!has_break, "the value of {} has a line break in it", flag.display());
        }
        Self::try_parse().map_err(|error| {
            match (error.kind(), error.get(ContextKind::InvalidArg)) {
                (ErrorKind::DisplayHelp, _) => error.exit(),
                (ErrorKind::UnknownArgument, Some(flag)) => {
                    anyhow!("there is no flag '{flag}'; see --help")
                }
                _ => anyhow!("{}", error.to_string().trim_start_matches("error: ").trim_end()),
            }
        })
    }

    pub fn check_id(&self) -> Result<()> {
        let is_plain = self.id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        ensure!(
            is_plain && (1..=MAX_ID).contains(&self.id.len()),
            "--id is required, and takes up to {MAX_ID} letters, digits and hyphens, not {:?}",
            self.id
        );
        Ok(())
    }

    /// The monitor's program, and its name.
    pub fn exec_file(&self) -> Result<(&PathBuf, PathBuf)> {
        let named = self.exec_file.as_ref().and_then(|path| Some((path, path.file_name()?.into())));
        named.context("--exec-file is required, and must name a file")
    }

    /// The tenant's user and group.
    pub fn owner(&self) -> Result<(u32, u32)> {
        self.uid.zip(self.gid).context("--uid and --gid are required")
    }

    pub fn no_file(&self) -> u64 {
        self.resource_limit("no-file").unwrap_or(DEFAULT_NO_FILE)
    }

    pub fn fsize(&self) -> Option<u64> {
        self.resource_limit("fsize")
    }

    fn resource_limit(&self, wanted: &str) -> Option<u64> {
        self.resource_limits.iter().rfind(|(key, _)| key == wanted).map(|(_, value)| *value)
    }
}

fn cgroup_limit(text: &str) -> Result<CgroupLimit> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let (file, value) = text.split_once('=').unwrap_or_default();
    match file.split_once('.') {
        Some((controller, _)) if file.split('.').all(is_word) && !value.is_empty() => {
            Ok(CgroupLimit {
                controller: controller.into(),
                file: file.into(),
                value: value.into(),
            })
        }
        _ => bail!("--cgroup takes CONTROLLER.FILE=VALUE"),
    }
}

fn resource_limit(text: &str) -> Result<(String, u64)> {
    match text.split_once('=').map(|(key, value)| (key, value.parse())) {
        Some((key @ ("no-file" | "fsize"), Ok(value))) => Ok((key.into(), value)),
        _ => bail!("it takes no-file=N or fsize=N"),
    }
}

fn relative_path(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_plain && !text.is_empty(), "it must be a relative path without . or ..");
    Ok(path)
}
