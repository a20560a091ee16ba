//! Hiding a secret that a reply repeats, as many do in an error. Each of its bytes becomes a `*`, so
//! that no length changes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use hyper::body::{Body, Frame, Incoming};
use memchr::memmem;

/// A shorter text is too likely to stand in a reply by chance.
const SHORTEST: usize = 8;

pub struct Mask {
    texts: Vec<Vec<u8>>,
    /// The end of the stream so far, where one of the texts may have begun.
    held: Vec<u8>,
}

/// A reply's body, under a mask.
pub struct Masked {
    pub body: Incoming,
    pub mask: Mask,
}

impl Mask {
    pub fn new(texts: impl Iterator<Item = Vec<u8>>) -> Self {
        let mut texts: Vec<_> = texts.filter(|text| text.len() >= SHORTEST).collect();
        texts.sort_by_key(|text| std::cmp::Reverse(text.len()));
        Self { texts, held: Vec::new() }
    }

    pub fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.cover(&mut bytes);
            *value = bytes.try_into().unwrap_or(HeaderValue::from_static("*"));
        }
    }

    fn cover(&self, bytes: &mut [u8]) {
        for text in &self.texts {
            let starts: Vec<_> = memmem::find_iter(bytes, text).collect();
            starts.into_iter().for_each(|start| bytes[start..start + text.len()].fill(b'*'));
        }
    }

    /// Takes the next piece of a stream, and returns what can be passed on.
    fn feed(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(piece);
        self.cover(&mut bytes);
        let begun = self
            .texts
            .iter()
            .filter_map(|text| (1..text.len()).rev().find(|&len| bytes.ends_with(&text[..len])));
        self.held = bytes.split_off(bytes.len() - begun.max().unwrap_or(0));
        bytes
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        loop {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
            // Trailers are left out.
            let (bytes, is_last) = match frame.and_then(|frame| frame.into_data().ok()) {
                Some(piece) => (self.mask.feed(&piece), false),
                None => (std::mem::take(&mut self.mask.held), true),
            };
            if is_last || !bytes.is_empty() {
                return Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(bytes.into()))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && self.mask.held.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const VALUE: &str = "sk-ssk-12";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_value_is_covered_however_a_stream_is_cut_and_nothing_else_is(
            stream in "(sk-ssk-12|sk-ssk-|sk-|s|12|x){0,20}",
            size in 1..20usize,
        ) {
            let mut mask = Mask::new([VALUE.into()].into_iter());
            let mut passed: Vec<_> = stream.as_bytes().chunks(size).flat_map(|it| mask.feed(it)).collect();
            passed.extend(mask.held);
            prop_assert_eq!(passed, stream.replace(VALUE, &"*".repeat(VALUE.len())).into_bytes());
        }
    }
}
