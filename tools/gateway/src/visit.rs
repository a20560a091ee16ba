//! One request: who makes it, and its line in the log.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use coppice_api::{ErrorKind, Result, SandboxId};
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use crate::body::{self, Body, Response};
use crate::gateway::Gateway;
use crate::keys::{Key, Scope};
use crate::proxy::Pool;
use crate::tenant::Tenant;

/// The status in the log of a request whose client left before the reply.
const CLIENT_LEFT: u16 = 499;

/// What is to be done with a connection once it has been upgraded.
pub type Upgraded = Pin<Box<dyn Future<Output = std::io::Result<()>> + Send>>;

/// What the requests of one connection share.
pub struct Session {
    pub gateway: Arc<Gateway>,
    pub state: Mutex<State>,
    peer: SocketAddr,
}

pub struct State {
    /// How many requests have been let in, and have not ended.
    pub under_way: usize,
    pub last_served: Instant,
    /// It has shown a key or a token.
    pub is_known: bool,
    /// The id of the last key that it used.
    pub key: Option<String>,
    /// What it has been upgraded for, and the request that this goes on with.
    pub upgraded: Option<(Upgraded, Visit)>,
}

/// Dropping it writes its line. That has no path, query or header, since any could hold a secret.
pub struct Visit {
    pub session: Arc<Session>,
    pub route: &'static str,
    pub sandbox: Option<SandboxId>,
    method: Method,
    began: Instant,
    tenant: Option<String>,
    key: Option<String>,
    permit: Option<OwnedSemaphorePermit>,
    upgraded: Option<Upgraded>,
    status: u16,
}

/// Someone with a key.
pub struct Caller {
    pub key: Key,
    pub tenant: Arc<Tenant>,
}

impl Session {
    pub fn new(gateway: Arc<Gateway>, peer: SocketAddr) -> Self {
        let state = State {
            under_way: 0,
            last_served: Instant::now(),
            is_known: false,
            key: None,
            upgraded: None,
        };
        Self { gateway, state: state.into(), peer }
    }
}

impl Visit {
    pub fn new(session: Arc<Session>, method: Method) -> Self {
        Self {
            session,
            route: "unknown",
            sandbox: None,
            method,
            began: Instant::now(),
            tenant: None,
            key: None,
            permit: None,
            upgraded: None,
            status: CLIENT_LEFT,
        }
    }

    pub fn gateway(&self) -> &Arc<Gateway> {
        &self.session.gateway
    }

    /// Lets in a request that has a key, in our header or in E2B's.
    pub fn authenticate(&mut self, headers: &HeaderMap) -> Result<Caller> {
        let refuse = |why| ErrorKind::Unauthorized.because(why);
        let text = header(headers, "x-api-key").or_else(|| bearer(headers));
        let text =
            text.ok_or_else(|| refuse("this needs a key: `coppice key create` makes one"))?;
        let key = self.gateway().keys.check(text);
        let key = key.ok_or_else(|| refuse("the key is wrong, or has been revoked"))?;
        self.admit(key, Scope::Everything)
    }

    /// Lets in a request that has shown this key, or one of its tokens.
    pub fn admit(&mut self, key: Key, scope: Scope) -> Result<Caller> {
        let tenant = self.gateway().tenant(&key.tenant);
        self.key = Some(key.id.clone());
        self.tenant = Some(tenant.name.clone());
        self.begin(match scope {
            Scope::Everything => tenant.own.admit()?,
            Scope::Traffic => tenant.visitors.admit()?,
        });
        Ok(Caller { key, tenant })
    }

    /// Lets in a request to a public sandbox.
    pub fn admit_visitor(&mut self, tenant: &Tenant, permit: OwnedSemaphorePermit) {
        self.tenant = Some(tenant.name.clone());
        self.begin(permit);
    }

    fn begin(&mut self, permit: OwnedSemaphorePermit) {
        self.permit = Some(permit);
        let mut state = self.session.state.lock();
        state.under_way += 1;
        state.is_known |= self.key.is_some();
        state.key.clone_from(&self.key);
    }

    pub fn after_upgrade(
        &mut self,
        work: impl Future<Output = std::io::Result<()>> + Send + 'static,
    ) {
        self.upgraded = Some(Box::pin(work));
    }

    pub async fn forward(&mut self, pool: &Pool, request: http::Request<Body>) -> Result<Response> {
        let (response, tunnel) = pool.forward(request).await?;
        if let Some(tunnel) = tunnel {
            self.after_upgrade(tunnel.run());
        }
        Ok(response)
    }

    /// The request is under way until this reply has been sent, or its upgraded connection has closed.
    pub fn finish(mut self, response: Response) -> Response {
        self.status = response.status().as_u16();
        let Some(upgraded) = self.upgraded.take() else {
            return response.map(|body| body::holding(body, self));
        };
        let session = self.session.clone();
        session.state.lock().upgraded = Some((upgraded, self));
        response
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if self.permit.is_some() {
            let mut state = self.session.state.lock();
            state.under_way -= 1;
            state.last_served = Instant::now();
        }
        let took = self.began.elapsed();
        let tenant = self.tenant.as_deref();
        self.gateway().metrics.count(tenant.unwrap_or_default(), self.route, self.status, took);
        tracing::info!(
            peer = %self.session.peer,
            tenant,
            key = self.key,
            method = self.method.as_str().get(..8).unwrap_or(self.method.as_str()),
            route = self.route,
            sandbox = self.sandbox.map(tracing::field::display),
            status = self.status,
            us = took.as_micros(),
        );
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header(headers, AUTHORIZATION.as_str())?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
