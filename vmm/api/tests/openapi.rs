//! Generates `docs/openapi.yaml`, and fails if the file is out of date. With `COPPICE_BLESS=1` it
//! rewrites the file instead.

#![allow(clippy::unwrap_used, reason = "all of it is a test")]

use coppice_api::Fault;
use coppice_api::frames::PROTOCOL;
use coppice_api::routes::{Description, Operation};
use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

const FILE: &str = "../../docs/openapi.yaml";
const BANNER: &str = "# Generated from vmm/api by: COPPICE_BLESS=1 cargo test -p coppice-api\n";
const INTRODUCTION: &str = "The routes under /v1 of coppice-vmm's Unix socket. In a request, a null \
    is the same as an absent field and an empty body the same as {}. Pages and blocks are 4 KiB. \
    Limits are in limits.md.";
const STREAM: &str = "Both sides now send frames: one byte for the kind, a big-endian 32-bit length, \
    and the payload. The client sends 0 (stdin; empty for its end), 4 (rows and columns, each 16 bits \
    big-endian) and 5 (a signal's number, one byte). The monitor sends 1 (stdout), 2 (stderr), 6 (a \
    Display as JSON) and last 3: the reply with empty stdout and stderr, or an Error, as JSON. See api.md.";
/// The types that stand for bodies which have no JSON to describe.
const MARKERS: [&str; 4] = ["Bytes", "Empty", "Frames", "Text"];

fn name_of(schema: &Schema) -> Option<&str> {
    schema.get("$ref")?.as_str()?.rsplit('/').next()
}

fn content(schema: &Schema) -> Option<Value> {
    match name_of(schema)? {
        "Empty" | "Frames" => None,
        "Bytes" => Some(json!({"application/octet-stream": {}})),
        "Text" => Some(json!({"text/plain": {"schema": {"type": "string"}}})),
        _ => Some(json!({"application/json": {"schema": schema}})),
    }
}

fn path_parameter(name: &str) -> Value {
    let schema = match name {
        "offset" => json!({"type": "integer", "minimum": 0}),
        "port" => json!({"type": "integer", "minimum": 1, "maximum": 65535}),
        "layer" => json!({"$ref": "#/components/schemas/LayerId"}),
        "id" | "process" => json!({"type": "string", "description": "An id or a name."}),
        _ => json!({"type": "string"}),
    };
    json!({"name": name, "in": "path", "required": true, "schema": schema})
}

fn parameters(operation: Operation, query: Option<Schema>) -> Vec<Value> {
    let segments = operation.template().split('/');
    let names = segments.filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let mut all: Vec<_> = names.map(path_parameter).collect();
    let query = query.map(Schema::to_value).unwrap_or_default();
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        let required = query["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
        all.push(json!({"name": name, "in": "query", "required": required, "schema": schema}));
    }
    if operation.streams() {
        let schema = json!({"const": PROTOCOL, "description": "Asks for the streaming form."});
        all.push(json!({"name": "Upgrade", "in": "header", "schema": schema}));
    }
    all
}

fn entry(operation: Operation, Description { lines, query, request, reply }: Description) -> Value {
    let name = format!("{operation:?}");
    let mut entry = json!({
        "operationId": name[..1].to_lowercase() + &name[1..],
        "summary": lines[0].trim().trim_end_matches('.'),
        "parameters": parameters(operation, query),
        "responses": {"default": {"$ref": "#/components/responses/Error"}},
    });
    if lines.len() > 1 {
        entry["description"] = lines[1..].concat().trim().into();
    }
    if let Some(content) = content(&request) {
        entry["requestBody"] = json!({"content": content});
    }
    if let Some(content) = content(&reply) {
        entry["responses"]["200"] = json!({"description": "Done.", "content": content});
    } else if !operation.streams() {
        entry["responses"]["204"] = json!({"description": "Done."});
    }
    if operation.streams() {
        entry["responses"]["101"] = json!({"$ref": "#/components/responses/Stream"});
    }
    entry
}

fn generator(settings: SchemaSettings) -> SchemaGenerator {
    settings.with(|it| it.definitions_path = "/components/schemas".into()).into_generator()
}

fn document() -> Value {
    let mut requests = generator(SchemaSettings::draft2020_12().for_deserialize());
    let mut replies = generator(SchemaSettings::draft2020_12().for_serialize());
    let mut paths = json!({});
    for &operation in Operation::ALL {
        let description = operation.describe(&mut requests, &mut replies);
        paths[operation.template()][operation.method().to_lowercase()] =
            entry(operation, description);
    }
    let error = json!({
        "description": "The status follows the code, as api.md lists them.",
        "content": content(&replies.subschema_for::<Fault>()),
    });
    let mut schemas: Map<_, _> = requests.take_definitions(true);
    schemas.extend(replies.take_definitions(true));
    schemas.retain(|name, _| !MARKERS.contains(&name.as_str()));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Coppice",
            "version": env!("CARGO_PKG_VERSION"),
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
            "description": INTRODUCTION,
        },
        "servers": [{"url": "http://localhost"}],
        "paths": paths,
        "components": {
            "responses": {"Stream": {"description": STREAM}, "Error": error},
            "schemas": schemas,
        },
    })
}

#[test]
fn the_published_description_is_that_of_the_types() {
    let mut document = document();
    document.sort_all_objects();
    let expected = BANNER.to_owned() + &serde_norway::to_string(&document).unwrap();
    if std::env::var_os("COPPICE_BLESS").is_some() {
        std::fs::write(FILE, &expected).unwrap();
    }
    assert!(std::fs::read_to_string(FILE).unwrap() == expected, "{FILE} is stale. {BANNER}");
}

#[test]
fn every_operation_is_found_by_its_own_path() {
    for &operation in Operation::ALL {
        let path: Vec<_> = operation.template().split('/').skip(1).map(String::from).collect();
        assert_eq!(Operation::find(operation.method(), &path), Some(operation));
    }
}
