//! `secret`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use coppice_api::{SecretRequest, routes};
use serde_json::json;

use crate::monitor;
use crate::output::{Output, table};

/// More than the monitor takes, so that it is the one to say so.
const LONGEST_INPUT: u64 = 64 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Create or replace a secret, with stdin as its value
    Set {
        /// Its name, and that of the variable which holds its placeholder in a sandbox
        name: String,
        /// Where it may be sent, such as api.example.com or '*.example.com:443' (repeatable)
        #[arg(long = "host", value_name = "HOST", value_delimiter = ',', required = true)]
        hosts: Vec<String>,
        /// The certificates, in PEM, that those hosts' must lead to [default: this host's]
        #[arg(long, value_name = "FILE")]
        ca: Option<PathBuf>,
    },
    /// List the secrets, without their values
    Ls,
    /// Delete a secret. Its sandboxes can use it no more
    Rm {
        /// Its name
        name: String,
    },
}

pub fn run(out: Output, command: Command) -> Result<()> {
    let mut client = monitor::connect_or_start(None)?;
    match command {
        Command::Set { name, hosts, ca } => {
            let read = |path: PathBuf| {
                let text = std::fs::File::open(&path).and_then(read_text);
                text.with_context(|| format!("cannot read {path:?}"))
            };
            let ca = ca.map(read).transpose()?;
            let value = read_value().context("cannot read the value")?;
            let request = SecretRequest { value, hosts, ca };
            out.quiet_result(&client.call(routes::SET_SECRET.at([&name]), &request)?)
        }
        Command::Ls => {
            let reply = client.call(routes::LIST_SECRETS.at([]), &())?;
            let mut rows = vec![["NAME", "HOSTS"].map(String::from)];
            rows.extend(reply.secrets.iter().map(|it| [it.name.clone(), it.hosts.join(",")]));
            out.result(&reply, table(&rows))
        }
        Command::Rm { name } => {
            client.call(routes::DELETE_SECRET.at([&name]), &())?;
            out.quiet_result(&json!({"removed": [name]}))
        }
    }
}

fn read_value() -> io::Result<String> {
    if !io::stdin().is_terminal() {
        return read_text(io::stdin());
    }
    let terminal = console::Term::stderr();
    terminal.write_str("Value: ")?;
    terminal.read_secure_line()
}

fn read_text(from: impl Read) -> io::Result<String> {
    io::read_to_string(from.take(LONGEST_INPUT))
}
