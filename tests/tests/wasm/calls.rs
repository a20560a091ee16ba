//! What a call starts with, and how it ends.

use std::process::Command;
use std::{fs, thread};

use coppice_tests::Rng;

use crate::support::*;

#[test]
fn modules_and_components_get_their_input_arguments_and_only_the_granted_environment() {
    let runner = Runner::start();
    for mut tool in TRIALS.map(tool) {
        tool.grants.env.insert("COLOUR".into(), "é\n=".into());
        assert_eq!(runner.run(&tool, "env COLOUR"), "é\n=");
        assert_eq!(runner.run(&tool, "env RUNNERS_OWN"), "unset");
        tool.args = vec!["-a b".into(), "'".into()];
        assert_eq!(runner.run(&tool, "echo hi"), "[-a b][']hi");
        assert_eq!(runner.call(&tool, "exit 1").end, End::Exit(1));
    }
    assert_eq!(runner.call(&tool(TRIALS[0]), "exit 42").end, End::Exit(42));
}

#[test]
fn a_filter_sees_and_ends_as_the_same_tool_does_under_all_of_wasi() {
    let runner = Runner::start();
    let calls = [
        "echo hi",
        "env COLOUR",
        "env RUNNERS_OWN",
        "exit 42",
        "exit 126",
        "close 1",
        "close 7",
        "echo open",
        "seek 0",
        "seek 2",
        "wild",
        "flood",
        "hog",
        "echo well",
    ];
    for (round, call) in calls.into_iter().cycle().take(2 * calls.len()).enumerate() {
        let [full, filter] = [TRIALS[0], FILTER].map(tool).map(|mut tool| {
            tool.args = vec!["-a é".into(); round % 3];
            tool.grants.env.extend((round < calls.len()).then(|| ("COLOUR".into(), "é\n=".into())));
            let mut reply = runner.call(&tool, call);
            if let End::Trap(why) = &mut reply.end {
                why.clear();
            }
            reply
        });
        assert!(filter == full, "{call}: {:?}, not {:?}", filter.end, full.end);
    }
    let mut starved = tool(FILTER);
    starved.limits.memory_bytes = 1 << 16;
    assert_eq!(runner.call(&starved, "echo hi").end, End::OutOfMemory);
}

/// F7.
#[test]
fn nothing_of_a_stateless_call_reaches_the_next() {
    let runner = Runner::start();
    for tool in [TRIALS[0], TRIALS[1], "tests/reactor.cwasm", FILTER].map(tool) {
        let clean = runner.run(&tool, "show");
        let grown = runner.run(&tool, "grow 2");
        assert!(clean.starts_with("0 initial 0 ") && grown.starts_with("0 initial 1 "));
        for call in ["add 5", "note leak", "note leak trap", "grow 2 trap", "grow 2 fail"] {
            runner.call(&tool, call);
            assert_eq!(runner.run(&tool, "show"), clean, "after {call}");
            assert_eq!(runner.run(&tool, "grow 2"), grown, "after {call}");
        }
    }
    let python = tool(PYTHON);
    for _ in 0..2 {
        assert_eq!(runner.run(&python, "notes.append('kept') or notes"), "['built', 'kept']");
        runner.fails(&python, "notes.append('failed') or 1 / 0", "ZeroDivisionError");
    }
}

#[test]
fn one_connection_serves_call_after_call_and_passes_nothing_on() {
    let runner = Runner::start();
    let plain = tool("tests/reactor.cwasm");
    let mut granted = plain.clone();
    granted.grants.env.insert("COLOUR".into(), "red".into());
    let calls = [
        (&granted, "env COLOUR"),
        (&plain, "note leak trap"),
        (&plain, "env COLOUR"),
        (&plain, "show"),
    ];
    let request = |(tool, input): (&Request, &str)| {
        encode(&Request { input: input.into(), ..tool.clone() }).unwrap()
    };
    let replies = runner.send(&calls.map(request).concat());
    for (tool, input) in calls {
        assert_eq!(decode::<Reply>(&replies).unwrap(), runner.call(tool, input), "{input}");
    }
}

#[test]
fn each_limit_ends_a_call_with_its_cause_and_the_next_call_works() {
    let runner = Runner::start();
    for tool in TRIALS.map(tool) {
        let limits = tool.limits;
        let brief = Limits { timeout_ms: 100, ..limits };
        for (limits, input, end) in [
            (limits, "hog", End::OutOfMemory),
            (brief, "show - spin", End::TimedOut),
            (brief, "sleep 1000", End::TimedOut),
            (Limits { fuel: Some(1 << 20), ..limits }, "show - spin", End::OutOfFuel),
            (Limits { fuel: Some(1 << 20), ..limits }, "show", End::Exit(0)),
            (Limits { memory_bytes: 4096, ..limits }, "show", End::OutOfMemory),
        ] {
            assert_eq!(runner.call(&Request { limits, ..tool.clone() }, input).end, end, "{input}");
            assert_eq!(runner.run(&tool, "echo next"), "next");
        }
        let flood = runner.call(&tool, "flood");
        assert_eq!((flood.end, flood.stdout.len()), (End::TooMuchOutput, 1 << 20));
        let trap = runner.call(&tool, "add 7 trap");
        assert!(matches!(&trap.end, End::Trap(why) if why.contains("unreachable")), "{trap:?}");
        assert!(trap.stdout.starts_with(b"7 "));
    }
}

#[test]
fn a_hang_up_stops_the_work_and_an_idle_runner_never_wakes() {
    let runner = Runner::start();
    let mut tool = tool("tests/command.cwasm");
    tool.limits.timeout_ms = u64::MAX;
    runner.await_stillness();
    let calls = ["show - spin", "sleep 100000"].map(|input| runner.begin(&tool, input));
    wait_until("the calls to run", || runner.activity().1);
    assert_eq!(runner.run(&tool, "echo beside"), "beside");
    drop(calls);
    runner.await_stillness();
}

#[test]
fn more_calls_than_there_are_slots_all_get_their_own_answer() {
    let runner = &Runner::start();
    let tools = &TRIALS.map(tool);
    thread::scope(|scope| {
        for caller in 0..100 {
            scope.spawn(move || {
                assert_eq!(runner.run(&tools[caller % 2], "sleep 1"), "");
                for call in 0..20 {
                    let word = format!("{caller}.{call}");
                    assert_eq!(runner.run(&tools[call % 2], &format!("echo {word}")), word);
                }
            });
        }
    });
}

#[test]
fn clocks_are_coarse_unless_precise_ones_are_granted() {
    let runner = Runner::start();
    for mut tool in TRIALS.map(tool) {
        for precise in [false, true] {
            tool.grants.precise_clocks = precise;
            for clock in ["clock wall", "clock monotonic"] {
                let read = || runner.run(&tool, clock).parse::<u64>().unwrap();
                assert_eq!((0..3).any(|_| read() % 10_000_000 != 0), precise, "{clock}");
            }
        }
    }
}

#[test]
fn a_changed_file_is_loaded_anew_and_a_bad_one_is_refused_with_the_cause() {
    let runner = Runner::start();
    let named = |name| Request { module: runner.path(name), ..tool(TRIALS[0]) };
    let wasm = named("a.wasm");
    let cwasm = named("a.cwasm");
    let put = |tool: &Request, bytes: &[u8]| fs::write(&tool.module, bytes).unwrap();
    let [command, json] = [TRIALS[0], "tools/json.wasm"].map(|name| fs::read(built(name)).unwrap());
    runner.refuses(&wasm, "No such file");
    runner.refuses(&named(""), "not a regular file");
    put(&wasm, &command);
    assert_eq!(runner.run(&wasm, "echo one"), "one");
    put(&wasm, &json);
    assert_eq!(runner.run(&wasm, r#"{"query": ".", "json": 2}"#), "2\n");
    put(&wasm, &command[..command.len() / 2]);
    runner.refuses(&wasm, "unexpected end");
    put(&wasm, b"\0asm\x01\0\0\0");
    runner.refuses(&wasm, "exports neither");

    // Only its name makes a file native code.
    put(&wasm, &fs::read(built("tests/command.cwasm")).unwrap());
    runner.refuses(&wasm, "no binary Wasm");
    put(&cwasm, &command);
    runner.refuses(&cwasm, "`precompile`");

    let mut precompile = Command::new(built("shipped/coppice-wasm"));
    precompile.args(["precompile", "--fuel"]).arg(built(TRIALS[0])).arg(&cwasm.module);
    assert!(precompile.status().unwrap().success());
    runner.refuses(&cwasm, "without --fuel");
    let fuelled = Request { limits: Limits { fuel: Some(1 << 20), ..cwasm.limits }, ..cwasm };
    assert_eq!(runner.run(&fuelled, "echo two"), "two");
}

#[test]
fn a_damaged_request_is_answered_and_harms_no_other() {
    let runner = Runner::start();
    let tool = tool("tests/command.cwasm");
    let whole = encode(&tool).unwrap();
    let mut rng = Rng(1);
    for length in 1..whole.len() {
        let reply: Reply = decode(runner.send(&whole[..length])).unwrap();
        assert!(matches!(reply.end, End::Unusable(_)), "{reply:?}");
        let mut damaged = whole.clone();
        damaged[length] = rng.below(256) as u8;
        decode::<Reply>(runner.send(&damaged)).unwrap();
    }
    assert_eq!(runner.run(&tool, "echo well"), "well");
}
