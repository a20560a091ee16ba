//! Reading JSON as people save it.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// As a tree, JSON can take many times the room of its text.
const MAX_REPARSED: usize = 1 << 20;

/// Each item of a list or a map, and far more so each map, takes many times the room of its text.
const MAX_ITEMS: usize = 250_000;
const MAX_OBJECTS: usize = 10_000;

/// Parses one object. A byte order mark is skipped, nothing at all counts as `{}`, and an error
/// names the field. A field that is null counts as absent, even one that `T` does not know.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    check_counts(text)?;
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

/// Counts before anything is built. An error names the outermost field in which a limit is passed.
fn check_counts(text: &[u8]) -> Result<(), String> {
    let mut items = 0;
    let mut objects = 0;
    let mut depth = 0_usize;
    let mut field: &[u8] = b"";
    let mut last_string = 0..0;
    let mut bytes = text.iter().enumerate();
    while let Some((at, &byte)) = bytes.next() {
        match byte {
            b'"' => {
                let mut escaped = false;
                let end = bytes.find(|&(_, &byte)| {
                    let is_end = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    is_end
                });
                last_string = at + 1..end.map_or(text.len(), |(end, _)| end);
            }
            b':' if depth == 1 => field = &text[last_string.clone()],
            b',' => items += 1,
            b'[' | b'{' => {
                depth += 1;
                items += 1;
                objects += usize::from(byte == b'{');
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if items > MAX_ITEMS || objects > MAX_OBJECTS {
            let field = String::from_utf8_lossy(&field[..field.len().min(100)]);
            return Err(format!(
                "{field}: too many entries: the limit is {MAX_ITEMS} in all, and {MAX_OBJECTS} objects"
            ));
        }
    }
    Ok(())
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
