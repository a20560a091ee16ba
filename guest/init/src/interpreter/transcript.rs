//! What a cell has written and displayed, within its limits, until that is sent to its caller.

use std::time::{Duration, Instant};

use coppice_protocol::{
    CellEvent, MAX_CELL_DISPLAYS, MAX_CELL_EVENTS, MAX_CELL_OUTPUT, MAX_CELL_REPORT,
};

/// How long output waits for more. A quick cell thus answers in one piece.
const GATHERING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Transcript {
    /// Encoded, and not yet sent.
    events: Vec<u8>,
    event_count: usize,
    /// What has been written to stdout and stderr since the last event.
    pub output: [Vec<u8>; 2],
    kept: [usize; 2],
    /// To both streams, kept or not.
    pub written: u64,
    display_count: usize,
    display_bytes: usize,
    /// When the oldest thing that has not been sent came.
    since: Option<Instant>,
}

impl Transcript {
    pub fn write(&mut self, stream: usize, bytes: &[u8]) {
        let kept = &bytes[..bytes.len().min(MAX_CELL_OUTPUT - self.kept[stream])];
        self.output[stream].extend(kept);
        self.kept[stream] += kept.len();
        self.written += bytes.len() as u64;
        if !kept.is_empty() {
            self.since.get_or_insert_with(Instant::now);
        }
    }

    pub fn display(&mut self, json: &[u8]) {
        self.display_count += 1;
        self.display_bytes += json.len();
        if !self.has_lost_displays() {
            self.encode_output();
            self.encode(CellEvent::Display(json));
            self.since.get_or_insert_with(Instant::now);
        }
    }

    pub fn is_truncated(&self) -> bool {
        self.written > (self.kept[0] + self.kept[1]) as u64
    }

    pub fn has_lost_displays(&self) -> bool {
        self.display_count > MAX_CELL_DISPLAYS || self.display_bytes > MAX_CELL_REPORT
    }

    /// When to [`Self::take_all`].
    pub fn due(&self) -> Option<Instant> {
        self.since.filter(|_| self.event_count < MAX_CELL_EVENTS).map(|since| since + GATHERING)
    }

    /// All that has not been sent, as events.
    pub fn take_all(&mut self) -> Vec<u8> {
        self.encode_output();
        self.take_events()
    }

    /// The same, without the output that came after the last display.
    pub fn take_events(&mut self) -> Vec<u8> {
        self.since = None;
        std::mem::take(&mut self.events)
    }

    fn encode_output(&mut self) {
        let [stdout, stderr] = std::mem::take(&mut self.output);
        if !stdout.is_empty() {
            self.encode(CellEvent::Stdout(&stdout));
        }
        if !stderr.is_empty() {
            self.encode(CellEvent::Stderr(&stderr));
        }
    }

    fn encode(&mut self, event: CellEvent<'_>) {
        event.append_to(&mut self.events);
        self.event_count += 1;
    }
}
