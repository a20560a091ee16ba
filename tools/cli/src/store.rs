//! `df`, `check` and `backup`: the store as a whole.

use std::path::{self, Path};
use std::process::ExitCode;

use anyhow::{Context, Result};
use coppice_api::routes::{self, Empty};
use coppice_api::{BackupRequest, StoreDamage};
use serde_json::json;

use crate::monitor;
use crate::output::{Output, escape, table, with_progress};
use crate::values::size;

pub fn usage(out: Output) -> Result<()> {
    let usage = monitor::connect_or_start(None)?.call(routes::STORE_USAGE.at([]), &())?;
    let row = |what: &str, count: Option<usize>, bytes, budget: Option<u64>| {
        let count = count.map_or("-".into(), |count| count.to_string());
        [what.into(), count, size(bytes), budget.map_or("-".into(), size)]
    };
    let rows = [
        ["WHAT", "COUNT", "SIZE", "BUDGET"].map(String::from),
        row("layers", Some(usage.layers), usage.layer_bytes, Some(usage.max_layer_bytes)),
        row("disk images", Some(usage.bases), usage.base_bytes, None),
        row("volumes and mounts", None, usage.data_bytes, None),
        row("golden snapshots", None, usage.golden_bytes, None),
        row("memory", None, usage.memory_bytes, Some(usage.max_memory_bytes)),
    ];
    out.result(&usage, table(&rows))
}

/// Fails if anything is damaged.
pub fn check(out: Output) -> Result<ExitCode> {
    let mut client = monitor::connect_or_start(None)?;
    let ask = || client.call(routes::CHECK_STORE.at([]), &Empty {});
    let check = with_progress("reading the whole store", ask)?;
    let verdict = match check.damage.len() {
        0 => "nothing is damaged".into(),
        count => format!("{count} damaged"),
    };
    let summary = format!("{} layers and {} records: {verdict}", check.layers, check.records);
    out.result(&check, check.damage.iter().flat_map(describe).chain([summary]))?;
    Ok(u8::from(!check.damage.is_empty()).into())
}

fn describe(damage: &StoreDamage) -> impl Iterator<Item = String> {
    let affected = damage.affects.iter().map(|id| format!("  needed by {}", escape(id.as_bytes())));
    [escape(damage.cause.as_bytes())].into_iter().chain(affected)
}

pub fn back_up(out: Output, folder: &Path) -> Result<()> {
    let path = path::absolute(folder).with_context(|| format!("cannot find {folder:?}"))?;
    let request = BackupRequest { path };
    let mut client = monitor::connect()?;
    with_progress("copying the store", || client.call(routes::BACK_UP.at([]), &request))?;
    out.quiet_result(&json!({"path": request.path}))
}
