//! `mcp`. The server itself is in tools/mcp.

use std::path::PathBuf;

use anyhow::Result;
use coppice_mcp::{Host, Start};

use crate::flags::{Settings, Source};
use crate::{copy, forward, monitor, sandbox, up};

pub fn run(
    existing: Option<String>,
    folder: Option<PathBuf>,
    source: Source,
    settings: &Settings,
) -> Result<()> {
    let host = Host::new(folder, copy::upload, copy::download, forward::in_background)?;
    if let Some(name) = existing {
        let id = sandbox::id_of(&mut monitor::connect()?, &name)?;
        return coppice_mcp::serve(Start::Existing(id), host, monitor::connect);
    }
    let start = Start::Create(settings.request(&source)?.into());
    coppice_mcp::serve(start, host, move || up::monitor_for(&source))
}
