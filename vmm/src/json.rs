//! Reading JSON as people save it. Both the library and the binary compile this file.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// As a tree, JSON can take many times the room of its text.
const MAX_REPARSED: usize = 1 << 20;

/// Parses one object. A byte order mark is skipped, nothing at all counts as `{}`, and an error
/// names the field. A field that is null counts as absent, even one that `T` does not know.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    parse_strictly(text).or_else(|error| {
        if text.len() > MAX_REPARSED {
            return Err(error);
        }
        let mut tree = parse_strictly(text)?;
        if !remove_nulls(&mut tree) {
            return Err(error);
        }
        serde_path_to_error::deserialize(tree).map_err(shorten)
    })
}

/// Returns whether there were any.
fn remove_nulls(value: &mut Value) -> bool {
    let below = |found, value| remove_nulls(value) | found;
    match value {
        Value::Array(items) => items.iter_mut().fold(false, below),
        Value::Object(fields) => {
            let count = fields.len();
            fields.retain(|_, value| !value.is_null());
            let found = fields.len() < count;
            fields.values_mut().fold(found, below)
        }
        _ => false,
    }
}

fn shorten(error: impl ToString) -> String {
    error.to_string().chars().take(1000).collect()
}

fn parse_strictly<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let text = match text.trim_ascii_start() {
        [] => b"{}",
        [b'{', ..] => text,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err("it is UTF-16; save it as UTF-8".into()),
        _ => return Err("expected a JSON object".into()),
    };
    let mut parser = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| {
        let kind = if error.inner().is_data() { "" } else { "malformed JSON: " };
        shorten(format_args!("{kind}{error}"))
    })?;
    parser.end().map(|()| value).map_err(|error| format!("malformed JSON: {error}"))
}
