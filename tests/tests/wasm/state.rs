//! Stateful tools: a call is committed or reverted whole.

use std::{fs, thread};

use crate::support::*;

fn stateful(name: &str) -> Request {
    Request { stateful: true, ..tool(name) }
}

#[test]
fn success_is_kept_and_every_kind_of_failure_is_reverted_with_its_growth() {
    let runner = Runner::start();
    let tool = stateful("tests/reactor.wasm");
    assert_eq!(runner.call(&tool, "add 9 fail").committed, None);
    for input in ["add 5", "note kept", "grow 1", "poke 3"] {
        runner.run(&tool, input);
    }
    let kept = runner.run(&tool, "show");
    assert!(kept.starts_with("5 kept 2 "), "{kept}");

    let brief = Request { limits: Limits { timeout_ms: 50, ..tool.limits }, ..tool.clone() };
    for change in ["add 1", "note lost", "poke 3", "grow 3"] {
        for (tool, end) in [(&tool, "fail"), (&tool, "trap"), (&brief, "spin")] {
            assert_eq!(runner.call(tool, &format!("{change} {end}")).committed, None);
        }
        assert_eq!(runner.run(&tool, "show"), kept, "after {change}");
    }
    for input in ["hog", "flood", "exit 0", "read /not-granted"] {
        assert_eq!(runner.call(&tool, input).committed, None);
        assert_eq!(runner.run(&tool, "show"), kept, "after {input}");
    }
    // It adds up what it finds in the new pages, which the failed calls wrote to.
    assert!(runner.run(&tool, "grow 3").starts_with("5 kept 1 "));
}

#[test]
fn globals_and_tables_are_committed_and_reverted_and_start_runs_once() {
    let runner = Runner::start();
    let tool = stateful("tests/tables.wasm");
    for state in ["11323", "12431", "13512"] {
        assert_eq!(runner.call(&tool, "!").stdout, state.as_bytes());
        assert_eq!(runner.run(&tool, "+"), state);
        assert_eq!(runner.run(&tool, "?"), state);
    }
    assert_eq!(runner.run(&Request { stateful: false, ..tool }, "?"), "10212");
}

#[test]
fn a_commit_copies_the_pages_that_were_written_and_not_the_heap() {
    let runner = Runner::start();
    let tool = stateful("tests/reactor.cwasm");
    let pages = |input| runner.call(&tool, input).committed.unwrap();
    assert!(pages("grow 64") >= 16_384);
    let few = pages("show");
    let many = pages("poke 1000");
    assert!(few < 16 && (1000..1016).contains(&many), "{few} and {many}: is this Linux 6.7?");
}

#[test]
fn calls_take_turns_at_a_state_that_belongs_to_one_tool_and_one_module() {
    let runner = Runner::start();
    let tool = Request { module: runner.path("a.wasm"), ..stateful("tests/reactor.wasm") };
    let install = |name| fs::write(&tool.module, fs::read(built(name)).unwrap()).unwrap();
    install("tests/reactor.wasm");
    thread::scope(|scope| {
        for input in ["add 1", "add 1000 trap"].repeat(8) {
            scope.spawn(|| (0..20).for_each(|_| drop(runner.call(&tool, input))));
        }
    });
    assert!(
        runner.run(&Request { tool: "other".into(), ..tool.clone() }, "show").starts_with("0 ")
    );
    install("tests/reactor.wasm");
    assert!(runner.run(&tool, "show").starts_with("160 "));
    install("tests/tables.wasm");
    assert_eq!(runner.run(&tool, "?"), "10212");
}

#[test]
fn what_cannot_be_reverted_cannot_be_stateful() {
    let runner = Runner::start();
    runner.refuses(&stateful("tests/command.cwasm"), "must export `run`");
    runner.refuses(&stateful("tests/component.wasm"), "must export `run-execution`");
    runner.refuses(&stateful(PYTHON), "must be atomic");
}

#[test]
fn a_stateful_component_keeps_its_instance_but_never_a_grant_that_is_withdrawn() {
    let runner = Runner::start();
    let mut tool = Request { atomic: true, ..stateful(PYTHON) };
    tool.grants.read = vec![runner.path("")];
    for count in ["2", "3"] {
        let input = "print('said', flush=True) or notes.append(1) or len(notes)";
        assert_eq!(runner.run(&tool, input), format!("said\n{count}"));
    }
    tool.grants.read.clear();
    assert_eq!(runner.run(&tool, "len(notes)"), "1");
}
