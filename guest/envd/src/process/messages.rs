//! The requests of the process service. As in all of protobuf's JSON, a default is left out.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::environment::Variables;
use crate::error::{Result, invalid};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Terminal>,
    pub tag: Option<String>,
    /// Whether its input stays open, as it does by default.
    pub stdin: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Variables,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Terminal {
    pub size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Size {
    pub rows: u16,
    pub cols: u16,
}

/// Any request about a process that runs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Control {
    pub process: Selector,
    pub pty: Option<Terminal>,
    pub input: Input,
    pub signal: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Selector {
    pub pid: Option<u32>,
    pub tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

/// One message of a stream of input. With neither field it only keeps the stream alive.
#[derive(Deserialize)]
pub struct StreamedInput {
    pub start: Option<Control>,
    pub data: Option<Control>,
}

impl Input {
    pub fn decode(self) -> Result<Vec<u8>> {
        BASE64_STANDARD.decode(self.stdin.or(self.pty).unwrap_or_default()).map_err(invalid)
    }
}
