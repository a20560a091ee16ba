//! The Connect protocol's streams, with its JSON codec.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::body::{self, Incoming, MAX_MESSAGE, Response};
use crate::error::{Code, Result, invalid};

const CONTENT_TYPE: &str = "application/connect+json";
/// The flag of a stream's last message.
const END: u8 = 2;
const USUAL_KEEPALIVE: Duration = Duration::from_secs(50);

/// A stream ends well when its last sender has gone, and otherwise with its first error.
pub type Sender = mpsc::Sender<Result<Value>>;
pub type Receiver = mpsc::Receiver<Result<Value>>;

/// The messages of a streaming request.
pub struct Messages(FramedRead<Box<dyn AsyncRead + Send + Unpin>, LengthDelimitedCodec>);

/// What a request's headers say about its stream.
#[derive(Clone, Copy)]
pub struct Timing {
    pub deadline: Option<Instant>,
    keepalive: Duration,
}

impl Messages {
    pub fn new(body: Incoming) -> Self {
        let mut codec = LengthDelimitedCodec::builder();
        codec.length_field_offset(1).max_frame_length(MAX_MESSAGE);
        Self(codec.new_read(Box::new(body::reader(body))))
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.0.next().await.map(|message| body::parse(&message?)).transpose()
    }

    pub async fn first<T: DeserializeOwned>(body: Incoming) -> Result<T> {
        Self::new(body).next().await?.ok_or_else(|| invalid("the request has no message"))
    }
}

impl Timing {
    pub fn of(headers: &HeaderMap) -> Self {
        let number = |name| headers.get(name)?.to_str().ok()?.parse().ok().filter(|&it| it > 0);
        let limit = number("connect-timeout-ms").map(Duration::from_millis);
        Self {
            deadline: limit.and_then(|limit| Instant::now().checked_add(limit)),
            keepalive: number("keepalive-ping-interval")
                .map_or(USUAL_KEEPALIVE, Duration::from_secs),
        }
    }
}

/// Awaits `work`, but not beyond the deadline.
pub async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Result<T> {
    let Some(deadline) = deadline else { return Ok(work.await) };
    let outcome = timeout_at(deadline, work).await;
    outcome.map_err(|_| Code::DeadlineExceeded.because("the request's time limit has passed"))
}

pub fn channel() -> (Sender, Receiver) {
    mpsc::channel(4)
}

/// A reply of these messages, with `keepalive` whenever there has been none for a while.
pub fn reply(opened: Result<Receiver>, timing: Timing, keepalive: Value) -> Response {
    let messages = match opened {
        Ok(messages) => messages,
        Err(error) => return body::whole(CONTENT_TYPE, envelope(END, &json!({"error": error}))),
    };
    let envelopes = stream::unfold(Some((messages, keepalive)), move |state| async move {
        let (mut messages, keepalive) = state?;
        let next = async {
            tokio::select! {
                message = messages.recv() => message.transpose(),
                () = sleep(timing.keepalive) => Ok(Some(keepalive.clone())),
            }
        };
        Some(match until(timing.deadline, next).await.flatten() {
            Ok(Some(message)) => (envelope(0, &message), Some((messages, keepalive))),
            Ok(None) => (envelope(END, &json!({})), None),
            Err(error) => (envelope(END, &json!({"error": error})), None),
        })
    });
    body::streamed(CONTENT_TYPE, envelopes.map(Ok))
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    let mut bytes = vec![flags];
    bytes.put_u32(json.len() as u32);
    bytes.put_slice(json.as_bytes());
    bytes.into()
}
