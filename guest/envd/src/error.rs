//! Why a request failed, in the Connect protocol's terms.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use http::StatusCode;
use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    Unauthenticated,
    NotFound,
    AlreadyExists,
    DeadlineExceeded,
    /// The disk is full.
    #[serde(rename = "internal")]
    NoSpace,
    Internal,
}

impl Code {
    pub fn because(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidArgument => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::AlreadyExists => StatusCode::CONFLICT,
            Self::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Self::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl Error {
    /// Says what was being done.
    pub fn context(self, doing: impl Display) -> Self {
        self.code.because(format_args!("{doing}: {}", self.message))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::NoSpace,
            ErrorKind::InvalidInput
            | ErrorKind::InvalidData
            | ErrorKind::InvalidFilename
            | ErrorKind::IsADirectory
            | ErrorKind::NotADirectory
            | ErrorKind::DirectoryNotEmpty => Code::InvalidArgument,
            _ => Code::Internal,
        };
        code.because(error)
    }
}

pub fn invalid(why: impl Display) -> Error {
    Code::InvalidArgument.because(why)
}

/// For `map_err`: `action` failed on a path.
pub fn cannot(action: &str, path: &std::path::Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::from(error).context(format_args!("cannot {action} {path:?}"))
}
