//! Reading JSON as people save it. Both the library and the binary compile this file.

use serde::de::DeserializeOwned;

/// Parses one object. A byte order mark is skipped, nothing at all counts as `{}`, and an error
/// names the field.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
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
        format!("{kind}{error}").chars().take(1000).collect::<String>()
    })?;
    parser.end().map(|()| value).map_err(|error| format!("malformed JSON: {error}"))
}
