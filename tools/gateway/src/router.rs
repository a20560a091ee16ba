//! Which part of the gateway a request is for, and the form that its errors take there.

use coppice_api::{Error, ErrorKind, Fault};
use http::header::{HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{Method, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::body::{self, Request, Response};
use crate::visit::Visit;
use crate::{e2b, mcp, ports, v1};

pub async fn route(mut visit: Visit, request: Request) -> Response {
    let path = segments(request.uri());
    let response = match path.first().map(String::as_str) {
        _ if ports::is_for_a_sandbox(&request) => {
            ports::serve(&mut visit, request).await.unwrap_or_else(|error| ports_refusal(&error))
        }
        Some("healthz") if request.method() == Method::GET => {
            visit.route = "/healthz";
            body::json(StatusCode::OK, &json!({"ok": true}))
        }
        Some("v1") => {
            v1::serve(&mut visit, &path, request).await.unwrap_or_else(|error| fault(&error))
        }
        Some("mcp") => mcp::serve(&mut visit, request).await.unwrap_or_else(|error| fault(&error)),
        _ => {
            e2b::serve(&mut visit, &path, request).await.unwrap_or_else(|error| e2b_refusal(&error))
        }
    };
    visit.finish(response)
}

/// Those of its path, decoded.
pub fn segments(uri: &Uri) -> Vec<String> {
    let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
    uri.path().split('/').filter(|segment| !segment.is_empty()).map(decode).collect()
}

/// A refusal, as a monitor would word it.
pub fn fault(error: &Error) -> Response {
    refusal(error.kind().http_status(), &json!(Fault::from(error)))
}

fn e2b_refusal(error: &Error) -> Response {
    let status = error.kind().http_status();
    refusal(status, &json!({"code": status, "message": error.to_string()}))
}

/// E2B's clients take a 404 to come from the guest, and look for these words in a 502.
fn ports_refusal(error: &Error) -> Response {
    match error.kind() {
        ErrorKind::NotFound => {
            e2b_refusal(&ErrorKind::GuestFailed.because("the sandbox was not found, or is paused"))
        }
        // A 409 would read as a file that exists already.
        ErrorKind::StateLost | ErrorKind::WrongState => {
            e2b_refusal(&ErrorKind::Host.because(error))
        }
        _ => e2b_refusal(error),
    }
}

fn refusal(status: u16, json: &serde_json::Value) -> Response {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = body::json(status, json);
    let advice = match status {
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
        _ => None,
    };
    response.headers_mut().extend(advice);
    response
}
