//! `/mmds`: the document that guests read from the metadata service, and where they find that.

use std::net::Ipv4Addr;
use std::path::Path;

use coppice_vmm::{ErrorKind, MmdsConfig};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config_file::read_object;
use super::only;
use crate::api::{Api, Request, Response, Result, bad, body, json, no_route};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    network_interfaces: Vec<String>,
    version: Option<String>,
    ipv4_address: Option<Ipv4Addr>,
    imds_compat: Option<bool>,
}

impl Api {
    pub(super) fn mmds(&self, request: &Request, path: &[&str]) -> Result {
        let metadata = self.tenant.metadata();
        // So that no patch starts from a document that is being replaced.
        let _turn = self.metadata_turn.lock();
        let stored = match (request.method.as_str(), path) {
            ("GET", []) => {
                let document = metadata.get();
                return if document.is_null() { json(&json!({})) } else { json(&document) };
            }
            ("PUT", ["config"]) => {
                return self.configure_mmds(body(request)?).map(|()| Response::empty());
            }
            ("PUT", []) if request.body.is_empty() => {
                return Err(bad("the body is empty: to erase the document, send {}"));
            }
            ("PUT", []) => self.store_metadata(body::<Map<_, _>>(request)?.into()),
            ("PATCH", []) => {
                let mut document = Value::clone(&metadata.get());
                if document.is_null() {
                    return Err(
                        ErrorKind::WrongState.because("there is nothing to patch: PUT /mmds first")
                    );
                }
                merge(&mut document, body(request)?);
                self.store_metadata(document)
            }
            _ => return Err(no_route(request)),
        };
        Ok(stored
            .map_or_else(|why| Response::fault(413, "over_budget", &why), |()| Response::empty()))
    }

    /// `--metadata`.
    pub fn read_metadata(&self, path: &Path) -> anyhow::Result<()> {
        self.store_metadata(read_object(path)?.into()).map_err(anyhow::Error::msg)
    }

    fn store_metadata(&self, document: Value) -> std::result::Result<(), String> {
        let (len, limit) = (document.to_string().len(), self.max_metadata);
        if len > limit {
            return Err(format!(
                "metadata of {len} bytes is over the limit of {limit}, which --mmds-size-limit sets"
            ));
        }
        self.tenant.metadata().set(document);
        Ok(())
    }

    fn configure_mmds(&self, wanted: Config) -> Result<()> {
        only("version", wanted.version.as_ref(), &["V1", "V2"])?;
        if wanted.network_interfaces.is_empty() {
            return Err(bad("network_interfaces is empty"));
        }
        let mut config = MmdsConfig::default();
        config.interfaces = wanted.network_interfaces;
        config.address = wanted.ipv4_address.unwrap_or(config.address);
        config.tokens_required = wanted.version.as_deref() == Some("V2");
        config.text_only = wanted.imds_compat == Some(true);
        self.draft()?.change(|machine| machine.mmds = Some(config))
    }
}

pub fn describe(config: &MmdsConfig) -> Value {
    json!({
        "version": if config.tokens_required { "V2" } else { "V1" },
        "network_interfaces": config.interfaces,
        "ipv4_address": config.address,
        "imds_compat": config.text_only,
    })
}

/// A JSON merge patch (RFC 7396). The parser has bounded its depth.
fn merge(target: &mut Value, patch: Map<String, Value>) {
    let mut fields = match target.take() {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    for (name, value) in patch {
        match value {
            Value::Null => drop(fields.remove(&name)),
            Value::Object(patch) => merge(fields.entry(name).or_insert(Value::Null), patch),
            value => drop(fields.insert(name, value)),
        }
    }
    *target = fields.into();
}
