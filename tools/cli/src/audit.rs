//! `audit`: the monitor's log of denials.

use anyhow::Result;
use coppice_client::segment;
use serde_json::Value;

use crate::output::{Output, escape, table};
use crate::{monitor, sandbox, values};

pub fn run(out: Output, name: Option<String>, limit: u32) -> Result<()> {
    // The log outlives every sandbox, so an empty store does not mean that there is none.
    let mut client = monitor::connect_or_start(None)?;
    let mut route = format!("/v1/audit?limit={limit}");
    if let Some(name) = name {
        let id = match sandbox::describe(&mut client, &name) {
            Ok(described) => sandbox::field(&described, "id")?.to_owned(),
            Err(_) if name.starts_with("sb-") => name,
            Err(error) => return Err(error),
        };
        route += &format!("&sandbox={}", segment(&id));
    }
    let reply = client.get(&route)?;
    let mut rows = vec![["TIME", "SANDBOX", "NAME", "TOOL", "DENIED", "TARGET"].map(String::from)];
    rows.extend(reply["entries"].as_array().into_iter().flatten().map(row));
    out.result(&reply, table(&rows))
}

fn row(entry: &Value) -> [String; 6] {
    let text = |name| entry[name].as_str().map_or("-".into(), |text| escape(text.as_bytes()));
    let time = entry["time_ms"].as_u64().map_or("-".into(), values::time);
    [time, text("sandbox"), text("sandbox_name"), text("tool"), text("denied"), text("target")]
}
