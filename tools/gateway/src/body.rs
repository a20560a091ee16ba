//! The bodies of requests and replies.

use std::time::Duration;

use bytes::Bytes;
use coppice_api::{Result, bad_request};
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderValue};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest body that the gateway itself reads. Those of calls and files only pass through.
const MAX_READ: usize = 1 << 20;
const READ_LIMIT: Duration = Duration::from_secs(60);

/// Why a body broke off.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// Any body that is sent.
pub type Body = UnsyncBoxBody<Bytes, BoxError>;
/// One that has come in.
pub type Request = http::Request<Incoming>;
/// One that goes out.
pub type Response = http::Response<Body>;

/// The same body, as a [`Body`].
pub fn boxed<B>(body: B) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    body.map_err(Into::into).boxed_unsync()
}

/// A body of these bytes.
pub fn whole(bytes: impl Into<Bytes>) -> Body {
    boxed(Full::new(bytes.into()))
}

/// The same body, which keeps `guard` until it has been sent or given up.
pub fn holding(body: Body, guard: impl Send + 'static) -> Body {
    boxed(body.map_err(move |error| {
        let _kept = &guard;
        error
    }))
}

/// Reads a small body, within a limit of time.
pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    let read = tokio::time::timeout(READ_LIMIT, Limited::new(body, MAX_READ).collect()).await;
    let read = read.map_err(|_| bad_request("the body did not arrive in time"))?;
    let too_long = |error| bad_request(format_args!("cannot read a body of up to 1 MiB: {error}"));
    coppice_api::json::parse(&read.map_err(too_long)?.to_bytes()).map_err(bad_request)
}

/// A reply of JSON.
pub fn json(status: StatusCode, value: &impl Serialize) -> Response {
    let mut response = Response::new(whole(serde_json::to_vec(value).unwrap_or_default()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// A reply with no body.
pub fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}
