//! The command line. These doc comments are the help text.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use serde_json::{Value, json};

use crate::{image, processes, values};

/// Sandboxes for tool calls, with checkpoints, rollbacks and forks.
///
/// A sandbox or a snapshot is named by its id or its name. State lives under $COPPICE_HOME.
/// If $COPPICE_SOCKET is set, it names the monitor to use, and none is ever started.
#[derive(Parser)]
#[command(name = "coppice", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Say what this host lacks, and how to get it
    Doctor,
    /// Pull, import, build, list and remove the images that sandboxes start from
    Image {
        #[command(subcommand)]
        command: image::Command,
    },
    /// Run a command in a throwaway sandbox, and exit with its status
    Run {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        call: Call,
    },
    /// Create a sandbox and print its id, starting the monitor if none runs
    Up {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        identity: Identity,
    },
    /// Run a command in a sandbox, and exit with its status
    Exec {
        /// The sandbox to run it in
        sandbox: String,
        /// Roll the sandbox back if the command fails
        #[arg(long)]
        atomic: bool,
        /// Leave it running in the background, and print its id
        #[arg(short, long, conflicts_with = "atomic")]
        detach: bool,
        #[command(flatten)]
        call: Call,
    },
    /// List a sandbox's calls and background processes
    Ps {
        /// The sandbox to look in
        sandbox: String,
    },
    /// Follow a background process, and exit with its status. Leaving does not end it
    Attach {
        /// The sandbox that it is in
        sandbox: String,
        /// Its id, from `exec --detach` or `ps`
        process: u64,
        #[command(flatten)]
        streams: Streams,
    },
    /// Send a signal to a process and all that it started
    Kill {
        /// The sandbox that it is in
        sandbox: String,
        /// Its id, from `exec --detach` or `ps`
        process: u64,
        /// The signal's name or number
        #[arg(short, long, default_value = "TERM", value_parser = processes::signal)]
        signal: u8,
    },
    /// Call a tool of the policy with stdin as its input, and exit with its status
    Tool {
        /// The sandbox to call it in
        sandbox: String,
        /// Its name in the policy, such as json or regex
        name: String,
        /// Call it in a throwaway fork, so that nothing it does is kept
        #[arg(long)]
        fork: bool,
    },
    /// Copy a file or folder into or out of a sandbox, with its modes
    Cp {
        /// PATH or SANDBOX:PATH. With /. at its end, what the folder holds
        #[arg(value_name = "SRC")]
        source: PathBuf,
        /// PATH or SANDBOX:PATH. If it is a folder, the copy goes inside
        #[arg(value_name = "DST")]
        destination: PathBuf,
    },
    /// Save a sandbox's memory and disk as a snapshot, and print its id
    Checkpoint {
        /// The sandbox to save
        sandbox: String,
        /// Return once the snapshot is in the store, where it stays until it is removed
        #[arg(long)]
        persist: bool,
        #[command(flatten)]
        identity: Identity,
    },
    /// Move a sandbox to a snapshot, in place
    Rollback {
        /// The sandbox to move
        sandbox: String,
        /// Where to [default: the snapshot that it stands on]
        snapshot: Option<String>,
    },
    /// Copy a sandbox as it is now, and print each copy's id
    Fork {
        /// The sandbox to copy
        sandbox: String,
        /// How many copies
        #[arg(short = 'n', long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        count: u32,
        /// Leave the copies suspended until their first call
        #[arg(long)]
        suspended: bool,
        #[command(flatten)]
        identity: Identity,
    },
    /// Take a sandbox's VM away until its next call
    Suspend {
        /// The sandbox to suspend
        sandbox: String,
    },
    /// Draw the snapshots, and the sandboxes that stand on them
    Tree,
    /// List the sandboxes
    Ls,
    /// Remove sandboxes or snapshots
    Rm {
        /// What to remove. A sandbox's named and persisted snapshots outlive it
        #[arg(required = true, value_name = "SANDBOX|SNAPSHOT")]
        targets: Vec<String>,
    },
    /// List the files that differ between two snapshots
    Diff {
        /// The snapshot to compare from
        from: String,
        /// The snapshot to compare to
        to: String,
    },
    /// Check that every change to a sandbox's memory and disk was tracked
    Verify {
        /// The sandbox to check
        sandbox: String,
    },
    /// Write a snapshot, with all that it needs, to one file
    Export {
        #[command(flatten)]
        departure: Departure,
        /// The file to create or replace
        file: PathBuf,
    },
    /// Add an exported snapshot to the store, and print its id
    Import {
        /// A file that `export` wrote
        file: PathBuf,
        #[command(flatten)]
        arrival: Arrival,
    },
    /// Send a snapshot to an OCI registry, leaving out the layers that it has
    Push {
        #[command(flatten)]
        departure: Departure,
        #[command(flatten)]
        remote: Remote,
    },
    /// Fetch a snapshot from an OCI registry into the store, and print its id
    Pull {
        #[command(flatten)]
        remote: Remote,
        #[command(flatten)]
        arrival: Arrival,
    },
    /// Write every sandbox and snapshot to the store, and stop the monitor
    Down,
}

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
    /// The image to start from [default: default]
    #[arg(long)]
    pub image: Option<String>,
    /// The snapshot to start from
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["image", "cpus", "memory"])]
    pub from: Option<String>,
    /// How many vCPUs [default: the image's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// How much RAM, such as 512M or 2G [default: the image's]
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    memory: Option<u64>,
}

impl Source {
    /// The image, unless the source is a snapshot.
    pub fn image(&self) -> Option<&str> {
        self.from.is_none().then(|| self.image.as_deref().unwrap_or("default"))
    }

    pub fn add_to(&self, body: &mut Value) {
        body["image"] = json!(self.image);
        body["snapshot"] = json!(self.from);
        body["vcpus"] = json!(self.cpus);
        body["memory_mib"] = json!(self.memory);
    }
}

/// What a new sandbox or snapshot is called, and how long it lives.
#[derive(Args)]
pub struct Identity {
    /// A name to use in place of the id
    #[arg(long)]
    name: Option<String>,
    /// Attach a label (repeatable)
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = values::pair)]
    labels: Vec<(String, String)>,
    /// Remove it after this long, such as 90s, 15m or 2h
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    ttl: Option<u64>,
}

impl Identity {
    pub fn body(&self) -> Value {
        json!({"name": self.name, "labels": object(&self.labels), "ttl_ms": self.ttl})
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
    /// The working directory [default: the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// A name or a uid, with an optional :GROUP [default: root]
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
    /// The program and its arguments. No shell reads them
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    argv: Vec<String>,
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
    pub fn body(&self) -> Value {
        json!({
            "argv": self.argv,
            "env": object(&self.env),
            "cwd": self.cwd,
            "user": self.user,
            "timeout_ms": self.timeout,
            "limits": {
                "memory_mib": self.max_memory,
                "cpus": self.max_cpus,
                "processes": self.max_processes,
                "output_bytes": self.max_output.map(|mib| mib.saturating_mul(1 << 20)),
            },
        })
    }
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

fn object(pairs: &[(String, String)]) -> BTreeMap<&String, &String> {
    pairs.iter().map(|(key, value)| (key, value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_after_the_separator_belong_to_the_command() {
        let words = "coppice exec box --atomic -e A=b=c -- ls --json -i -- x".split(' ');
        let cli = Cli::try_parse_from(words).unwrap();
        let Command::Exec { atomic, call, .. } = cli.command else { panic!("not exec") };
        assert!(atomic && !cli.json && !call.streams.stdin);
        assert_eq!(call.body()["argv"], json!(["ls", "--json", "-i", "--", "x"]));
        assert_eq!(call.body()["env"], json!({"A": "b=c"}));
    }
}
