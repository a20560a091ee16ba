//! Framing, over arbitrary messages, cuts and junk.

use coppice_protocol::{
    Exec, Frame, FrameError, MAX_CHUNK, MAX_REPLY, MAX_REQUEST, Program, Reply, Request,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn exec() -> impl Strategy<Value = Exec> {
    let program =
        prop_oneof![vec(".*", 0..4).prop_map(Program::Argv), ".*".prop_map(Program::Shell)];
    (
        program,
        vec((".*", ".*"), 0..3),
        any::<(Option<String>, Option<String>, bool, Option<u64>, u64, u64)>(),
    )
        .prop_map(|(program, env, (cwd, user, stdin, timeout_ms, output_limit, now_ns))| {
            Exec { program, env, cwd, user, stdin, timeout_ms, output_limit, now_ns }
        })
}

fn frame() -> impl Strategy<Value = Frame<Request>> {
    let body = prop_oneof![
        exec().prop_map(Request::Exec),
        vec(any::<u8>(), 0..300).prop_map(Request::Stdin),
        Just(Request::Ping),
    ];
    (any::<u64>(), any::<u64>(), body).prop_map(|(epoch, call, body)| Frame { epoch, call, body })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_arrive_whole_however_the_stream_is_cut(sent in vec(frame(), 0..8), cut in 1..64usize) {
        let stream: Vec<u8> = sent.iter().flat_map(|f| f.encode(MAX_REQUEST).unwrap()).collect();
        let mut buffer = Vec::new();
        let mut received = Vec::new();
        for piece in stream.chunks(cut) {
            buffer.extend(piece);
            while let Some((frame, len)) = Frame::decode(&buffer, MAX_REQUEST).unwrap() {
                received.push(frame);
                buffer.drain(..len);
            }
        }
        prop_assert_eq!(received, sent);
        prop_assert!(buffer.is_empty());
    }

    #[test]
    fn both_ends_agree_on_the_limit_and_the_prefix_alone_decides(frame in frame()) {
        let wire = frame.encode(MAX_REQUEST).unwrap();
        let len = wire.len() - 4;
        let too_long = || FrameError::TooLong { len, limit: len - 1 };
        prop_assert_eq!(frame.encode(len - 1), Err(too_long()));
        prop_assert_eq!(Frame::<Request>::decode(&wire[..4], len - 1), Err(too_long()));
        prop_assert_eq!(frame.encode(len), Ok(wire.clone()));
        prop_assert_eq!(Frame::decode(&wire, len), Ok(Some((frame, wire.len()))));
    }

    #[test]
    fn junk_is_a_frame_of_its_stated_length_or_malformed(
        junk in vec(prop_oneof![0..6u8, any::<u8>()], 0..40),
    ) {
        let wire = [&(junk.len() as u32).to_le_bytes()[..], &junk, b"next"].concat();
        let request = Frame::<Request>::decode(&wire, MAX_REQUEST).map(|f| f.map(|f| f.1));
        let reply = Frame::<Reply>::decode(&wire, MAX_REPLY).map(|f| f.map(|f| f.1));
        for outcome in [request, reply] {
            match outcome {
                Ok(len) => prop_assert_eq!(len, Some(4 + junk.len())),
                Err(error) => prop_assert!(matches!(error, FrameError::Malformed(_))),
            }
        }
    }
}

#[test]
fn a_full_chunk_fits_in_a_reply() {
    let frame =
        Frame { epoch: u64::MAX, call: u64::MAX, body: Reply::Stdout(vec![255; MAX_CHUNK]) };
    assert!(frame.encode(MAX_REPLY).is_ok());
}

#[test]
fn a_huge_length_inside_a_frame_is_malformed() {
    let wire = b"\x0c\0\0\0\0\0\x01\xff\xff\xff\xff\xff\xff\xff\xff\x7f";
    assert!(matches!(Frame::<Reply>::decode(wire, MAX_REPLY), Err(FrameError::Malformed(_))));
}
