//! Following a request and its reply on a connection, to learn when it is free for another.

/// Each side sends one message: a little-endian `u32` length, and that many bytes.
#[derive(Default)]
pub struct Exchange {
    pub request: Message,
    pub reply: Message,
}

#[derive(Default)]
pub struct Message {
    length: [u8; 4],
    seen: usize,
}

impl Message {
    pub fn note(&mut self, bytes: &[u8]) {
        self.length.iter_mut().skip(self.seen).zip(bytes).for_each(|(to, from)| *to = *from);
        self.seen += bytes.len();
    }

    /// Whether exactly one has passed.
    pub fn is_whole(&self) -> bool {
        self.seen == self.length.len() + u32::from_le_bytes(self.length) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_whole_at_its_last_byte_and_no_other_however_it_is_cut() {
        let bytes = [&300_u32.to_le_bytes()[..], &[0; 310]].concat();
        for size in [1, 2, 4, 19, 304] {
            let mut message = Message::default();
            for chunk in bytes.chunks(size) {
                message.note(chunk);
                assert_eq!(message.is_whole(), message.seen == 304);
            }
        }
    }
}
