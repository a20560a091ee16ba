//! `audit`: the monitor's log of denials, and of secrets' uses.

use anyhow::Result;
use coppice_api::{AuditEntry, AuditQuery, routes};

use crate::output::{Output, escape, table};
use crate::{monitor, sandbox, values};

pub fn run(out: Output, name: Option<String>, limit: u32) -> Result<()> {
    // The log outlives every sandbox, so an empty store does not mean that there is none.
    let mut client = monitor::connect_or_start(None)?;
    let find = |name: String| match sandbox::id_of(&mut client, &name) {
        Err(_) if name.starts_with("sb-") => Ok(name),
        found => found,
    };
    let query = AuditQuery { sandbox: name.map(find).transpose()?, limit: Some(limit as usize) };
    let reply = client.call(routes::READ_AUDIT.at([]).with_query(&query), &())?;
    let mut rows = vec![["TIME", "SANDBOX", "NAME", "TOOL", "DENIED", "TARGET"].map(String::from)];
    rows.extend(reply.entries.iter().map(row));
    out.result(&reply, table(&rows))
}

fn row(entry: &AuditEntry) -> [String; 6] {
    let text = |text: Option<&String>| text.map_or("-".into(), |text| escape(text.as_bytes()));
    [
        values::time(entry.time_ms),
        entry.sandbox.to_string(),
        text(entry.sandbox_name.as_ref()),
        text(entry.tool.as_ref()),
        text(entry.denied.as_ref()),
        match &entry.secret {
            Some(secret) => text(Some(&format!("{} was sent the secret {secret}", entry.target))),
            None => text(Some(&entry.target)),
        },
    ]
}
