//! A build's way through E2B's routes: it is announced, gets its files, is started, and is watched.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::{
    CreateRequest, Error, ErrorKind, Network, Result, SnapshotInfo, bad_request, host,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::built::{self, DEFAULT_TAG, check_word, split_tag};
use super::templates::Template;
use super::{Api, parse_query, refuse};
use crate::builds::{Build, State};
use crate::keys::random_hex;
use crate::labels;

const MAX_TAGS: usize = 32;
/// How many lines of a log one reply has.
const PAGE: usize = 100;
const KEY_CHECK: Duration = Duration::from_secs(1);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Announcement {
    name: Option<String>,
    /// What earlier clients call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    max_cpu_count: Value,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mib: Value,
    min_free_disk_mb: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Value,
    force: bool,
    /// The builder reads these.
    steps: Option<Box<RawValue>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Page {
    logs_offset: usize,
}

impl Api {
    /// A template's id is its name.
    pub async fn announce_build(&self, request: Announcement) -> Result<Value> {
        refuse("maxCpuCount", &request.max_cpu_count)?;
        refuse("maxMemoryMB", &request.max_memory_mib)?;
        refuse("minFreeDiskMb", &json!(request.min_free_disk_mb.filter(|&size| size > 0)))?;
        let reference = request.name.or(request.alias).unwrap_or_default();
        let (name, tag) = split_tag(&reference);
        check_word("name", name)?;
        let mut tags = request.tags.unwrap_or_default();
        tags.extend(tag.map(Into::into));
        tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
        if tags.len() > MAX_TAGS {
            return Err(bad_request(format_args!("a build has at most {MAX_TAGS} tags")));
        }
        tags.iter().try_for_each(|tag| check_word("tag", tag))?;
        if self.is_reserved(name).await? {
            let why = format_args!("all tenants share the name {name:?}: choose another");
            return Err(ErrorKind::Conflict.because(why));
        }
        let is_named =
            |it: &SnapshotInfo| it.labels.get(labels::NAME).is_some_and(|own| own == name);
        if self.snapshots().await?.iter().any(is_named) {
            return Err(ErrorKind::Conflict.because(format_args!("a snapshot is named {name:?}")));
        }
        let id = random_hex().map_err(host("name the build"))?;
        let reply = json!({
            "templateID": name,
            "buildID": id,
            "public": false,
            "names": [name],
            "aliases": [name],
            "tags": tags,
        });
        self.tenant.builds.add(Build {
            id,
            name: name.into(),
            tags,
            vcpus: request.cpu_count,
            memory_mib: request.memory_mib,
            progress: Default::default(),
        })?;
        Ok(reply)
    }

    /// The build goes on after the reply.
    pub fn start_build(self, name: &str, id: &str, recipe: Recipe) -> Result<()> {
        let build = self.tenant.builds.find(name, id).ok_or_else(|| forgotten(id))?;
        refuse("pulling with a registry's credentials", &recipe.from_image_registry)?;
        let mut progress = build.progress.lock();
        if progress.state != State::Announced {
            return Err(ErrorKind::Conflict.because("the build has been started already"));
        }
        progress.state = State::Queued;
        drop(progress);
        tokio::spawn(self.carry_out(build, recipe));
        Ok(())
    }

    pub async fn build_status(&self, name: &str, id: &str, query: &str) -> Result<Value> {
        let Page { logs_offset } = parse_query(query)?;
        let Some(build) = self.tenant.builds.find(name, id) else {
            let builds = self.builds_of(name).await?;
            let mut ids = builds.iter().filter_map(|build| build.labels.get(labels::BUILD));
            let is_ready = ids.any(|own| own == id);
            return is_ready
                .then(|| status(name, id, &State::Ready, &[]))
                .ok_or_else(|| forgotten(id));
        };
        let progress = build.progress.lock();
        let rest = progress.log.get(logs_offset..).unwrap_or_default();
        Ok(status(name, id, &progress.state, &rest[..rest.len().min(PAGE)]))
    }

    async fn carry_out(self, build: Arc<Build>, recipe: Recipe) {
        let revoked = async {
            while !self.gateway.keys.is_revoked(&self.key.id) {
                tokio::time::sleep(KEY_CHECK).await;
            }
        };
        let built = tokio::select! {
            built = self.build(&build, recipe) => built,
            () = revoked => Err(ErrorKind::Unauthorized.because("its key was revoked")),
        };
        if built.is_ok()
            && let Err(error) = self.delete_replaced(&build.name).await
        {
            tracing::warn!(tenant = self.tenant.name, "a replaced template stays: {error}");
        }
        let failed = |error: Error| State::Failed(error.to_string());
        build.progress.lock().state = built.map_or_else(failed, |()| State::Ready);
    }

    async fn build(&self, build: &Build, recipe: Recipe) -> Result<()> {
        let order = self.order(build, recipe).await?;
        self.tenant.builds.run(build, &order).await
    }

    /// It is text while it waits, since a tree of its steps can take many times the memory.
    async fn order(&self, build: &Build, recipe: Recipe) -> Result<String> {
        let Build { vcpus, memory_mib, .. } = *build;
        let base = match (&recipe.from_image, &recipe.from_template) {
            (Some(name), None) => self.resolve_image(Template { name, vcpus, memory_mib }).await?,
            (None, Some(name)) => self.resolve(Template { name, vcpus, memory_mib }).await?,
            _ => return Err(bad_request("give one of fromImage and fromTemplate")),
        };
        // A snapshot has its size already, which the builder compares.
        let base = match base.snapshot {
            Some(_) => CreateRequest { vcpus: None, memory_mib: None, ..base },
            None => base,
        };
        let order = json!({
            "base": base,
            "vcpus": vcpus,
            "memory_mib": memory_mib,
            "network": Network::from(self.tenant.network.clone()),
            "steps": recipe.steps.map_or(json!([]), |steps| json!(steps)),
            "force": recipe.force,
            "start": recipe.start_cmd.filter(|command| !command.is_empty()),
            "ready": recipe.ready_cmd.filter(|command| !command.is_empty()),
            "result": built::checkpoint(build),
        });
        Ok(order.to_string())
    }
}

fn forgotten(id: &str) -> Error {
    let why =
        format_args!("there is no build {id:?}: a restart of the gateway ends those under way");
    ErrorKind::NotFound.because(why)
}

fn status(name: &str, id: &str, state: &State, log: &[(jiff::Timestamp, String)]) -> Value {
    let entry = |(time, line): &(jiff::Timestamp, String)| json!({"timestamp": format!("{time:.3}"), "level": "info", "message": line});
    let mut status = json!({
        "templateID": name,
        "buildID": id,
        "logs": log.iter().map(|(_, line)| line.as_str()).collect::<Value>(),
        "logEntries": log.iter().map(entry).collect::<Value>(),
    });
    status["status"] = match state {
        State::Announced | State::Queued => "waiting".into(),
        State::Running => "building".into(),
        State::Ready => "ready".into(),
        State::Failed(cause) => {
            status["reason"] = json!({"message": cause});
            "error".into()
        }
    };
    status
}
