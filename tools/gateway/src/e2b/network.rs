//! E2B's network settings, as a list of what a sandbox may reach.

use coppice_api::routes::SET_NETWORK;
use coppice_api::{Network, NetworkRequest, Result, SandboxInfo};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, refuse};
use crate::labels;
use crate::tenant::Tenant;

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub allow_public_traffic: bool,
    pub mask_request_host: Option<String>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    rules: Value,
    egress_proxy: Value,
    dns_servers: Value,
    https_ports: Value,
}

impl Settings {
    /// By default, all that the tenant may reach.
    pub fn network(&self, tenant: &Tenant) -> Result<Network> {
        refuse("network.rules", &self.rules)?;
        refuse("network.egressProxy", &self.egress_proxy)?;
        refuse("network.dnsServers", &self.dns_servers)?;
        refuse("network.httpsPorts", &self.https_ports)?;
        let rule = |entry: &String| if entry == EVERYTHING { "*".into() } else { entry.clone() };
        let listed = tenant.permit(Network::List(self.allow_out.iter().map(rule).collect()))?;
        if self.allow_internet_access == Some(false)
            || self.deny_out.iter().any(|it| it == EVERYTHING)
        {
            return Ok(if self.allow_out.is_empty() {
                Network::Word("none".into())
            } else {
                listed
            });
        }
        refuse("denying less than all traffic in network.denyOut", &json!(self.deny_out))?;
        Ok(tenant.network.clone().into())
    }
}

pub fn describe(sandbox: &SandboxInfo) -> Value {
    let mut network = match &sandbox.network {
        Network::Word(word) if word == "open" => json!({}),
        Network::Word(_) => json!({"denyOut": [EVERYTHING]}),
        Network::List(rules) => {
            let as_given = |rule: &String| rule.trim_start_matches("public ").to_owned();
            json!({"denyOut": [EVERYTHING], "allowOut": rules.iter().map(as_given).collect::<Value>()})
        }
    };
    network["allowPublicTraffic"] = labels::is_set(sandbox, labels::PUBLIC).into();
    network
}

impl Api {
    pub async fn set_network(&self, sandbox: &SandboxInfo, settings: Settings) -> Result<()> {
        let request = NetworkRequest { network: settings.network(&self.tenant)?, add: None };
        self.tenant
            .monitor
            .call(SET_NETWORK.at([&sandbox.id.to_string()]), &request)
            .await
            .map(drop)
    }
}
