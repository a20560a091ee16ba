//! A tool is the struct of its arguments. The doc comments of that struct are what the model reads.

use anyhow::{Context, Result};
use rmcp::model::{self, CallToolResult, ContentBlock, JsonObject, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use rmcp::schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::session::Job;

pub const WORKSPACE: &str = "workspace";

pub trait Tool: DeserializeOwned + JsonSchema {
    const NAME: &str;
    const EFFECT: Effect;
    /// It has the argument [`WORKSPACE`], which its struct does not see.
    const TAKES_WORKSPACE: bool = true;

    fn call(self, job: &Job) -> Result<CallToolResult>;
}

/// What a tool does to the sandboxes, which a client may weigh before it asks its user.
#[derive(PartialEq)]
pub enum Effect {
    Reads,
    Adds,
    Changes,
    /// And may reach the network.
    Runs,
}

pub struct Entry {
    pub definition: model::Tool,
    pub call: fn(Value, &Job) -> Result<CallToolResult>,
}

impl Entry {
    pub fn of<T: Tool>() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|all| all.inline_subschemas = true);
        let mut schema = settings.into_generator().into_root_schema_for::<T>();
        let mut schema = std::mem::take(schema.ensure_object());
        simplify(&mut schema);
        if let Some(properties) = schema.get_mut("properties").filter(|_| T::TAKES_WORKSPACE) {
            let description = "The handle from `new_workspace`. Default: this server's shared one.";
            properties[WORKSPACE] = json!({"type": "string", "description": description});
        }
        let description = schema.remove("description").unwrap_or_default();
        let hints = ToolAnnotations::new()
            .read_only(T::EFFECT == Effect::Reads)
            .destructive(matches!(T::EFFECT, Effect::Changes | Effect::Runs))
            .open_world(T::EFFECT == Effect::Runs);
        let description = description.as_str().unwrap_or_default().to_owned();
        Self {
            definition: model::Tool::new(T::NAME, description, schema).annotate(hints),
            call: |arguments, job| {
                let tool: T =
                    serde_path_to_error::deserialize(arguments).context("wrong arguments")?;
                tool.call(job)
            },
        }
    }
}

/// Keeps to the plain JSON Schema that every model's provider takes. A null still works as absence.
fn simplify(schema: &mut JsonObject) {
    schema.retain(|key, _| !["$schema", "title", "format"].contains(&key.as_str()));
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(kind) = schema.get("type").and_then(|kinds| kinds.get(0)).cloned() {
        schema.insert("type".into(), kind);
    }
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(|all| all.values_mut()) {
        property.as_object_mut().map(simplify);
    }
    schema.get_mut("items").and_then(Value::as_object_mut).map(simplify);
}

/// A result of plain text.
pub fn say(text: impl Into<String>) -> Result<CallToolResult> {
    Ok(CallToolResult::success(vec![ContentBlock::text(text)]))
}
