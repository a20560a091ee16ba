//! `/mmds`: the document that guests read from the metadata service, and where they find that.

use std::net::Ipv4Addr;
use std::path::Path;

use coppice_api::bad_request;
use coppice_vmm::{ErrorKind, MmdsConfig};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config_file::read_object;
use super::{Firecracker, Result, only};
use crate::http::{Request, Response};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    network_interfaces: Vec<String>,
    version: Option<String>,
    ipv4_address: Option<Ipv4Addr>,
    imds_compat: Option<bool>,
}

impl Firecracker {
    pub(super) fn mmds(&self, request: &Request, path: &[&str]) -> Result {
        let metadata = self.tenant.metadata();
        let _changing = self.changing_metadata.lock();
        let stored = match (request.method.as_str(), path) {
            ("GET", []) => {
                let document = metadata.get();
                return if document.is_null() {
                    Response::json(&json!({}))
                } else {
                    Response::json(&document)
                };
            }
            ("PUT", ["config"]) => {
                return self.configure_mmds(request.json()?).map(|()| Response::empty());
            }
            ("PUT", []) if request.body.is_empty() => {
                return Err(bad_request("the body is empty: to erase the document, send {}"));
            }
            ("PUT", []) => self.store_metadata(request.json::<Map<_, _>>()?.into()),
            ("PATCH", []) => {
                let mut document = Value::clone(&metadata.get());
                if document.is_null() {
                    return Err(
                        ErrorKind::WrongState.because("there is nothing to patch: PUT /mmds first")
                    );
                }
                merge(&mut document, request.json()?);
                self.store_metadata(document)
            }
            _ => return Err(request.no_route()),
        };
        Ok(stored.map_or_else(
            |why| Response::fault(ErrorKind::OverBudget.because(why)).with_status(413),
            |()| Response::empty(),
        ))
    }

    /// `--metadata`.
    pub fn read_metadata(&self, path: &Path) -> anyhow::Result<()> {
        self.store_metadata(read_object(path)?.into()).map_err(anyhow::Error::msg)
    }

    fn store_metadata(&self, document: Value) -> std::result::Result<(), String> {
        let len = document.to_string().len();
        let limit = self.max_metadata;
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
            return Err(bad_request("network_interfaces is empty"));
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
