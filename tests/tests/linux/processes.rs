//! Background processes.

use std::io::Write;

use coppice_tests::{
    Output, Sandbox, User, Value, assert_refused, json, number, scaled_ms, wait_until,
};

use crate::streams::{drain, expect};
use crate::support::{Guest, monitor, sandbox};

/// Returns its part of the route.
fn spawn(sandbox: &Sandbox, body: Value) -> String {
    format!("processes/{}", number(&sandbox.post("processes", body)["id"]))
}

fn list(sandbox: &Sandbox) -> Vec<Value> {
    let reply = sandbox.vmm.get(&format!("{}/processes", sandbox.path()));
    reply["processes"].as_array().unwrap().clone()
}

#[test]
fn a_background_process_is_attached_again_after_a_rollback_and_in_a_fork() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let adder = "echo ready; while read -r n; do echo sum=$((sum += n)).; done; exit $sum";
    let attach = spawn(&sandbox, json!({"command": adder, "interactive": true})) + "/attach";
    let mut call = sandbox.stream(&attach, json!({}));
    expect(&mut call, "ready");
    writeln!(call.input(), "5").unwrap();
    expect(&mut call, "sum=5.");
    sandbox.checkpoint();
    writeln!(call.input(), "100").unwrap();
    expect(&mut call, "sum=105.");
    sandbox.rollback();
    assert_refused(call.receive(), "interrupted_by_rollback", "rollback");

    let mut call = sandbox.stream(&attach, json!({"stdin": "1\n"}));
    expect(&mut call, "sum=6.");
    drop(call);
    wait_until("it to be let go", || list(&sandbox)[0]["attached"] == false);
    for (copy, n) in [(sandbox.fork(1).remove(0), 1), (sandbox, 2)] {
        let mut call = copy.stream(&attach, json!({}));
        writeln!(call.input(), "{n}").and_then(|()| call.input().close()).unwrap();
        assert_eq!(drain(&mut call).0.exit_code, 6 + n);
        assert_eq!(list(&copy)[0]["exit_code"], 6 + n);
    }
}

#[test]
fn what_a_client_sends_just_before_it_hangs_up_reaches_the_process() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let process =
        spawn(&sandbox, json!({"command": "echo ready; read -r n; exit $n", "interactive": true}));
    let mut call = sandbox.stream(&(process + "/attach"), json!({}));
    expect(&mut call, "ready");
    call.input().write_all(b"7\n").unwrap();
    drop(call);
    wait_until("it to end", || list(&sandbox)[0]["exit_code"] == 7);
}

#[test]
fn an_unwatched_process_never_blocks_and_any_reader_can_read_its_log_from_any_offset() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let process = spawn(&sandbox, json!({"command": "seq 50000; echo oops >&2; exit 3"}));
    wait_until("it to end", || list(&sandbox)[0]["exit_code"] == 3);
    assert_eq!(list(&sandbox)[0]["running"], false);
    let attach = format!("{process}/attach");
    let all: String = (1..=50_000).map(|n| format!("{n}\n")).collect();
    for offset in [0, 0, 100_000, all.len()] {
        let reply = sandbox.post(&attach, json!({"stdout_offset": offset}));
        assert_eq!([&reply["stdout_offset"], &reply["stderr_offset"]], [all.len(), 5]);
        let output = Output::from(reply);
        assert_eq!((output.exit_code, output.truncated, &*output.stderr), (3, false, "oops\n"));
        assert!(output.stdout == all[offset..]);
    }
    vmm.delete(&format!("{}/{process}", sandbox.path()));
    assert_refused(sandbox.try_post(&attach, json!({})), "not_found", "process");

    let lost = json!({"command": "true", "cwd": "/nowhere"});
    assert_refused(sandbox.try_post("processes", lost), "bad_request", "/nowhere");
    assert_eq!(list(&sandbox), Vec::<Value>::new());
}

#[test]
fn two_readers_follow_one_process_whose_log_is_bounded() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let command = "head -c 5M /dev/zero; touch full; read -r; echo heard $REPLY";
    let attach = spawn(&sandbox, json!({"command": command, "interactive": true})) + "/attach";
    wait_until("it to fill its log", || sandbox.run("ls") == "full");
    let from_end = json!({"stdout_offset": 5 << 20});
    let mut readers = [(); 2].map(|()| sandbox.stream(&attach, from_end.clone()));
    writeln!(readers[1].input(), "this").unwrap();
    readers.iter_mut().for_each(|reader| expect(reader, "heard this"));
    let (output, kept, _) = drain(&mut sandbox.stream(&attach, json!({})));
    assert!(output.truncated && (4 << 20..5 << 20).contains(&kept.len()), "{}", kept.len());
}

#[test]
fn processes_and_what_calls_leave_behind_are_listed_signalled_and_removed() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("sleep 9999 &");
    let process = spawn(&sandbox, json!({"argv": ["sleep", "8888"]}));
    let [left, own] = list(&sandbox).try_into().unwrap();
    assert_eq!((&left["running"], &left["exit_code"]), (&json!(true), &json!(0)));
    assert_eq!((&own["command"], &own["exit_code"]), (&json!("sleep 8888"), &Value::Null));

    let attach = |body| Output::from(sandbox.post(&format!("{process}/attach"), body));
    assert!(attach(json!({"timeout_ms": scaled_ms(10)})).timed_out);
    sandbox.post(&format!("{process}/signal"), json!({"signal": 2}));
    assert_eq!(attach(json!({})).exit_code, 130);
    vmm.delete(&format!("{}/processes/{}", sandbox.path(), left["id"]));
    wait_until("the daemon to die", || sandbox.attempt("pgrep -x sleep").exit_code == 1);
    assert_refused(sandbox.try_post("processes/999/signal", json!({})), "not_found", "process");

    let user = User::of(&vmm);
    let id = &sandbox.id;
    let process = user.run(&format!("exec {id} -d -- sleep 7777"));
    let table = user.run(&format!("ps {id}"));
    assert!(
        table.contains("exited 130  sleep 8888") && table.ends_with("running     sleep 7777"),
        "{table}"
    );
    user.run(&format!("kill {id} {process} -s hup"));
    user.try_run(&format!("attach {id} {process}")).ends(129, "");
}

#[test]
fn a_terminal_session_goes_on_in_a_fork() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let mut call = sandbox.stream("exec", json!({"argv": ["sh"], "tty": {}, "interactive": true}));
    writeln!(call.input(), "x=42; echo set$x").unwrap();
    expect(&mut call, "set42");
    let attach = format!("processes/{}/attach", list(&sandbox)[0]["id"]);
    assert_refused(sandbox.try_post(&attach, json!({})), "bad_request", "own caller");
    let mut copy = sandbox.fork(1)[0].stream(&attach, json!({"stdin": "exit $x\n"}));
    assert_eq!(drain(&mut copy).0.exit_code, 42);
}
