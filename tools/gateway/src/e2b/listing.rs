//! Lists of sandboxes and snapshots, a page at a time.

use std::num::NonZeroUsize;

use coppice_api::routes::LIST_SANDBOXES;
use coppice_api::{Labels, Result, SandboxInfo, SnapshotInfo, bad_request, escape};
use http::StatusCode;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::{Api, built, parse_query, snapshots, state};
use crate::address::Address;
use crate::body::{self, Response};
use crate::labels;

const USUAL_PAGE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Query {
    limit: Option<NonZeroUsize>,
    next_token: Option<String>,
    order: Order,
    /// A query of its own, whose names and values are encoded once more.
    metadata: String,
    started_after: Option<String>,
    template: Option<String>,
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

#[derive(Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

impl Api {
    pub async fn list_sandboxes(&self, text: &str) -> Result<Response> {
        let query: Query = parse_query(text)?;
        // It may be given several times.
        let given = form_urlencoded::parse(text.as_bytes()).filter(|(name, _)| name == "state");
        let states: String = given.map(|(_, value)| value).collect();
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let metadata = form_urlencoded::parse(query.metadata.as_bytes());
        let metadata: Labels =
            metadata.map(|(name, value)| (decode(&name), decode(&value))).collect();
        let earliest = query.started_after.as_deref().map(str::parse::<Timestamp>).transpose();
        let earliest = earliest.map_err(|error| bad_request(error).context("startedAfter"))?;

        let is_wanted = |sandbox: &SandboxInfo| {
            let label = |name: &str| sandbox.labels.get(name);
            label(labels::TEMPLATE).is_some_and(|own| query.template.iter().all(|it| it == own))
                && (states.is_empty() || states.contains(state(sandbox)))
                && metadata.iter().all(|(name, value)| label(name) == Some(value))
                && label(labels::STARTED).and_then(|time| time.parse().ok()) >= earliest
        };
        let _turn = self.tenant.listing.lock().await;
        let all = self.tenant.monitor.call(LIST_SANDBOXES.at([]), &()).await?.sandboxes;
        let placed = all.into_iter().filter(is_wanted).map(|it| (place(&it.labels, it.id), it));
        query.page(placed.collect(), |sandbox| self.summary(sandbox))
    }

    pub async fn list_snapshots(&self, text: &str) -> Result<Response> {
        let query: Query = parse_query(text)?;
        let is_wanted = |snapshot: &SnapshotInfo| {
            let tenant = self.tenant.name.clone();
            let taker = snapshot.sandbox.map(|sandbox| Address { sandbox, tenant }.to_string());
            !built::is_build(snapshot)
                && (query.sandbox.is_none() || query.sandbox == taker)
                && query.name.iter().all(|name| snapshot.labels.get(labels::NAME) == Some(name))
        };
        let all = self.snapshots().await?;
        let placed = all.into_iter().filter(is_wanted).map(|it| (place(&it.labels, it.id), it));
        query.page(placed.collect(), |snapshot| snapshots::describe(snapshot.id, &snapshot.labels))
    }
}

/// Sorts by age. It is also the token for the next page, which no deletion can shift.
fn place(all: &Labels, id: impl std::fmt::Display) -> String {
    escape(format!("{}{id}", all.get(labels::STARTED).map_or("", String::as_str))).replace('%', "")
}

impl Query {
    fn page<T>(
        &self,
        mut all: Vec<(String, T)>,
        describe: impl Fn(&T) -> Value,
    ) -> Result<Response> {
        let compare =
            |a: &String, b: &String| if self.order == Order::Asc { a.cmp(b) } else { b.cmp(a) };
        all.retain(|(place, _)| self.next_token.iter().all(|last| compare(place, last).is_gt()));
        all.sort_by(|a, b| compare(&a.0, &b.0));
        let (page, rest) = all.split_at(self.limit.map_or(USUAL_PAGE, Into::into).min(all.len()));
        let entries: Value = page.iter().map(|(_, entry)| describe(entry)).collect();
        let mut response = body::json(StatusCode::OK, &entries);
        if let Some((last, _)) = page.last().filter(|_| !rest.is_empty()) {
            response.headers_mut().insert("x-next-token", last.parse().map_err(bad_request)?);
        }
        Ok(response)
    }
}
