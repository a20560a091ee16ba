//! Named processes, their ports, and their logs across rollbacks.

use coppice_tests::{Sandbox, Value, json, text, wait_until};

use crate::support::{monitor, sandbox};

const ECHO: &str = "mkfifo /run/in; echo up; while read -r word </run/in; do
    [ $word != break ] || { echo broken >&2; exit 7; }; echo $word; done";
const LISTEN: &str = "exec perl -MIO::Socket::INET -e \
    'sleep 1; $s = IO::Socket::INET->new(LocalPort => 8000, Listen => 1); $s->accept'";

fn logs(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.vmm.get(&format!("{}/processes/{name}/logs", sandbox.path()))
}

fn texts(logs: &Value) -> [String; 4] {
    ["stdout", "stderr", "undone_stdout", "undone_stderr"].map(|field| text(&logs[field]))
}

#[test]
fn what_a_process_printed_before_a_rollback_is_still_read_and_is_marked_as_undone() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let before = sandbox.checkpoint();
    sandbox.post("processes", json!({"command": ECHO, "name": "web"}));
    wait_until("it to start", || logs(&sandbox, "web")["stdout"] == "up\n");
    sandbox.checkpoint();
    sandbox.run("echo one >/run/in");
    wait_until("its answer", || logs(&sandbox, "web")["stdout"] == "up\none\n");
    sandbox.run("echo break >/run/in");
    assert_eq!(sandbox.post("processes/web/attach", json!({}))["exit_code"], 7);

    sandbox.rollback();
    let after = logs(&sandbox, "web");
    assert_eq!(texts(&after), ["up\n", "", "one\n", "broken\n"]);
    assert_eq!(after["process"]["running"], true);
    assert_eq!(texts(&logs(&sandbox.fork(1)[0], "web")), ["up\n", "", "", ""]);

    sandbox.rollback_to(&before.id);
    let gone = logs(&sandbox, "web");
    assert_eq!(texts(&gone), ["", "", "up\none\n", "broken\n"]);
    assert_eq!(gone["process"], Value::Null);
}

#[test]
fn a_program_that_cannot_start_is_refused_and_a_name_belongs_to_one_that_runs() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for (request, cause) in [
        (json!({"argv": ["absent"], "name": "web"}), "command not found"),
        (json!({"command": "absent --port 1 2>&1"}), "command not found"),
        (json!({"argv": ["/etc/passwd"]}), "denied"),
        (json!({"command": "true", "name": "12"}), "pass for an id"),
    ] {
        let refusal = sandbox.try_post("processes", request).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let web = json!({"command": "absent || echo first; sleep 9999", "name": "web"});
    sandbox.post("processes", web.clone());
    assert!(sandbox.try_post("processes", web).unwrap_err().to_string().contains("already"));
    sandbox.post("processes/web/signal", json!({}));
    let end = sandbox.post("processes/web/attach", json!({}));
    assert_eq!([&end["stopped"], &end["ok"]], [true, false]);

    sandbox.post("processes", json!({"command": "echo second; kill $$", "name": "web"}));
    assert_eq!(sandbox.post("processes/web/attach", json!({}))["stopped"], false);
    assert_eq!(texts(&logs(&sandbox, "web")), ["second\n", "", "", ""]);
}

#[test]
fn a_wait_for_a_port_makes_no_connection_and_ends_with_the_process() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let wait = |request| sandbox.try_post("ports/8000/wait", request).map_err(|e| e.to_string());
    assert!(wait(json!({"timeout_ms": 0})).unwrap_err().contains("nothing listens"));
    sandbox.post("processes", json!({"command": "echo no config >&2; exit 2", "name": "web"}));
    let refusal = wait(json!({"process": "web"})).unwrap_err();
    assert!(refusal.contains("exited with 2") && refusal.ends_with("no config"), "{refusal}");

    sandbox.post("processes", json!({"command": LISTEN, "name": "web"}));
    wait(json!({"process": "web"})).unwrap();
    assert_eq!(logs(&sandbox, "web")["process"]["running"], true);
}
