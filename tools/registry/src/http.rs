//! One request to a registry, through its redirects and its demand to log in.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_client::segment;
use coppice_rootfs::{MANIFEST_TYPES, read_document};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use ureq::http::{self, Method, StatusCode, Uri, header};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, AsSendBody, Proxy};

use crate::challenge::Challenge;
use crate::console::Console;
use crate::credentials::{self, Credentials};
use crate::proxy;
use crate::reference::{host, is_loopback, is_secure, resolve, same_origin, with_query};
use crate::retry::{Download, Transient, retrying};

const MAX_REDIRECTS: usize = 10;
const MOST_IDLE: usize = 32;
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// The longest silence. A registry may hash a large upload before it answers.
const STALL_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub enum Body<'a> {
    None,
    /// None, but the reply is to have only these bytes, up to the one after the last.
    Range(u64, u64),
    /// With their media type.
    Bytes(&'a str, &'a [u8]),
    File(&'a File),
    /// Part of a blob, from this offset. It is not empty.
    Piece(u64, &'a [u8]),
}

/// A reply, and who gave it.
pub struct Reply {
    from: Uri,
    response: http::Response<ureq::Body>,
}

impl Reply {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub fn location(&self) -> Result<Uri> {
        let location = self.header(header::LOCATION);
        resolve(
            &self.from,
            location.with_context(|| format!("{} gave no Location", host(&self.from)))?,
        )
    }

    /// Passes a success on, and makes anything else an error in the registry's own words.
    pub fn success(self) -> Result<Self> {
        let status = self.status();
        if status.is_success() {
            return Ok(self);
        }
        let pause = self.header(header::RETRY_AFTER).and_then(|text| text.trim().parse().ok());
        let mut cause = format!("{} answered {status}", host(&self.from));
        let body = self.document().unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(message) = body["errors"][0]["message"].as_str() {
            cause += &format!(": {message:.300}");
        }
        Err(match status.as_u16() {
            408 | 429 | 500 | 502..=504 => {
                Transient { cause, pause: pause.map(Duration::from_secs) }.into()
            }
            401 | 403 => anyhow!("{cause}. Check the credentials in Docker's config file"),
            _ => anyhow!(cause),
        })
    }

    /// The body, which must have at least `size` bytes.
    pub fn download(self, size: u64) -> impl Read {
        Download { body: self.response.into_body().into_reader(), owed: size }
    }

    pub fn document(self) -> Result<Vec<u8>> {
        read_document(self.download(0))
    }
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

/// All sessions share its connections.
static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs;
    #[allow(deprecated, reason = "the other provider is a far larger body of C to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
        .unversioned_rustls_crypto_provider(provider)
        .build();
    Agent::config_builder()
        .proxy(None)
        .tls_config(tls)
        .user_agent(concat!("coppice/", env!("CARGO_PKG_VERSION")))
        .accept(format!("{MANIFEST_TYPES}, */*"))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(MOST_IDLE)
        .max_idle_connections_per_host(MOST_IDLE)
        .timeout_connect(Some(CONNECT_LIMIT))
        .timeout_per_read(Some(STALL_LIMIT))
        .timeout_per_write(Some(STALL_LIMIT))
        .build()
        .new_agent()
});

pub struct Session {
    origin: Uri,
    /// What a token must allow.
    scope: String,
    plain_http: bool,
    console: Console,
    authorization: Mutex<Option<String>>,
}

impl Session {
    pub fn new(origin: Uri, scope: String, plain_http: bool, console: Console) -> Self {
        Self { origin, scope, plain_http, console, authorization: Mutex::default() }
    }

    pub fn retrying<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        retrying(self.console, attempt)
    }

    /// Leaves a connection open for a later request. What the registry answers does not matter.
    pub fn connect(&self) -> Result<()> {
        let address = format!("{}v2/", self.origin).parse()?;
        self.exchange(&Method::GET, &address, Body::None, None)?.document().map(drop)
    }

    /// Logs in when the registry asks, which it does again whenever a token runs out.
    pub fn request(&self, method: Method, address: &Uri, body: Body) -> Result<Reply> {
        self.request_also(None, method, address, body)
    }

    /// The same, for a request that needs another scope too.
    pub fn request_also(
        &self,
        scope: Option<&str>,
        method: Method,
        address: &Uri,
        body: Body,
    ) -> Result<Reply> {
        let send = |authorization: Option<String>| {
            let secret = authorization.as_deref().map(|value| (&self.origin, value));
            self.follow(&method, address, body, secret)
        };
        let known = self.authorization.lock().clone();
        let reply = send(known)?;
        // A host that we were only sent on to may not ask for the registry's credentials.
        if reply.status() != StatusCode::UNAUTHORIZED || !same_origin(&reply.from, &self.origin) {
            return Ok(reply);
        }
        let offers = reply.response.headers().get_all(header::WWW_AUTHENTICATE).iter();
        let offers: Vec<_> = offers.filter_map(|offer| offer.to_str().ok()).collect();
        let credentials = Credentials::find(&host(&self.origin), self.console)?;
        let authorization = match (Challenge::parse(&offers.join(",")), credentials) {
            (Some(Challenge::Basic), Some(Credentials::Basic(pair))) => format!("Basic {pair}"),
            (Some(Challenge::Bearer { realm, service }), credentials) => {
                let token = self.token(&realm, service.as_deref(), scope, credentials);
                format!("Bearer {}", token.context("cannot get a token")?)
            }
            _ => return Ok(reply),
        };
        *self.authorization.lock() = Some(authorization.clone());
        send(Some(authorization))
    }

    fn token(
        &self,
        realm: &str,
        service: Option<&str>,
        other_scope: Option<&str>,
        login: Option<Credentials>,
    ) -> Result<String> {
        let realm = resolve(&self.origin, realm)?;
        let mut fields = vec![("scope", self.scope.as_str())];
        fields.extend(other_scope.map(|scope| ("scope", scope)));
        fields.extend(service.map(|service| ("service", service)));
        let get =
            |secret| self.follow(&Method::GET, &with_query(&realm, &fields)?, Body::None, secret);
        let reply = match &login {
            None => get(None)?,
            Some(Credentials::Basic(pair)) => get(Some((&realm, &format!("Basic {pair}"))))?,
            Some(Credentials::Identity(token)) => {
                let mut form = String::from("grant_type=refresh_token&client_id=coppice");
                for (key, value) in fields.iter().chain(&[("refresh_token", token.as_str())]) {
                    form += &format!("&{key}={}", segment(value));
                }
                // The secret is in the body, so no redirect is followed.
                let body = Body::Bytes("application/x-www-form-urlencoded", form.as_bytes());
                self.exchange(&Method::POST, &realm, body, None)?
            }
        };
        let grant: Grant = credentials::parse(&reply.success()?.document()?)?;
        let token = grant.token.filter(|token| !token.is_empty()).or(grant.access_token);
        token.context("the reply has none")
    }

    /// Follows redirects. `secret` is an `Authorization`, and the only origin that may see it.
    fn follow(
        &self,
        method: &Method,
        address: &Uri,
        body: Body,
        secret: Option<(&Uri, &str)>,
    ) -> Result<Reply> {
        let mut address = address.clone();
        for _ in 0..=MAX_REDIRECTS {
            let secret = secret.filter(|(origin, _)| same_origin(origin, &address));
            let reply = self.exchange(method, &address, body, secret.map(|(_, value)| value))?;
            match reply.status().as_u16() {
                301 | 302 | 307 | 308 => address = reply.location()?,
                303 if method.is_safe() => address = reply.location()?,
                _ => return Ok(reply),
            }
        }
        bail!("{} redirects more than {MAX_REDIRECTS} times", host(&address))
    }

    fn exchange(
        &self,
        method: &Method,
        to: &Uri,
        body: Body,
        secret: Option<&str>,
    ) -> Result<Reply> {
        let local = is_loopback(to);
        ensure!(
            is_secure(to) || self.plain_http || (local && is_loopback(&self.origin)),
            "the registry sends us to {} without TLS, which only --plain-http allows",
            host(to)
        );
        let proxy = if local { None } else { proxy::for_address(to)? };
        let mut request = http::Request::builder().method(method).uri(to);
        if let Some(secret) = secret {
            request = request.header(header::AUTHORIZATION, secret);
        }
        let sent = match body {
            Body::None => self.run(request.body(())?, proxy),
            Body::Range(start, end) => {
                let range = format!("bytes={start}-{}", end - 1);
                self.run(request.header(header::RANGE, range).body(())?, proxy)
            }
            Body::Bytes(kind, bytes) => {
                self.run(request.header(header::CONTENT_TYPE, kind).body(bytes)?, proxy)
            }
            Body::Piece(offset, bytes) => {
                let range = format!("{offset}-{}", offset + bytes.len() as u64 - 1);
                let request = request.header(header::CONTENT_RANGE, range);
                self.run(request.header(header::CONTENT_TYPE, crate::OCTETS).body(bytes)?, proxy)
            }
            Body::File(mut file) => {
                file.rewind()?;
                self.run(request.header(header::CONTENT_TYPE, crate::OCTETS).body(file)?, proxy)
            }
        };
        let response = sent.map_err(|error| {
            let cause = format!("no reply from {}: {error}", host(to));
            if may_pass(&error) { Transient { cause, pause: None }.into() } else { anyhow!(cause) }
        })?;
        Ok(Reply { from: to.clone(), response })
    }

    fn run(
        &self,
        request: http::Request<impl AsSendBody>,
        proxy: Option<Proxy>,
    ) -> Result<http::Response<ureq::Body>, ureq::Error> {
        AGENT.run(AGENT.configure_request(request).proxy(proxy).build())
    }
}

fn may_pass(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    let breaks = [BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof];
    match error {
        ureq::Error::Io(error) => breaks.contains(&error.kind()),
        other => matches!(other, ureq::Error::Timeout(_)),
    }
}
