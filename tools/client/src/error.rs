//! Why a request failed.

use std::io;

use coppice_api::ErrorKind;
use serde_json::Value;

use crate::endpoint::Endpoint;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The monitor answered with an error.
    #[error("{fault_message}")]
    Api {
        /// The HTTP status.
        status: u16,
        /// Such as `not_found`. Empty from Firecracker, which has no codes.
        code: String,
        /// The cause, in words.
        fault_message: String,
    },
    /// A name is empty, and so would lead to another route.
    #[error("the {0}'s name is empty")]
    EmptyName(&'static str),
    /// Nothing accepted the connection.
    #[error("cannot connect to {endpoint}: {cause}")]
    Connect {
        /// The control socket or the gateway.
        endpoint: Endpoint,
        /// What the system said.
        cause: io::Error,
    },
    /// The connection broke, timed out, or carried something else than HTTP and JSON.
    #[error("no reply from {endpoint}: {cause}")]
    Transport {
        /// The control socket or the gateway.
        endpoint: Endpoint,
        /// What went wrong.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn api(status: u16, body: &[u8]) -> Self {
        let fault: Value = serde_json::from_slice(body).unwrap_or_default();
        Self::Api {
            status,
            code: fault["code"].as_str().unwrap_or_default().into(),
            fault_message: match fault["fault_message"].as_str() {
                Some(message) => message.into(),
                None => format!("HTTP {status}: {}", String::from_utf8_lossy(body)),
            },
        }
    }

    /// Whether the monitor answered with this kind of error.
    pub fn is(&self, kind: ErrorKind) -> bool {
        self.code().is_some_and(|code| serde_json::json!(kind) == code)
    }

    /// The monitor's code for the error, if it answered.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Api { code, .. } => Some(code),
            _ => None,
        }
    }
}
