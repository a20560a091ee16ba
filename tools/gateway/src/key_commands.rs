//! `coppice key`.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::config::{DEFAULT_TENANT, tenant_name};
use crate::keys::{Key, Keys};

/// Create, list and revoke the gateway's keys
#[derive(Subcommand)]
pub enum Command {
    /// Make a key and print it. It is not shown again
    Create {
        /// Whose sandboxes it opens. The default tenant's are those of this user's own monitor
        #[arg(long, value_name = "NAME", default_value = DEFAULT_TENANT, value_parser = tenant_name)]
        tenant: String,
    },
    /// List the keys, by id
    Ls,
    /// Revoke a key at once, with the tokens that it gave
    Rm {
        /// Its id, or the key itself
        id: String,
    },
}

/// Carries it out, and prints the result.
pub fn run(keys: &Keys, command: Command, as_json: bool) -> Result<()> {
    let (json, text) = match command {
        Command::Create { tenant } => {
            let (key, text) = keys.create(&tenant).context("cannot store the key")?;
            let mut json = describe(&key);
            json["key"] = text.as_str().into();
            (json, text + "\n")
        }
        Command::Ls => {
            let all = keys.list().context("cannot list the keys")?;
            let row =
                |id: &str, created: &str, tenant: &str| format!("{id:14}{created:22}{tenant}\n");
            let rows: String =
                all.iter().map(|key| row(&key.id, &key.created, &key.tenant)).collect();
            let json = json!({"keys": all.iter().map(describe).collect::<Value>()});
            (json, row("ID", "CREATED", "TENANT") + &rows)
        }
        Command::Rm { id } => {
            let id = keys.check(&id).map_or(id, |key| key.id);
            match keys.revoke(&id) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    bail!("there is no such key: `coppice key ls` has their ids")
                }
                revoked => revoked.context("cannot revoke the key")?,
            }
            (json!({"revoked": id}), String::new())
        }
    };
    let text = if as_json { format!("{json}\n") } else { text };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn describe(key: &Key) -> Value {
    json!({"id": key.id, "tenant": key.tenant, "created": key.created})
}
