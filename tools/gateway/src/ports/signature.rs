//! Signed URLs, which let their holder read or write one file. E2B's clients make them from a token.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use coppice_api::routes::LIST_SANDBOXES;
use coppice_api::{ErrorKind, Result, SandboxId, SandboxInfo, bad_request, host};
use http::Method;
use http::request::Parts;
use ring::digest::{Context, SHA256};
use serde::Deserialize;

use crate::address::Address;
use crate::gateway::{Census, Gateway};
use crate::keys::{Key, Scope, is_same};
use crate::labels;

pub const PATH: &str = "/files";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Signature {
    path: String,
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
    #[serde(skip)]
    is_write: bool,
}

impl Signature {
    pub fn of(request: &Parts) -> Result<Option<Self>> {
        let Some(query) = request.uri.query().filter(|_| request.uri.path() == PATH) else {
            return Ok(None);
        };
        let this: Self = serde_urlencoded::from_str(query).map_err(bad_request)?;
        let is_write = request.method != Method::GET;
        Ok((!this.signature.is_empty()).then_some(Self { is_write, ..this }))
    }

    /// The sandbox that it is for, and the key behind it.
    pub async fn check(
        &self,
        gateway: &Gateway,
        address: Option<Address>,
    ) -> Result<(Address, Key)> {
        let keys = gateway.keys.list().map_err(host("read the keys"))?;
        let found = match address {
            Some(Address { sandbox, tenant }) => self.find(keys, &[(tenant, vec![sandbox])].into()),
            None => self.search(gateway, keys).await,
        };
        let now = jiff::Timestamp::now().as_second();
        match found {
            None => Err(ErrorKind::Unauthorized.because("the signature is wrong")),
            // E2B's words.
            Some(_) if self.signature_expiration.is_some_and(|end| end < now) => {
                Err(ErrorKind::Unauthorized.because("signature is already expired"))
            }
            Some(found) => Ok(found),
        }
    }

    /// Under `E2B_SANDBOX_URL` nothing else in the URL names the sandbox. Anyone can ask for this, so
    /// one search runs at a time, and all that have waited share one census.
    async fn search(&self, gateway: &Gateway, keys: Vec<Key>) -> Option<(Address, Key)> {
        let asked = Instant::now();
        let mut last = gateway.census.lock().await;
        let census = match last.take().filter(|census| census.begun > asked) {
            Some(census) => census,
            None => take_census(gateway, &keys).await,
        };
        tokio::task::block_in_place(|| self.find(keys, &last.insert(census).sandboxes))
    }

    fn find(
        &self,
        keys: Vec<Key>,
        sandboxes: &HashMap<String, Vec<SandboxId>>,
    ) -> Option<(Address, Key)> {
        let operation = if self.is_write { "write" } else { "read" };
        let mut start = Context::new(&SHA256);
        start.update(format!("{}:{operation}:{}:", self.path, self.username).as_bytes());
        let end = self.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default();
        let is_from = |token: String| {
            let mut whole = start.clone();
            whole.update((token + &end).as_bytes());
            is_same(
                &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(whole.finish())),
                &self.signature,
            )
        };
        keys.into_iter().find_map(|key| {
            let mut candidates = sandboxes.get(&key.tenant)?.iter().copied();
            let sandbox = candidates.find(|&id| is_from(key.token(id, Scope::Everything)))?;
            Some((Address { sandbox, tenant: key.tenant.clone() }, key))
        })
    }
}

/// It starts no monitor.
async fn take_census(gateway: &Gateway, keys: &[Key]) -> Census {
    let mut census = Census { begun: Instant::now(), sandboxes: HashMap::new() };
    for name in keys.iter().map(|key| &key.tenant).collect::<BTreeSet<_>>() {
        let monitor = &gateway.tenant(name).monitor;
        if monitor.process.connect_if_running().await.is_ok()
            && let Ok(listed) = monitor.call(LIST_SANDBOXES.at([]), &()).await
        {
            let is_e2bs = |sandbox: &&SandboxInfo| sandbox.labels.contains_key(labels::TEMPLATE);
            let ids = listed.sandboxes.iter().filter(is_e2bs).map(|sandbox| sandbox.id);
            census.sandboxes.insert(name.clone(), ids.collect());
        }
    }
    census
}
