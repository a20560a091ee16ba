//! The one error of the monitor's crates, and its form on the wire.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The result of anything that the monitor does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Source = Box<dyn std::error::Error + Send + Sync>;

/// Why a request was not carried out. Unless the message says otherwise, nothing has changed.
///
/// The message is complete, since it is all that a client gets. The source is for programs.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Source>,
}

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request, or a file that it names, is wrong.
    BadRequest,
    /// From a gateway: the key is missing, wrong or revoked.
    Unauthorized,
    /// From a gateway: no key allows that, or this tenant's does not.
    Forbidden,
    /// From a gateway: the tenant's monitor is not there, or has ended under the request.
    Unavailable,
    /// There is no such sandbox, snapshot or image.
    NotFound,
    /// The name is taken.
    Conflict,
    /// The sandbox cannot do that as it is now.
    WrongState,
    /// The sandbox was rolled back under the call, whose effects are gone.
    InterruptedByRollback,
    /// A crash has taken the sandbox back to an earlier state. It says so once, and then goes on.
    StateLost,
    /// The caller gave up. An atomic call has been rolled back.
    Cancelled,
    /// One of the tenant's limits is reached.
    OverBudget,
    /// The guest did not start, or did not keep to the protocol.
    GuestFailed,
    /// The host lacks something, or refused it.
    #[serde(rename = "internal")]
    Host,
}

/// The body of a refusal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct Fault {
    /// The cause, in words.
    pub fault_message: String,
    /// What can be done about it.
    pub code: ErrorKind,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: shorten(message.to_string()), source: None }
    }

    /// An error of this kind that says what `source` says.
    pub fn caused_by(self, source: impl Into<Source>) -> Error {
        let source = source.into();
        Error { kind: self, message: shorten(source.to_string()), source: Some(source) }
    }

    /// Whose fault it is that a file or socket which a request names cannot be used.
    pub fn blame(cause: &std::io::Error) -> Self {
        use libc::{EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC};
        match cause.raw_os_error() {
            Some(EMFILE | ENFILE | ENOMEM | ENOSPC | EDQUOT | EIO) => Self::Host,
            _ => Self::BadRequest,
        }
    }

    /// The status of a reply under `/v1`.
    pub fn http_status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::Conflict
            | Self::WrongState
            | Self::InterruptedByRollback
            | Self::StateLost
            | Self::Cancelled => 409,
            Self::OverBudget => 429,
            Self::Host => 500,
            Self::GuestFailed => 502,
            Self::Unavailable => 503,
        }
    }
}

impl Error {
    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says what was being done.
    pub fn context(self, doing: impl Display) -> Self {
        Self { message: shorten(format!("{doing}: {}", self.message)), ..self }
    }

    /// There is no such `thing`.
    pub fn missing(thing: &str, id_or_name: &str) -> Self {
        ErrorKind::NotFound.because(format_args!("there is no {thing} {id_or_name:?}"))
    }

    /// The sandbox's guest has ended.
    pub fn stopped(reason: &str) -> Self {
        ErrorKind::WrongState
            .because(format_args!("the sandbox has stopped ({reason}); roll it back or delete it"))
    }

    /// The caller no longer waits.
    pub fn cancelled() -> Self {
        ErrorKind::Cancelled.because("the caller gave up")
    }

    /// The sandbox is gone.
    pub fn deleted() -> Self {
        ErrorKind::NotFound.because("the sandbox has been deleted")
    }

    /// The sandbox was rolled back under the call.
    pub fn interrupted() -> Self {
        ErrorKind::InterruptedByRollback.because("the call was interrupted by rollback")
    }
}

impl From<&Error> for Fault {
    fn from(error: &Error) -> Self {
        Self { fault_message: error.message.clone(), code: error.kind }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.code.because(fault.fault_message)
    }
}

/// For `map_err`: the host refused to do `action`.
pub fn host<E: Into<Source>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| ErrorKind::Host.caused_by(cause).context(format_args!("cannot {action}"))
}

/// The request is wrong.
pub fn bad_request(why: impl Display) -> Error {
    ErrorKind::BadRequest.because(why)
}

/// A message may quote what a client or a guest sent. If that is long, it loses its middle.
fn shorten(message: String) -> String {
    const KEPT: usize = 700;
    if message.len() <= 2 * KEPT {
        return message;
    }
    let head = &message[..message.floor_char_boundary(KEPT)];
    let tail = &message[message.ceil_char_boundary(message.len() - KEPT)..];
    format!("{head}…{tail}")
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn an_error_keeps_its_source_through_every_context() {
        let error = host("write")(io::Error::from_raw_os_error(libc::ENOSPC)).context("sn-1");
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.raw_os_error(), Some(libc::ENOSPC));
        assert_eq!(error.to_string(), format!("sn-1: cannot write: {source}"));
    }
}
