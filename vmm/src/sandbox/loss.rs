//! What a sandbox's next caller is told, when a crash has taken it back to an earlier state.

use std::time::{Duration, SystemTime};

use coppice_api::{Error, ErrorKind};
use coppice_store::ToldLoss;

/// The last that RFC 3339 can show.
const LATEST_MS: u64 = 253_402_300_799_999;

pub(super) struct Loss {
    pub cause: String,
    /// The time of the state that it has.
    state_time: Option<SystemTime>,
}

impl Loss {
    pub fn of_monitor(written_ms: Option<u64>) -> Self {
        let cause = "the monitor ended before it had stored this sandbox's latest work".into();
        ToldLoss { cause, state_ms: written_ms }.into()
    }

    pub fn of_worker(reason: &str, state_time: SystemTime) -> Self {
        let cause = format!("this sandbox's latest work was lost when {reason}");
        Self { cause, state_time: Some(state_time) }
    }
}

impl From<ToldLoss> for Loss {
    fn from(ToldLoss { cause, state_ms }: ToldLoss) -> Self {
        let time = |ms: u64| SystemTime::UNIX_EPOCH + Duration::from_millis(ms.min(LATEST_MS));
        Self { cause, state_time: state_ms.map(time) }
    }
}

impl From<&Loss> for ToldLoss {
    fn from(loss: &Loss) -> Self {
        let since = loss.state_time.and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self { cause: loss.cause.clone(), state_ms: since.map(|since| since.as_millis() as u64) }
    }
}

impl From<Loss> for Error {
    fn from(Loss { cause, state_time }: Loss) -> Self {
        let when = match state_time {
            Some(time) => format!("at {}", humantime::format_rfc3339_millis(time)),
            None => "when it was last suspended".into(),
        };
        ErrorKind::StateLost.because(format_args!(
            "{cause}, so the sandbox is as it was {when}. This request was not carried out: check \
             what is there, and repeat what is missing"
        ))
    }
}
