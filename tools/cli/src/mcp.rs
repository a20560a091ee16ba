//! `mcp`. The server itself is in tools/mcp.

use anyhow::Result;
use coppice_mcp::Start;

use crate::flags::{Settings, Source};
use crate::{monitor, sandbox};

pub fn run(existing: Option<String>, source: Source, settings: &Settings) -> Result<()> {
    if let Some(name) = existing {
        let id = sandbox::id_of(&mut monitor::connect()?, &name)?;
        return coppice_mcp::serve(Start::Existing(id), monitor::connect);
    }
    let start = Start::Create(settings.request(&source)?.into());
    coppice_mcp::serve(start, move || sandbox::monitor_for(&source))
}
