//! The bodies of requests and replies.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http::header::{CONTENT_TYPE, HeaderValue};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::Frame;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncBufRead;
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use crate::error::{Result, invalid};

/// The longest message, such as a cell or a piece of input.
pub const MAX_MESSAGE: usize = 32 << 20;

pub type Incoming = UnsyncBoxBody<Bytes, hyper::Error>;
pub type Request = http::Request<Incoming>;
pub type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

/// The same body, which is read to its end even if its route does not want all of it. The server would
/// otherwise close the connection with no warning, perhaps just as the next request is sent on it.
pub fn drained(mut body: hyper::body::Incoming) -> Incoming {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        while let Some(frame) = body.frame().await {
            let is_broken = frame.is_err();
            let _ = sender.send(frame).await;
            if is_broken {
                break;
            }
        }
    });
    StreamBody::new(stream::poll_fn(move |context| receiver.poll_recv(context))).boxed_unsync()
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    let bytes = Limited::new(body, MAX_MESSAGE).collect().await.map_err(invalid)?.to_bytes();
    parse(&bytes)
}

/// Nothing at all counts as `{}`.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(if json.is_empty() { b"{}" } else { json }).map_err(invalid)
}

pub fn reader(body: Incoming) -> impl AsyncBufRead + Send + Unpin {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other))
}

pub fn whole(content_type: &'static str, bytes: impl Into<Bytes>) -> Response {
    let body = Full::new(bytes.into()).map_err(|never| match never {});
    typed(content_type, Response::new(body.boxed_unsync()))
}

pub fn json(value: &Value) -> Response {
    whole("application/json", value.to_string())
}

pub fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = http::StatusCode::NO_CONTENT;
    response
}

pub fn streamed(
    content_type: &'static str,
    pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Response {
    typed(content_type, Response::new(StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()))
}

fn typed(content_type: &'static str, mut response: Response) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
