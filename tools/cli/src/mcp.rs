//! `mcp`. The server itself is in tools/mcp.

use anyhow::Result;
use coppice_mcp::Start;
use serde_json::json;

use crate::args::{Settings, Source};
use crate::{monitor, sandbox};

pub fn run(existing: Option<String>, source: Source, settings: &Settings) -> Result<()> {
    if let Some(name) = existing {
        let described = sandbox::describe(&mut monitor::connect()?, &name)?;
        let id = sandbox::field(&described, "id")?.into();
        return coppice_mcp::serve(Start::Existing(id), monitor::connect);
    }
    let mut body = json!({});
    source.add_to(&mut body);
    settings.add_to(&mut body)?;
    coppice_mcp::serve(Start::Create(body), move || sandbox::monitor_for(&source))
}
