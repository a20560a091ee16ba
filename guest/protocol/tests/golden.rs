//! The exact bytes of every variant. Snapshots hold inits that speak these, so none may change.

use std::fmt::Debug;

use coppice_protocol::{
    Begin, Cell, CellEnd, CellEvent, Exec, Exit, Frame, MAX_CELL_OUTPUT, Process, Program, Reply,
    Request, Resource, Setting, Size, Start, Task, pack,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[track_caller]
fn assert_wire<T>(body: T, encoded: &[u8])
where
    T: Serialize + DeserializeOwned + Debug + PartialEq,
{
    let frame = Frame { epoch: 300, call: 7, body };
    let wire = [&[encoded.len() as u8 + 3], &b"\0\0\0\xac\x02\x07"[..], encoded].concat();
    assert_eq!(frame.encode(255).as_ref(), Ok(&wire));
    assert_eq!(Frame::decode(&wire, 255), Ok(Some((frame, wire.len()))));
}

fn shell() -> Exec {
    Exec {
        program: Program::Shell("id".into()),
        env: Vec::new(),
        cwd: None,
        user: None,
        stdin: false,
        timeout_ms: None,
        output_limit: 5,
        now_ns: 6,
    }
}

#[test]
fn the_port_never_changes() {
    assert_eq!(coppice_protocol::PORT, 3_231_259_872);
}

#[test]
fn requests_keep_their_encoding() {
    let begin = Begin {
        seed: *b"0123456789abcdefghijklmnopqrstuv",
        now_ns: 1 << 60,
        hostname: "box".into(),
        machine_id: *b"ABCDEFGHIJKLMNOP",
    };
    assert_wire(
        Request::Begin(begin),
        b"\x000123456789abcdefghijklmnopqrstuv\x80\x80\x80\x80\x80\x80\x80\x80\x10\x03boxABCDEFGHIJKLMNOP",
    );
    let argv = Exec {
        program: Program::Argv(vec!["ls".into(), "-l".into()]),
        env: vec![("K".into(), "v".into())],
        cwd: Some("/w".into()),
        user: Some("ada".into()),
        stdin: true,
        timeout_ms: Some(1000),
        output_limit: 5,
        now_ns: 6,
    };
    assert_wire(
        Request::Exec(argv),
        b"\x01\x00\x02\x02ls\x02-l\x01\x01K\x01v\x01\x02/w\x01\x03ada\x01\x01\xe8\x07\x05\x06",
    );
    assert_wire(Request::Exec(shell()), b"\x01\x01\x02id\0\0\0\0\0\x05\x06");
    assert_wire(Request::Stdin(vec![0, 255]), b"\x02\x02\x00\xff");
    assert_wire(Request::CloseStdin, b"\x03");
    assert_wire(Request::Kill, b"\x04");
    assert_wire(Request::Ping, b"\x05");
}

#[test]
fn replies_keep_their_encoding() {
    assert_wire(Reply::Hello { version: 1 }, b"\x00\x01");
    assert_wire(Reply::Stdout(vec![0, 255]), b"\x01\x02\x00\xff");
    assert_wire(Reply::Stderr(vec![128]), b"\x02\x01\x80");
    let exit = Exit::default();
    assert_wire(Reply::Exit(Exit { code: 124, timed_out: true, ..exit }), b"\x03\xf8\x01\x01\0\0");
    assert_wire(Reply::Exit(Exit { out_of_memory: true, ..exit }), b"\x03\0\0\x01\0");
    assert_wire(Reply::Exit(Exit { truncated: true, ..exit }), b"\x03\0\0\0\x01");
    assert_wire(Reply::Failed("no".into()), b"\x04\x02no");
    assert_wire(Reply::Pong { busy: true }, b"\x05\x01");
}

#[test]
fn what_version_2_added_keeps_its_encoding() {
    let exec = shell();
    let size = Size { rows: 2, cols: 3 };
    let setting = Setting {
        background: true,
        terminal: Some(size),
        memory_bytes: Some(4),
        millicpus: Some(5),
        processes: Some(6),
        output_bytes: Some(7),
    };
    for (task, encoded) in [
        (
            Task::Run(exec, setting),
            &b"\0\x01\x02id\0\0\0\0\0\x05\x06\x01\x01\x02\x03\x01\x04\x01\x05\x01\x06\x01\x07"[..],
        ),
        (
            Task::Attach { process: 2, timeout_ms: Some(3), output_limit: 4 },
            b"\x01\x02\x01\x03\x04",
        ),
        (Task::List, b"\x02"),
        (Task::Signal { process: 2, signal: 9 }, b"\x03\x02\x09"),
        (Task::Remove(2), b"\x04\x02"),
    ] {
        assert_wire(
            Request::Start(Start { task, window: Some(8) }),
            &[b"\x06", encoded, b"\x01\x08"].concat(),
        );
    }
    assert_wire(Request::Credit(2), b"\x07\x02");
    assert_wire(Request::Resize(size), b"\x08\x02\x03");
    assert_wire(Request::Signal(15), b"\x09\x0f");
    assert_wire(Reply::Credit(2), b"\x06\x02");
    for (resource, index) in
        [Resource::Memory, Resource::Processes, Resource::Disk, Resource::Output]
            .into_iter()
            .zip(0..)
    {
        assert_wire(Reply::Exceeded(resource), &[7, index]);
    }
    assert_wire(Reply::Unknown, b"\x08");

    assert_eq!(pack(&Process::new(2, "a".into())), b"\x02\x01a\x01\0\0");
    let env = [("b".into(), "c".into())].into();
    assert_eq!(
        pack(&Cell { code: "a".into(), timeout_ms: Some(2), grace_ms: 3, env }),
        b"\x01a\x01\x02\x03\x01\x01b\x01c"
    );
    let end = CellEnd {
        stdout: b"a",
        stderr: b"b",
        truncated: true,
        timed_out: false,
        report: Some("c"),
    };
    assert_eq!(pack(&end), b"\x01a\x01b\x01\0\x01\x01c");
}

#[test]
fn a_list_of_processes_is_read_with_or_without_names() {
    let mut process = Process::new(2, "a".into());
    assert_eq!(Process::unpack_all(b"\x01\x02\x01a\x01\0\0"), Some(vec![process.clone()]));
    process.name = Some("web".into());
    let all = vec![process];
    assert_eq!(Process::unpack_all(&Process::pack_all(&all)), Some(all));
}

#[test]
fn a_cells_events_are_told_from_its_end_and_taken_only_whole() {
    let longest = vec![0xff; MAX_CELL_OUTPUT];
    let end = pack(&CellEnd { stdout: &longest, ..CellEnd::default() });
    let mut output = Vec::new();
    CellEvent::Stderr(b"ab").append_to(&mut output);
    assert_eq!(output, b"\xff\xff\xff\xff\x01\x02ab");
    for len in 0..output.len() {
        assert_eq!(CellEvent::take_from(&mut &output[..len]), None);
    }
    output.extend(&end);
    let mut rest = &output[..];
    assert_eq!(CellEvent::take_from(&mut rest), Some(CellEvent::Stderr(b"ab")));
    assert!(CellEvent::take_from(&mut rest).is_none() && rest == end);
}
