//! Bounds on what reaches a model's context.

use std::collections::VecDeque;

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::ContentBlock;

const HEAD: usize = 4 << 10;
/// The end of a long output is where its error or summary is.
const TAIL: usize = 12 << 10;
/// In base64, this stays within what models' providers accept.
pub const MAX_IMAGE: usize = 3 << 20;

/// The start and end of a stream of any length.
#[derive(Default)]
pub struct Clip {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Clip {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(TAIL);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    pub fn into_text(mut self) -> String {
        if self.left_out > 0 {
            self.head.extend(format!("\n[{} bytes are left out here]\n", self.left_out).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into()
    }
}

pub fn text(text: &str) -> String {
    let mut clip = Clip::default();
    clip.push(text.as_bytes());
    clip.into_text()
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
            prop_assert!(clip.into_text() == expected);
        }
    }

    #[test]
    fn a_character_is_whole_where_head_and_tail_meet() {
        let whole = "x".repeat(HEAD - 1) + "é";
        assert_eq!(text(&whole), whole);
    }
}
