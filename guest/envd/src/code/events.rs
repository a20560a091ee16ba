//! What a cell's caller hears, in E2B's form.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::driver::{Display, Failure, Report};
use crate::pipe::Pipe;

/// Output is gathered for this long, since `print` writes a line in pieces.
const GATHER: Duration = Duration::from_millis(50);
const MAX_GATHERED: usize = 64 << 10;
const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// Each media type that has a field of its own in a result.
const FIELDS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("application/vnd.coppice.table+json", "data"),
    ("application/vnd.coppice.chart+json", "chart"),
];

pub struct Events<'a> {
    sender: &'a mpsc::Sender<Value>,
    gathered: [Vec<u8>; 2],
    flush_at: Option<Instant>,
}

impl<'a> Events<'a> {
    pub fn new(sender: &'a mpsc::Sender<Value>) -> Self {
        Self { sender, gathered: Default::default(), flush_at: None }
    }

    pub async fn send(&self, event: Value) {
        // The caller may have left.
        let _ = self.sender.send(event).await;
    }

    pub async fn output(&mut self, stream: usize, bytes: &[u8]) {
        self.gathered[stream].extend(bytes);
        self.flush_at.get_or_insert_with(|| Instant::now() + GATHER);
        if self.gathered[stream].len() >= MAX_GATHERED {
            self.flush().await;
        }
    }

    pub fn flush_at(&self) -> Option<Instant> {
        self.flush_at
    }

    /// Sends all that was gathered, but for a character that is not whole yet.
    pub async fn flush(&mut self) {
        self.flush_at = None;
        for (stream, name) in STREAMS.into_iter().enumerate() {
            let text = take_text(&mut self.gathered[stream]);
            if !text.is_empty() {
                let timestamp = Timestamp::now().as_nanosecond() as i64;
                self.send(json!({"type": name, "text": text, "timestamp": timestamp})).await;
            }
        }
    }

    /// Sends all that was written before now.
    pub async fn catch_up(&mut self, outputs: &[Pipe; 2]) {
        for (gathered, pipe) in self.gathered.iter_mut().zip(outputs) {
            gathered.extend(pipe.take_held());
        }
        self.flush().await;
    }

    pub async fn display(&self, display: Display) {
        self.send(result(display)).await;
    }

    pub async fn report(&self, Report { value, error }: Report) {
        if let Some(value) = value {
            let data = Map::from_iter([("text/plain".into(), value.into())]);
            self.display(Display { main: true, data }).await;
        }
        if let Some(Failure { name, message, traceback }) = error {
            self.send(
                json!({"type": "error", "name": name, "value": message, "traceback": traceback}),
            )
            .await;
        }
    }

    pub async fn death(&self, why: &str) {
        let message = format!("the interpreter's state is lost: {why}");
        let failure = Failure { name: "InterpreterDied".into(), message, traceback: String::new() };
        self.report(Report { value: None, error: Some(failure) }).await;
    }
}

fn take_text(bytes: &mut Vec<u8>) -> String {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    let rest = bytes.split_off(bytes.len() - if is_cut { last.len() } else { 0 });
    String::from_utf8_lossy(&std::mem::replace(bytes, rest)).into()
}

fn result(Display { main, data }: Display) -> Value {
    let mut result = json!({"type": "result", "is_main_result": main});
    for (media_type, value) in data {
        match FIELDS.iter().find(|(known, _)| *known == media_type) {
            Some((_, field)) => result[field] = value,
            None => result["extra"][media_type] = value,
        }
    }
    // E2B shows a string without its quotes.
    let unquote = |quote| result["text"].as_str()?.strip_prefix(quote)?.strip_suffix(quote);
    if let Some(text) = ['\'', '"'].into_iter().find_map(unquote) {
        result["text"] = text.into();
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_that_is_split_anywhere_arrives_whole() {
        let bytes = "aé€😀".as_bytes();
        for at in 0..=bytes.len() {
            let mut gathered = bytes[..at].to_vec();
            let first = take_text(&mut gathered);
            gathered.extend(&bytes[at..]);
            assert_eq!(first + &take_text(&mut gathered), "aé€😀");
        }
        assert_eq!(take_text(&mut b"a\xff".to_vec()), "a\u{fffd}");
    }
}
