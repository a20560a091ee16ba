//! Where a build's files are put. E2B's clients send no key there, so the URL is signed.

use coppice_api::{ErrorKind, Result, bad_request};
use http::HeaderMap;
use hyper::body::Body as _;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, parse_query};
use crate::body::{self, Request, Response};
use crate::keys::Scope;
use crate::uploads::UPLOAD_LIMIT;
use crate::visit::{Visit, header};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    /// In seconds since 1970.
    expires: i64,
    token: String,
}

impl Api {
    /// The URL has the host by which this client has reached us.
    pub fn upload_link(&self, hash: &str, headers: &HeaderMap) -> Result<Value> {
        let is_present = self.tenant.builds.uploads.has(hash)?;
        let host = header(headers, "host").ok_or_else(|| bad_request("the Host is missing"))?;
        let scheme = if self.gateway.is_https { "https" } else { "http" };
        let expires = (Timestamp::now() + UPLOAD_LIMIT).as_second();
        let token = self.key.sign(&subject(hash, expires));
        let url = format!("{scheme}://{host}/uploads/{hash}?expires={expires}&token={token}");
        Ok(json!({"present": is_present, "url": url}))
    }
}

pub async fn serve(visit: &mut Visit, hash: &str, request: Request) -> Result<Response> {
    visit.route = "/uploads/{hash}";
    let Query { expires, token } = parse_query(request.uri().query().unwrap_or_default())?;
    let key = visit.gateway().keys.signer_of(&token, &subject(hash, expires));
    let key = key.filter(|_| Timestamp::now().as_second() <= expires);
    let key = key.ok_or_else(|| ErrorKind::Unauthorized.because("the URL is wrong, or too old"))?;
    let tenant = visit.admit(key, Scope::Traffic)?.tenant;
    let body = request.into_body();
    let len = body.size_hint().exact().ok_or_else(|| bad_request("give a Content-Length"))?;
    tenant.builds.uploads.receive(hash, len, body).await?;
    Ok(body::no_content())
}

fn subject(hash: &str, expires: i64) -> String {
    format!("upload {expires} {hash}")
}
