//! `gateway.toml`: what each tenant may have.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_uplink::Policy;
use serde::Deserialize;

/// The tenant of a key that names none.
pub const DEFAULT_TENANT: &str = "default";
/// With a port and a sandbox's id, it fits one label of a host name.
const MAX_TENANT_NAME: usize = 32;

/// The whole file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    defaults: Allowance,
    tenants: BTreeMap<String, Allowance>,
}

/// What is left out follows the defaults, and then the gateway's or the monitor's own.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Allowance {
    pub(crate) network: Option<Policy>,
    pub(crate) requests_per_second: Option<NonZeroU32>,
    pub(crate) max_requests: Option<NonZeroU32>,
    pub(crate) max_builds: Option<NonZeroU32>,
    pub(crate) max_upload_mib: Option<NonZeroU32>,
    max_sandboxes: Option<NonZeroU32>,
    max_running: Option<NonZeroU32>,
    max_snapshots: Option<NonZeroU32>,
    max_memory_mib: Option<NonZeroU32>,
    max_store_mib: Option<NonZeroU32>,
}

impl Config {
    /// Reads the one in `home`, if there is one.
    pub fn read(home: &Path) -> Result<Self> {
        let path = home.join("gateway.toml");
        let config = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            text => text.map_err(Into::into).and_then(|text| Self::parse(&text)),
        };
        config.with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let Self { defaults, tenants: written } = toml::from_str(text)?;
        let mut tenants = BTreeMap::new();
        for (name, allowance) in written {
            let is_new = tenants.insert(tenant_name(&name)?, allowance).is_none();
            anyhow::ensure!(is_new, "the tenant {name:?} is there twice");
        }
        Ok(Self { defaults, tenants })
    }

    /// What this tenant may have.
    pub fn allowance(&self, tenant: &str) -> Allowance {
        let own = self.tenants.get(tenant).cloned().unwrap_or_default();
        let usual = self.defaults.clone();
        Allowance {
            network: own.network.or(usual.network),
            requests_per_second: own.requests_per_second.or(usual.requests_per_second),
            max_requests: own.max_requests.or(usual.max_requests),
            max_builds: own.max_builds.or(usual.max_builds),
            max_upload_mib: own.max_upload_mib.or(usual.max_upload_mib),
            max_sandboxes: own.max_sandboxes.or(usual.max_sandboxes),
            max_running: own.max_running.or(usual.max_running),
            max_snapshots: own.max_snapshots.or(usual.max_snapshots),
            max_memory_mib: own.max_memory_mib.or(usual.max_memory_mib),
            max_store_mib: own.max_store_mib.or(usual.max_store_mib),
        }
    }
}

impl Allowance {
    /// The quotas, which the tenant's monitor enforces.
    pub fn monitor_flags(&self) -> Vec<String> {
        let quotas = [
            ("--max-sandboxes", self.max_sandboxes),
            ("--max-running", self.max_running),
            ("--max-snapshots", self.max_snapshots),
            ("--max-memory-mib", self.max_memory_mib),
            ("--max-store-mib", self.max_store_mib),
        ];
        quotas.into_iter().filter_map(|(flag, quota)| Some(format!("{flag}={}", quota?))).collect()
    }
}

/// A name is safe as a folder's, and in a host name. As there, letter case makes no difference.
pub fn tenant_name(text: &str) -> Result<String> {
    let is_plain =
        |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_alphanumeric());
    anyhow::ensure!(
        text.len() <= MAX_TENANT_NAME && text.split('-').all(is_plain),
        "{text:?} cannot name a tenant: use up to {MAX_TENANT_NAME} letters and digits, with single \
         hyphens between them"
    );
    Ok(text.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str =
        "[defaults]\nmax_sandboxes = 5\nnetwork = 'none'\n\n[tenants.Acme]\nmax_running = 2\n";

    #[test]
    fn a_tenant_has_its_own_quotas_over_the_defaults_however_the_file_is_saved() {
        for text in [FILE.into(), format!("\u{feff}\r\n{}", FILE.replace('\n', "\r\n"))] {
            let config = Config::parse(&text).unwrap();
            let acme = config.allowance("acme");
            assert_eq!(acme.monitor_flags(), ["--max-sandboxes=5", "--max-running=2"]);
            assert!(acme.network.unwrap().is_closed());
            assert_eq!(config.allowance("other").monitor_flags(), ["--max-sandboxes=5"]);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("[defaults]\nmax_sandbox = 1", "max_sandbox"),
            ("[defaults]\nnetwork = ['http://a']", "not a URL"),
            ("[tenants.'../x']", "cannot name a tenant"),
            ("[tenants.a]\n[tenants.A]", "twice"),
        ] {
            let error = Config::parse(text).err().unwrap();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
