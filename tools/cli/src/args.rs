//! The command line. These doc comments are the help text.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use clap_complete::Shell;

use crate::flags::{
    Access, Arrival, Background, Call, Departure, Identity, Remote, Settings, Source, Streams,
};
use crate::{copy, diff, files, forward, image, processes, sandbox, secret, values, volume};

/// Sandboxes for tool calls, with checkpoints, rollbacks and forks.
///
/// A sandbox or a snapshot is named by its id or its name. State lives under $COPPICE_HOME.
/// If $COPPICE_SOCKET is set, it names the monitor to use, and none is ever started. With
/// $COPPICE_URL and $COPPICE_API_KEY, a gateway's is used.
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
    /// Create, list and remove the disks that outlive sandboxes
    Volume {
        #[command(subcommand)]
        command: volume::Command,
    },
    /// Set, list and remove the keys that sandboxes can use and cannot read
    Secret {
        #[command(subcommand)]
        command: secret::Command,
    },
    /// Run a command in a throwaway sandbox, and exit with its status
    Run {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        access: Access,
        #[command(flatten)]
        call: Call,
    },
    /// Create a sandbox and print its id, starting the monitor if none runs
    Up {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        identity: Identity,
        /// Never write it to the store, so that it ends with the monitor
        #[arg(long)]
        ephemeral: bool,
    },
    /// Run a command in a sandbox, and exit with its status
    #[command(mut_arg("argv", |argv| argv.required(true)))]
    Exec {
        /// The sandbox to run it in
        sandbox: String,
        /// Roll the sandbox back if the command fails
        #[arg(long)]
        atomic: bool,
        /// Exit codes besides 0 that --atomic keeps, such as 1 for grep
        #[arg(long, value_name = "CODES", value_delimiter = ',', requires = "atomic")]
        ok_exit_codes: Vec<u8>,
        #[command(flatten)]
        background: Background,
        #[command(flatten)]
        call: Call,
    },
    /// List a sandbox's calls and background processes
    Ps {
        /// The sandbox to look in
        sandbox: String,
    },
    /// Print a background process's output from its start, and exit with its status. Leaving does not end it
    Attach {
        /// The sandbox that it is in
        sandbox: String,
        /// Its id or name
        process: String,
        #[command(flatten)]
        streams: Streams,
    },
    /// Print a background process's output so far. Lines that a rollback has undone start with [undone]
    Logs {
        /// The sandbox that it is in
        sandbox: String,
        /// Its id or name
        process: String,
        /// Go on until it ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Wait until something in a sandbox listens on a TCP port
    Wait {
        /// The sandbox
        sandbox: String,
        /// The guest's port
        port: u16,
        /// Give up at once if this process ends
        #[arg(long)]
        process: Option<String>,
        /// Give up after this long [default: 30]
        #[arg(long, value_name = "SECONDS", value_parser = values::milliseconds)]
        timeout: Option<u64>,
    },
    /// Send a signal to a process and all that it started
    Kill {
        /// The sandbox that it is in
        sandbox: String,
        /// Its id or name
        process: String,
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
        /// PATH or SANDBOX:PATH. If it is a folder or ends with /, the copy goes inside. Missing folders are made
        #[arg(value_name = "DST")]
        destination: PathBuf,
        #[command(flatten)]
        choice: copy::Choice,
    },
    /// List, describe and remove a sandbox's files
    Files {
        #[command(subcommand)]
        command: files::Command,
    },
    /// Show what a sandbox may reach, or change that while it runs
    Network {
        /// The sandbox
        sandbox: String,
        /// none, open, or hosts and ranges such as '*.example.com', example.com:443 and 10.1.0.0/16
        #[arg(value_name = "RULE", value_delimiter = ',')]
        rules: Vec<String>,
        /// Keep what it may reach already
        #[arg(long, requires = "rules")]
        add: bool,
    },
    /// Make ports of a sandbox reachable on this host's loopback, until interrupted
    Forward {
        /// The sandbox, which each connection wakes
        sandbox: String,
        /// The guest's port, by default under the same number here. With 0:PORT, any free one
        #[arg(required = true, value_name = "[HOST_PORT:]PORT", value_parser = forward::ports)]
        ports: Vec<forward::Ports>,
        /// Let every user of this host connect, and not only you and root
        #[arg(long)]
        public: bool,
    },
    /// List what sandboxes and tools were denied, oldest first
    Audit {
        /// Only this sandbox. Give the id of one that was removed
        sandbox: Option<String>,
        /// How many of the latest entries
        #[arg(short = 'n', long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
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
        /// Where to [default: the last checkpoint that it took or was rolled back to]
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
    /// Have a sandbox go on as one of its forks is now, with its own id, name and ports
    Adopt {
        /// The sandbox to change
        sandbox: String,
        /// The fork, which stays as it is
        fork: String,
    },
    /// Change a sandbox's labels or its time to live
    Update(sandbox::Update),
    /// Take a sandbox's VM away until its next call
    Suspend {
        /// The sandbox to suspend
        sandbox: String,
    },
    /// Draw the snapshots, and the sandboxes that stand on them
    Tree,
    /// List the sandboxes
    Ls {
        /// Only those with this label (repeatable)
        #[arg(long = "label", value_name = "KEY[=VALUE]")]
        labels: Vec<String>,
    },
    /// Remove sandboxes or snapshots
    Rm {
        /// What to remove. A sandbox's named and persisted snapshots outlive it
        #[arg(required = true, value_name = "SANDBOX|SNAPSHOT")]
        targets: Vec<String>,
    },
    /// List the files that differ between two snapshots or sandboxes, or give that as a patch
    Diff(diff::Diff),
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
        /// A file that `export` wrote, which may be compressed, or a pipe; `-` for stdin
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
    /// Give a model a sandbox: serve the Model Context Protocol on stdin and stdout
    Mcp {
        /// Work in this sandbox, and leave it behind [default: a throwaway one]
        #[arg(long, conflicts_with_all = ["Source", "env", "cwd", "network"])]
        sandbox: Option<String>,
        /// Let the model copy files from and to this folder of yours, and no other
        #[arg(long)]
        folder: Option<PathBuf>,
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        settings: Settings,
    },
    /// Say how much disk and memory the monitor takes
    Df,
    /// Read the whole store, and name what is damaged
    Check,
    /// Copy every sandbox and snapshot to a new folder, while they run on
    Backup {
        /// It must not exist yet. To restore, put it in the place of the store
        folder: PathBuf,
    },
    /// Start the monitor if none runs, and print its socket
    Serve {
        /// For the monitor, if this starts it
        #[arg(last = true)]
        flags: Vec<OsString>,
    },
    /// Serve sandboxes over the network, to Coppice's clients and to E2B's
    #[command(disable_help_flag = true)]
    Gateway {
        /// Its flags, which `coppice gateway --help` lists
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Create, list and revoke the gateway's keys
    #[command(disable_help_flag = true)]
    Key {
        /// `create [--tenant NAME]`, `ls` or `rm ID`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// List and drain the nodes of a fleet
    #[command(disable_help_flag = true)]
    Node {
        /// `ls`, `drain NAME` or `uncordon NAME`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Write every sandbox and snapshot to the store, and stop the monitor
    Down,
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: Shell,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn flags_after_the_separator_belong_to_the_command() {
        let words = "coppice exec box --atomic -e A=b=c -- ls --json -i -- x".split(' ');
        let cli = Cli::try_parse_from(words).unwrap();
        let Command::Exec { atomic, call, .. } = cli.command else { panic!("not exec") };
        assert!(atomic && !cli.json && !call.streams.stdin);
        assert_eq!(call.request().argv.unwrap(), ["ls", "--json", "-i", "--", "x"]);
        assert_eq!(call.request().env.unwrap(), [("A".into(), Some("b=c".into()))].into());
    }
}
