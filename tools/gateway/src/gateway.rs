//! What all connections share.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use coppice_api::SandboxId;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::keys::Keys;
use crate::launch::Launcher;
use crate::metrics::Metrics;
use crate::tenant::Tenant;

pub struct Census {
    pub begun: Instant,
    pub sandboxes: HashMap<String, Vec<SandboxId>>,
}

pub struct Gateway {
    pub keys: Keys,
    pub metrics: Metrics,
    /// Sandboxes' ports are at `PORT-ID.` and this.
    pub domain: String,
    /// Whether clients reach it by TLS, its own or a proxy's.
    pub is_https: bool,
    pub draining: CancellationToken,
    /// The last list of every running tenant's sandboxes, among which signatures are looked for.
    pub census: tokio::sync::Mutex<Option<Census>>,
    config: Config,
    launcher: Arc<Launcher>,
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
}

impl Gateway {
    pub fn new(
        home: &Path,
        config: Config,
        launcher: Launcher,
        domain: String,
        is_https: bool,
    ) -> Self {
        Self {
            keys: Keys::of(home),
            metrics: Metrics::new(),
            domain,
            is_https,
            draining: CancellationToken::new(),
            census: tokio::sync::Mutex::default(),
            config,
            launcher: Arc::new(launcher),
            tenants: Mutex::default(),
        }
    }

    /// The name must be that of a key's tenant.
    pub fn tenant(&self, name: &str) -> Arc<Tenant> {
        let new = || Tenant::new(name, &self.config.allowance(name), self.launcher.clone()).into();
        self.tenants.lock().entry(name.into()).or_insert_with(new).clone()
    }

    /// The tenant that someone with no key has named, if it has ever had a monitor.
    pub fn visited_tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        self.launcher.monitors.exists(name).then(|| self.tenant(name))
    }
}
