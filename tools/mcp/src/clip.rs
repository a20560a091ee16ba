//! Bounds on what reaches a model's context.

use std::collections::VecDeque;

use anstream::adapter::strip_str;
use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::ContentBlock;

const HEAD: usize = 4 << 10;
/// The end of a long output is where its error or summary is.
const TAIL: usize = 12 << 10;
/// How much of a stream is kept whole, for the model to fetch.
pub const WHOLE: usize = 8 << 20;
/// In base64, this stays within what models' providers accept.
pub const MAX_IMAGE: usize = 3 << 20;

/// The start and end of a stream of any length.
#[derive(Default)]
pub struct Clip {
    start: Vec<u8>,
    /// The end of what follows the head.
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Clip {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut clip = Self::default();
        clip.push(bytes.as_ref());
        clip
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let in_head = bytes.len().min(HEAD.saturating_sub(self.start.len()));
        self.start.extend(&bytes[..bytes.len().min(WHOLE - self.start.len())]);
        self.tail.extend(&bytes[in_head..]);
        let excess = self.tail.len().saturating_sub(TAIL);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    /// All of the stream, or its first [`WHOLE`] bytes, if its text leaves some out.
    pub fn if_cut(&self) -> Option<&[u8]> {
        (self.left_out > 0).then_some(&self.start)
    }

    pub fn to_text(&self) -> String {
        let mut text = self.start[..self.start.len().min(HEAD)].to_vec();
        if self.left_out > 0 {
            text.extend(format!("\n[{} bytes are left out here]\n", self.left_out).bytes());
        }
        text.extend(&self.tail);
        String::from_utf8_lossy(&text).into()
    }
}

pub fn text(text: &str) -> String {
    as_on_screen(&Clip::of(text).to_text())
}

/// With no terminal's escapes, and of a line that was redrawn only its last state. An escape that never
/// ends costs no more than its line.
pub fn as_on_screen(output: &str) -> String {
    let line = |line: &str| {
        let mut states = line.rsplit('\r').map(|state| strip_str(state).to_string());
        states.find(|state| !state.is_empty()).unwrap_or_default()
    };
    output.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

/// The media type of a picture that models can see.
pub fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// A picture, unless it is none or is too large.
pub fn image(bytes: &[u8]) -> Option<ContentBlock> {
    let kind = image_type(bytes).filter(|_| bytes.len() <= MAX_IMAGE)?;
    Some(ContentBlock::image(BASE64_STANDARD.encode(bytes), kind))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_stream_keeps_its_start_and_end_however_it_arrives(
            numbers in 0..6000usize,
            step in 1..20_000usize,
        ) {
            let whole: String = (0..numbers).map(|number| format!("{number} ")).collect();
            let mut clip = Clip::default();
            whole.as_bytes().chunks(step).for_each(|chunk| clip.push(chunk));
            let expected = match whole.len().saturating_sub(HEAD + TAIL) {
                0 => whole,
                lost => {
                    let head = &whole[..HEAD];
                    let tail = &whole[HEAD + lost..];
                    format!("{head}\n[{lost} bytes are left out here]\n{tail}")
                }
            };
            prop_assert!(clip.to_text() == expected);
        }
    }

    #[test]
    fn escapes_and_redrawn_lines_are_gone() {
        let output = "\x1b[1;31mred\x1b[0m é\r\n10%\r100%\r\x1b[K\n\x1b]0;endless\n\ta\x07\n";
        assert_eq!(as_on_screen(output), "red é\n100%\n\n\ta\n");
    }

    #[test]
    fn a_character_is_whole_where_head_and_tail_meet() {
        let whole = "x".repeat(HEAD - 1) + "é";
        assert_eq!(text(&whole), whole);
    }
}
