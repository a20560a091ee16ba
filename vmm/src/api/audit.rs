//! The route of the audit log.

use percent_encoding::percent_decode_str;
use serde_json::json;

use super::{Api, Result, bad, json};

const DEFAULT_LIMIT: usize = 1000;

impl Api {
    pub(super) fn audit(&self, query: &str) -> Result {
        let (mut sandbox, mut limit) = (None, DEFAULT_LIMIT);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sandbox", id)) => sandbox = Some(percent_decode_str(id).decode_utf8_lossy()),
                Some(("limit", text)) => {
                    let wrong =
                        |_| bad(format_args!("the limit is a number of lines, not {text:?}"));
                    limit = text.parse().map_err(wrong)?;
                }
                _ => {
                    return Err(bad(format_args!(
                        "the query takes sandbox and limit, not {pair:?}"
                    )));
                }
            }
        }
        json(&json!({"entries": self.tenant.audit(sandbox.as_deref(), limit)?}))
    }
}
