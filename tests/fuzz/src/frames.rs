//! What a guest sends, as the host reads it: frames, what calls return in them, and packets.

use std::fs;

use coppice_archive::{Destination, Trust, Unpacked};
use coppice_protocol::Selection;
use coppice_protocol::{CellEnd, Exit, Frame, MAX_REPLY, Process, Reply, pack, unpack};
use coppice_uplink::dns::Answer;
use coppice_uplink::{Flow, GATEWAY, GUEST, Packet};
use coppice_wasm_wire::{self as wire, End};

use crate::{scratch, tagged};

pub fn run(input: &[u8]) -> bool {
    match input {
        [0, bytes @ ..] => frames(bytes),
        [1, bytes @ ..] => unpack::<Vec<Process>>(bytes).is_some(),
        [2, bytes @ ..] => unpack::<CellEnd<'_>>(bytes).is_some(),
        [3, bytes @ ..] => wire::decode::<wire::Reply>(bytes).is_ok(),
        [4, bytes @ ..] => packet(bytes).is_some(),
        [5, bytes @ ..] => files(bytes),
        _ => false,
    }
}

fn frames(mut bytes: &[u8]) -> bool {
    while let Ok(Some((frame, len))) = Frame::<Reply>::decode(bytes, MAX_REPLY) {
        let again = frame.encode(MAX_REPLY).unwrap();
        assert_eq!(Frame::decode(&again, MAX_REPLY), Ok(Some((frame, again.len()))));
        bytes = &bytes[len..];
    }
    bytes.is_empty()
}

fn packet(bytes: &[u8]) -> Option<Vec<u8>> {
    let packet = Packet::parse(bytes)?;
    if let Some(query) = packet.query() {
        assert!(query.answer(Answer::Found(&[GUEST; 20])).len() <= 512);
    }
    packet.refusal()
}

/// The archive of `coppice cp`, which must stay in its folder.
fn files(bytes: &[u8]) -> bool {
    let outer = scratch();
    let folder = &outer.path().join("inner");
    fs::create_dir(folder).unwrap();
    let destination = Destination { folder, name: None, trust: Trust::Foreign };
    let archive = crate::layers::mend_checksums(bytes);
    let selection = Selection { mirror: bytes.len() % 2 == 1, ..Selection::default() };
    let unpacked =
        coppice_archive::unpack(&archive[..], destination, &selection).and_then(Unpacked::finish);
    assert_eq!(fs::read_dir(&outer).unwrap().count(), 1);
    unpacked.is_ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |body| Frame { epoch: 1, call: 2, body }.encode(MAX_REPLY).unwrap();
    let replies =
        [Reply::Stdout(vec![7; 9]), Reply::Failed("a".into()), Reply::Exit(Exit::default())];
    let stdout = vec![1];
    let stderr = vec![2];
    let wasm = wire::Reply { end: End::Trap("a".into()), stdout, stderr, committed: Some(3) };
    let question = b"\0\0\x01\0\0\x01\0\0\0\0\0\0\x01a\x07example\0\0\x01\0\x01";
    let flow = Flow { from: (GUEST, 9).into(), to: (GATEWAY, 53).into() };
    let source = scratch();
    fs::write(source.path().join("a".repeat(120)), "contents").unwrap();
    std::os::unix::fs::symlink("..", source.path().join("up")).unwrap();
    let mut archive = Vec::new();
    coppice_archive::pack(source.path(), &Selection::default(), &mut archive).unwrap();
    vec![
        tagged(0, replies.map(frame).concat()),
        tagged(1, pack(&[Process::new(1, "true".into())].as_slice())),
        tagged(2, pack(&CellEnd { stdout: b"a", report: Some("{}"), ..CellEnd::default() })),
        tagged(3, wire::encode(&wasm).unwrap()),
        tagged(4, flow.datagram(question).unwrap()),
        tagged(5, archive),
    ]
}
