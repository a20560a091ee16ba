//! Templates that a tenant has built. Each build is a snapshot, whose labels have its name and its tags.

use std::collections::BTreeSet;

use coppice_api::reference::{LONGEST_NAME, fits_in_name};
use coppice_api::routes::DELETE_SNAPSHOT;
use coppice_api::{CheckpointRequest, Result, SnapshotInfo, bad_request};

use super::Api;
use crate::builds::Build;
use crate::labels;

/// What a name with no tag means.
pub const DEFAULT_TAG: &str = "default";

/// `NAME` or `NAME:TAG`.
pub fn split_tag(reference: &str) -> (&str, Option<&str>) {
    reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)))
}

pub fn check_word(what: &str, word: &str) -> Result<()> {
    let starts_well = word.starts_with(|first: char| first.is_ascii_alphanumeric());
    if starts_well && word.len() <= LONGEST_NAME && word.chars().all(fits_in_name) {
        return Ok(());
    }
    Err(bad_request(format_args!(
        "{word:?} cannot be a template's {what}: use up to {LONGEST_NAME} letters, digits, '_', '.' \
         and '-', starting with a letter or digit"
    )))
}

/// Takes the snapshot that is this build's result.
pub fn checkpoint(build: &Build) -> CheckpointRequest {
    let all = [
        (labels::TEMPLATE, build.name.clone()),
        (labels::BUILD, build.id.clone()),
        (labels::TAGS, build.tags.join(" ")),
    ];
    CheckpointRequest {
        name: Some(format!("e2b-{}", build.id)),
        labels: Some(all.map(|(label, value)| (label.into(), value)).into()),
        ..CheckpointRequest::default()
    }
}

/// Whether this snapshot is a build that `NAME` or `NAME:TAG` may mean.
pub fn answers_to(snapshot: &SnapshotInfo, reference: &str) -> bool {
    let (name, tag) = split_tag(reference);
    is_build_of(snapshot, name) && tags(snapshot).any(|own| own == tag.unwrap_or(DEFAULT_TAG))
}

pub fn is_build(snapshot: &SnapshotInfo) -> bool {
    snapshot.labels.contains_key(labels::BUILD)
}

fn is_build_of(snapshot: &SnapshotInfo, name: &str) -> bool {
    is_build(snapshot) && snapshot.labels.get(labels::TEMPLATE).is_some_and(|own| own == name)
}

fn tags(snapshot: &SnapshotInfo) -> impl Iterator<Item = &str> {
    snapshot.labels.get(labels::TAGS).into_iter().flat_map(|tags| tags.split(' '))
}

impl Api {
    /// Newest first.
    pub async fn builds_of(&self, name: &str) -> Result<Vec<SnapshotInfo>> {
        let mut all = self.snapshots().await?;
        all.retain(|snapshot| is_build_of(snapshot, name));
        Ok(all)
    }

    /// Deletes the builds whose tags have all passed to newer ones. Their sandboxes go on.
    pub async fn delete_replaced(&self, name: &str) -> Result<()> {
        let builds = self.builds_of(name).await?;
        let mut taken = BTreeSet::new();
        for build in &builds {
            let before = taken.len();
            taken.extend(tags(build));
            if taken.len() == before {
                self.delete_build(build).await?;
            }
        }
        Ok(())
    }

    /// All of a template's builds, or else a snapshot.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        let (template, tag) = split_tag(name);
        let builds = self.builds_of(template).await?;
        if builds.is_empty() {
            return self.delete_snapshot(name).await;
        } else if tag.is_some() {
            return Err(bad_request("a template is deleted whole: give its name without a tag"));
        }
        for build in &builds {
            self.delete_build(build).await?;
        }
        Ok(())
    }

    async fn delete_build(&self, build: &SnapshotInfo) -> Result<()> {
        self.tenant.monitor.call(DELETE_SNAPSHOT.at([&build.id.to_string()]), &()).await
    }
}
