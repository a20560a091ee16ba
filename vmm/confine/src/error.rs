//! Why a process could not be confined.

/// A step of confinement that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}")]
pub struct Error {
    action: &'static str,
    source: Box<dyn std::error::Error + Send + Sync>,
}

/// For `map_err`: names the step.
pub(crate) fn failed<E>(action: &'static str) -> impl FnOnce(E) -> Error
where
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    move |source| Error { action, source: source.into() }
}
