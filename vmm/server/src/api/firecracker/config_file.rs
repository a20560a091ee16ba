//! `--config-file`: each part of it is the body of a route, and goes through that route.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use serde_json::{Map, Value};

use super::Firecracker;
use crate::http::Request;

const MAX_FILE: u64 = 16 << 20;

/// Each key, its route and, for a list, the field that ends each item's path. A part comes after
/// those that it refers to.
const PARTS: [(&str, &str, Option<&str>); 13] = [
    ("logger", "logger", None),
    ("metrics", "metrics", None),
    ("machine-config", "machine-config", None),
    ("cpu-config", "cpu-config", None),
    ("boot-source", "boot-source", None),
    ("drives", "drives", Some("drive_id")),
    ("network-interfaces", "network-interfaces", Some("iface_id")),
    ("mmds-config", "mmds/config", None),
    ("vsock", "vsock", None),
    ("entropy", "entropy", None),
    ("balloon", "balloon", None),
    ("pmem", "pmem", Some("id")),
    ("memory-hotplug", "hotplug/memory", None),
];

impl Firecracker {
    /// Configures and starts `default`.
    pub fn boot_from_file(&self, path: &Path) -> anyhow::Result<()> {
        let mut parts = read_object(path)?;
        for (key, route, id_field) in PARTS {
            let put = |id: Option<&str>, body: &Value| self.put(route, id, body);
            match (&parts.remove(key).unwrap_or_default(), id_field) {
                (Value::Null, _) => Ok(()),
                (Value::String(file), _) if key == "cpu-config" => read_object(file.as_ref())
                    .and_then(|template| put(None, &template.into()))
                    .with_context(|| format!("{file:?}")),
                (body, None) => put(None, body),
                (Value::Array(items), Some(field)) => items.iter().try_for_each(|item| {
                    let id = item[field].as_str().with_context(|| format!("{field} is missing"))?;
                    put(Some(id), item)
                }),
                _ => Err(anyhow!("expected a list")),
            }
            .context(key)?;
        }
        for (key, _) in parts.iter().filter(|(_, value)| !value.is_null()) {
            tracing::warn!("{key:?} in {path:?} means nothing, as in Firecracker");
        }
        Ok(self.start()?)
    }

    fn put(&self, route: &str, id: Option<&str>, body: &Value) -> anyhow::Result<()> {
        let path: Vec<_> = route.split('/').chain(id).collect();
        let request = Request {
            method: "PUT".into(),
            path: path.iter().map(|&segment| segment.into()).collect(),
            body: body.to_string().into(),
            keep_alive: false,
        };
        self.route(&request, &path)?;
        Ok(())
    }
}

/// Reads a JSON file, which may be a pipe.
pub fn read_object(path: &Path) -> anyhow::Result<Map<String, Value>> {
    let mut text = Vec::new();
    if File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut text)? as u64 > MAX_FILE {
        bail!("it is over the limit of 16 MiB");
    }
    coppice_api::json::parse(&text).map_err(|why| anyhow!(why))
}
