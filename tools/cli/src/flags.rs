//! The flags that several commands share.

use anyhow::{Result, bail};
use clap::Args;
use coppice_api::{
    self as api, CallLimits, CreateRequest, Env, ExecRequest, FolderMount, Labels, VolumeMount,
};

use crate::{values, volume};

const NETWORK_PRESETS: [&str; 2] = ["none", "open"];

/// A snapshot that leaves this host.
#[derive(Args)]
pub struct Departure {
    /// The snapshot, which is persisted first
    pub snapshot: String,
    /// Leave out the base disk images, for a host that has them
    #[arg(long)]
    pub no_base: bool,
}

/// A snapshot that comes to this host.
#[derive(Args)]
pub struct Arrival {
    /// What to call it [default: the name that it had]
    #[arg(long)]
    pub name: Option<String>,
}

/// A place in a registry.
#[derive(Args)]
pub struct Remote {
    /// HOST[:PORT]/REPOSITORY[:TAG]. A pull also takes @sha256:DIGEST
    #[arg(value_name = "REF")]
    pub reference: String,
    /// Use no TLS, as on loopback. Credentials and the guest's memory then travel in the clear
    #[arg(long)]
    pub plain_http: bool,
}

/// What a new sandbox is made from.
#[derive(Args)]
pub struct Source {
    /// The image to start from, or a reference such as python:3.13-slim, which is pulled [default: default]
    #[arg(long)]
    pub image: Option<String>,
    /// The snapshot to start from
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["image", "cpus", "memory", "disk"])]
    pub from: Option<String>,
    /// How many vCPUs [default: the image's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// How much RAM, such as 512M or 2G [default: the image's]
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    memory: Option<u64>,
    /// How large a root disk, such as 20G. It can only grow [default: the image's]
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    disk: Option<u64>,
}

impl Source {
    /// The image, unless the source is a snapshot.
    pub fn image(&self) -> Option<&str> {
        self.from.is_none().then(|| self.image.as_deref().unwrap_or("default"))
    }

    pub fn request(&self) -> CreateRequest {
        CreateRequest {
            image: self.image.clone(),
            snapshot: self.from.clone(),
            vcpus: self.cpus,
            memory_mib: self.memory,
            disk_mib: self.disk,
            ..CreateRequest::default()
        }
    }
}

/// What a new sandbox keeps through rollbacks, and passes to its forks.
#[derive(Args)]
pub struct Settings {
    /// Set an environment variable for all its calls (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::pair)]
    env: Vec<(String, String)>,
    /// Where its calls start: an absolute path, which is created [default: the image's]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    #[command(flatten)]
    access: Access,
}

impl Settings {
    pub fn request(&self, source: &Source) -> Result<CreateRequest> {
        Ok(CreateRequest {
            env: Some(env(&self.env)),
            cwd: self.cwd.clone(),
            ..self.access.request(source)?
        })
    }
}

/// All that a new sandbox has of the world outside.
#[derive(Args)]
pub struct Access {
    #[command(flatten)]
    network: Network,
    /// Mount a volume, whose contents become this sandbox's copy when that is removed (repeatable)
    #[arg(long = "volume", value_name = "NAME:PATH[:ro]", value_parser = volume::parse_volume)]
    volumes: Vec<VolumeMount>,
    /// Mount a folder of this host, read-only and as it is now (repeatable)
    #[arg(long = "mount", value_name = "FOLDER:PATH", value_parser = volume::parse_mount)]
    mounts: Vec<FolderMount>,
    /// Let it use a secret, by the placeholder in the variable of that name (repeatable)
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
}

impl Access {
    pub fn request(&self, source: &Source) -> Result<CreateRequest> {
        Ok(CreateRequest {
            network: self.network.rules()?,
            volumes: Some(self.volumes.clone()),
            mounts: Some(self.mounts.clone()),
            secrets: Some(self.secrets.clone()),
            ..source.request()
        })
    }
}

/// What a new sandbox may reach.
#[derive(Args)]
pub struct Network {
    /// none, open, or hosts and ranges such as '*.example.com,10.1.0.0/16' (repeatable) [default: none]
    #[arg(long, value_name = "RULES", value_delimiter = ',')]
    network: Vec<String>,
}

impl Network {
    pub fn rules(&self) -> Result<Option<api::Network>> {
        network_rules(&self.network)
    }
}

/// The API's form of the words that a user typed, if any. The monitor judges each rule.
pub fn network_rules(words: &[String]) -> Result<Option<api::Network>> {
    let rules: Vec<_> = words.iter().map(|word| word.trim().to_owned()).collect();
    let is_given = |preset: &&str| rules.iter().any(|rule| rule.eq_ignore_ascii_case(preset));
    match NETWORK_PRESETS.into_iter().find(is_given) {
        None => Ok((!rules.is_empty()).then_some(api::Network::List(rules))),
        Some(preset) if rules.len() == 1 => Ok(Some(api::Network::Word(preset.into()))),
        // In a list it would pass for a host's name.
        Some(preset) => {
            bail!("the network {preset:?} goes with no other rule. In a list, '*' is all of `open`")
        }
    }
}

/// What a new sandbox or snapshot is called, and how long it lives.
#[derive(Args)]
pub struct Identity {
    /// A name to use in place of the id
    #[arg(long)]
    pub name: Option<String>,
    /// Attach a label (repeatable)
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = values::pair)]
    labels: Vec<(String, String)>,
    /// Remove it after this long, such as 90s, 15m or 2h
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    pub ttl: Option<u64>,
}

impl Identity {
    pub fn labels(&self) -> Option<Labels> {
        Some(self.labels.iter().cloned().collect())
    }
}

/// A command, and how to run it.
#[derive(Args)]
pub struct Call {
    /// Kill the command and all that it started after this long
    #[arg(long, value_name = "SECONDS", value_parser = values::milliseconds)]
    timeout: Option<u64>,
    #[command(flatten)]
    pub streams: Streams,
    /// Set an environment variable (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::pair)]
    env: Vec<(String, String)>,
    /// The working directory [default: the sandbox's, the image's, or the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// A name or a uid, with an optional :GROUP [default: the image's, else root]
    #[arg(long)]
    user: Option<String>,
    /// End it if its processes use more memory than this, such as 200M
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    max_memory: Option<u64>,
    /// Slow it to this many CPUs' time, such as 0.5
    #[arg(long, value_name = "N", value_parser = finite)]
    max_cpus: Option<f64>,
    /// End it if it tries to have more processes and threads than this
    #[arg(long, value_name = "N")]
    max_processes: Option<u32>,
    /// End it if it writes more output than this, such as 10M
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    max_output: Option<u64>,
    /// The program and its arguments. No shell reads them. For `run`, by default the image's ENTRYPOINT and CMD
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    argv: Vec<String>,
}

/// Whether and how a command is left running.
#[derive(Args)]
pub struct Background {
    /// Leave it running in the background, and print its id
    #[arg(short, long, conflicts_with = "atomic")]
    pub detach: bool,
    /// A name to use in place of that id
    #[arg(long, requires = "detach")]
    pub name: Option<String>,
    /// Return only once something listens on this port, and fail if the command ends first
    #[arg(long, value_name = "PORT", requires = "detach")]
    pub wait_port: Option<u16>,
}

/// How a command's streams are joined to ours.
#[derive(Args, Clone, Copy)]
pub struct Streams {
    /// Pass stdin to the command
    #[arg(short = 'i', long)]
    pub stdin: bool,
    /// The command has a terminal, which follows ours
    #[arg(short, long)]
    pub tty: bool,
}

impl Call {
    pub fn request(&self) -> ExecRequest {
        let limits = CallLimits {
            memory_mib: self.max_memory,
            cpus: self.max_cpus,
            processes: self.max_processes,
            output_bytes: self.max_output.map(|mib| mib.saturating_mul(1 << 20)),
        };
        ExecRequest {
            argv: Some(self.argv.clone()),
            env: Some(env(&self.env)),
            cwd: self.cwd.clone(),
            user: self.user.clone(),
            timeout_ms: self.timeout,
            limits: Some(limits),
            interactive: Some(self.streams.stdin),
            ..ExecRequest::default()
        }
    }
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

fn env(pairs: &[(String, String)]) -> Env {
    pairs.iter().map(|(name, value)| (name.clone(), Some(value.clone()))).collect()
}
