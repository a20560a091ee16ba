//! The route of a tool, whose body is the tool's input as it is.

use coppice_vmm::{Halt, ToolCall};
use serde_json::json;

use super::calls::Encoding;
use super::{Api, Request, Result, bad, json};

/// The sandbox and the tool, if it is this route.
pub fn target_of(request: &Request) -> Option<(&str, &str)> {
    match request.path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["v1", "sandboxes", id, "tools", name] if request.method == "POST" => Some((id, name)),
        _ => None,
    }
}

impl Api {
    pub(super) fn tool(
        &self,
        (id, name): (&str, &str),
        (input, query): (&[u8], &str),
        hung_up: &dyn Fn() -> bool,
    ) -> Result {
        let (mut call, mut encoding) = (ToolCall::new(name, input), Encoding::Utf8);
        for pair in query.split('&') {
            match pair {
                "" | "fork=false" | "encoding=utf8" => {}
                "fork=true" => call.fork = true,
                "encoding=base64" => encoding = Encoding::Base64,
                _ => {
                    let known = "fork=true and encoding=base64";
                    return Err(bad(format_args!("the query takes {known}, not {pair:?}")));
                }
            }
        }
        let outcome = self.tools.call(&self.tenant.sandbox(id)?, call, hung_up)?;
        let (halted, message) = outcome.halted.unzip();
        json(&json!({
            "tier": outcome.tier,
            "exit_code": outcome.exit_code,
            "stdout": encoding.encode(&outcome.stdout),
            "stderr": encoding.encode(&outcome.stderr),
            "halted": halted,
            "message": message,
            "timed_out": halted == Some(Halt::Timeout),
            "rolled_back": outcome.rolled_back,
        }))
    }
}
