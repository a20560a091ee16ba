//! The one error that the library returns. Inner modules have their own, which convert to it.

/// Why a request was not carried out. Unless the message says otherwise, nothing has changed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request, or a file that it names, is wrong.
    BadRequest,
    /// There is no such sandbox, snapshot or image.
    NotFound,
    /// The name is taken.
    Conflict,
    /// The sandbox cannot do that as it is now.
    WrongState,
    /// The sandbox was rolled back under the call, whose effects are gone.
    InterruptedByRollback,
    /// The caller gave up. An atomic call has been rolled back.
    Cancelled,
    /// One of the tenant's [`Limits`](crate::Limits) is reached.
    OverBudget,
    /// The guest did not start, or did not keep to the protocol.
    GuestFailed,
    /// The host lacks something, or refused it.
    Host,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn because(self, message: impl ToString) -> Error {
        Error { kind: self, message: shorten(message.to_string()) }
    }

    /// Whose fault it is that a file or socket which a request names cannot be used.
    pub(crate) fn blame(cause: &std::io::Error) -> Self {
        use libc::{EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC};
        match cause.raw_os_error() {
            Some(EMFILE | ENFILE | ENOMEM | ENOSPC | EDQUOT | EIO) => Self::Host,
            _ => Self::BadRequest,
        }
    }
}

impl Error {
    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says what was being done.
    pub(crate) fn context(self, doing: impl std::fmt::Display) -> Self {
        self.kind.because(format_args!("{doing}: {}", self.message))
    }
}

pub(crate) fn stopped(reason: &str) -> Error {
    ErrorKind::WrongState
        .because(format_args!("the sandbox has stopped ({reason}); roll it back or delete it"))
}

pub(crate) fn cancelled() -> Error {
    ErrorKind::Cancelled.because("the caller gave up")
}

pub(crate) fn deleted() -> Error {
    ErrorKind::NotFound.because("the sandbox has been deleted")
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

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// For `map_err`: the host refused to do `action`.
pub(crate) fn host<E: std::fmt::Display>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| ErrorKind::Host.because(format_args!("cannot {action}: {cause}"))
}

impl From<coppice_snapshot::Error> for Error {
    fn from(error: coppice_snapshot::Error) -> Self {
        use coppice_snapshot::Error::{
            Allocate, BaseChanged, Damaged, File, Full, Invalid, Paging,
        };
        match &error {
            Full { .. } => ErrorKind::OverBudget,
            BaseChanged { .. } => ErrorKind::WrongState,
            File { cause, .. } => ErrorKind::blame(cause),
            Invalid { .. } => ErrorKind::BadRequest,
            Allocate(_) | Damaged { .. } | Paging(_) => ErrorKind::Host,
        }
        .because(error)
    }
}

impl From<coppice_devices::Error> for Error {
    fn from(error: coppice_devices::Error) -> Self {
        match error {
            coppice_devices::Error::Watch(_) => ErrorKind::Host,
            _ => ErrorKind::BadRequest,
        }
        .because(error)
    }
}

impl From<crate::kvm::Error> for Error {
    fn from(error: crate::kvm::Error) -> Self {
        match error {
            crate::kvm::Error::Incompatible(_) | crate::kvm::Error::Template(_) => {
                ErrorKind::BadRequest
            }
            _ => ErrorKind::Host,
        }
        .because(error)
    }
}
