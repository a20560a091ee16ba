//! The routes that make snapshots durable, and move them between stores.

use std::collections::BTreeMap;
use std::path::PathBuf;

use coppice_vmm::{ErrorKind, LayerId, SnapshotId};
use serde::Deserialize;

use super::v1::{Nothing, tags};
use super::{Api, Request, Response, Result, bad, body, json, no_route};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Import {
    layers: Vec<LayerId>,
    id: Option<SnapshotId>,
    name: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    ttl_ms: Option<u64>,
    bases: Option<BTreeMap<String, PathBuf>>,
}

impl Api {
    pub(super) fn store(&self, request: &Request, path: &[&str]) -> Result {
        let tenant = &self.tenant;
        let offset =
            |text: &str| text.parse().map_err(|_| bad(format_args!("{text:?} is not an offset")));
        match (request.method.as_str(), path) {
            ("POST", ["snapshots", id, "persist"]) => {
                json(&body::<Nothing>(request).and_then(|_| tenant.persist(id))?)
            }
            ("GET", ["snapshots", id, "layers"]) => json(&tenant.manifest(id)?),
            ("GET", ["layers", id]) => json(&tenant.layer(id.parse()?)?),
            ("GET", ["layers", id, at]) => {
                tenant.read_layer(id.parse()?, offset(at)?).map(Response::bytes)
            }
            ("PUT", ["layers", id, at]) => tenant
                .stage_layer(id.parse()?, offset(at)?, &request.body)
                .map(|()| Response::empty()),
            ("GET", ["bases"]) => json(&BTreeMap::from([("bases", tenant.bases()?)])),
            ("GET", ["bases", digest]) => match tenant.has_base_image(digest)? {
                true => Ok(Response::empty()),
                false => Err(ErrorKind::NotFound
                    .because(format_args!("there is no base image with the digest {digest:?}"))),
            },
            ("POST", ["snapshots"]) => {
                let Import { layers, id, name, labels, ttl_ms, bases } = body(request)?;
                let mut import = coppice_vmm::Import::default();
                (import.layers, import.id, import.bases) = (layers, id, bases.unwrap_or_default());
                import.tags = tags(name, labels, ttl_ms);
                json(&tenant.import(&import)?)
            }
            _ => Err(no_route(request)),
        }
    }
}
