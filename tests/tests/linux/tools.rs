//! The dispatcher, with both tiers in a real guest. `tests/wasm` has the runner's own details.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use coppice_tests::{
    Error, Sandbox, User, Value, Vmm, assert_refused, checkout, json, scaled, scaled_ms, text,
    wait_until,
};

use crate::support::{Guest, sandbox, sandbox_with};

const SHIPPED: &str = "
    tools.json = { tier = 'wasm', module = '/run/coppice/json.cwasm' }
    tools.regex = { tier = 'wasm', module = '/run/coppice/regex.cwasm' }
";

/// A monitor whose policy has the shipped tools and these lines.
fn monitor(policy: &str) -> Vmm {
    let builder = Vmm::linux();
    fs::write(builder.folder().join("policy.toml"), format!("{SHIPPED}{policy}")).unwrap();
    builder.flag("--policy", "policy.toml").flag("--audit-log", "audit.jsonl").start()
}

/// Each line of the audit log, as `TOOL DENIED TARGET`.
fn audit(sandbox: &Sandbox) -> Vec<String> {
    let log = fs::read_to_string(sandbox.vmm.folder().join("audit.jsonl")).unwrap();
    let entry = |line| {
        let line: Value = serde_json::from_str(line).unwrap();
        assert!(line["sandbox"] == *sandbox.id && line["time_ms"].is_u64(), "{line}");
        ["tool", "denied", "target"].map(|field| text(&line[field])).join(" ")
    };
    log.lines().map(entry).collect()
}

/// Copies a product of `tests/wasm/build` to `/opt`.
fn upload(sandbox: &Sandbox, name: &str) {
    let path = checkout().join("target/wasm").join(name);
    let bytes = fs::read(&path).expect("run tests/wasm/build first");
    let route =
        format!("{}/files?path=/opt/{}", sandbox.path(), path.file_name().unwrap().display());
    sandbox.vmm.connect().put_bytes(&route, &bytes).unwrap();
}

fn try_call(sandbox: &Sandbox, tool: &str, input: &str) -> Result<Value, Error> {
    sandbox.vmm.connect().post_bytes(&format!("{}/tools/{tool}", sandbox.path()), input.as_bytes())
}

/// The trimmed stdout of a call that must succeed.
#[track_caller]
fn run(sandbox: &Sandbox, tool: &str, input: &str) -> String {
    let reply = try_call(sandbox, tool, input).unwrap();
    assert!(reply["exit_code"] == 0 && reply["halted"].is_null(), "{input}: {reply}");
    text(&reply["stdout"]).trim().into()
}

/// A call that must fail, with this as its `halted`.
#[track_caller]
fn fail(sandbox: &Sandbox, tool: &str, input: &str, halted: Option<&str>) -> Value {
    let reply = try_call(sandbox, tool, input).unwrap();
    assert!(reply["exit_code"] != 0 && reply["halted"] == json!(halted), "{input}: {reply}");
    reply
}

#[test]
fn the_cli_calls_the_shipped_tools_and_an_edited_policy_holds_at_once() {
    let vmm = monitor("");
    let sandbox = sandbox(&vmm);
    let user = User::of(&vmm);
    let line = format!("tool {} json", sandbox.id);
    let ran = user.feed(&line, br#"{"query": ".a[1]", "json": {"a": [1, "two"]}}"#);
    assert_eq!((ran.status.code(), &*ran.stdout), (Some(0), &b"\"two\"\n"[..]), "{ran:?}");
    assert!(String::from_utf8_lossy(&ran.stderr).contains("wasm tier"));
    let reply =
        sandbox.post("tools/regex", json!({"pattern": "o+", "text": "foo", "replace": "é"}));
    assert_eq!((&reply["stdout"], &reply["tier"]), (&json!("fé"), &json!("wasm")));

    let policy = vmm.folder().join("policy.toml");
    fs::write(&policy, "\u{feff}[tools.cat]\r\ntier = 'Process'\r\nargv = ['cat']\r\n").unwrap();
    let bytes: Vec<u8> = (0..=255).collect();
    let ran = user.feed(&format!("tool {} cat", sandbox.id), &bytes);
    assert!(ran.stdout == bytes && String::from_utf8_lossy(&ran.stderr).contains("process tier"));
    user.try_run(&line).ends(125, "no tool \"json\"");
    assert_eq!(audit(&sandbox), ["json tool json"]);
    fs::write(&policy, "[tools.cat]\ntier = 'process'\nargv = ['cat']\nhttp = ['a']").unwrap();
    assert_refused(try_call(&sandbox, "cat", ""), "bad_request", "line 4: `http` cannot be");
}

#[test]
fn the_call_right_after_the_runner_is_killed_gets_a_new_one() {
    let vmm = monitor("");
    let sandbox = sandbox(&vmm);
    for round in 0..3 {
        let input = json!({"query": ".a", "json": {"a": round}}).to_string();
        (0..2).for_each(|_| assert_eq!(run(&sandbox, "json", &input), round.to_string()));
        sandbox.run("pkill -KILL -x coppice-wasm");
    }
}

#[test]
fn a_wasm_tool_is_halted_with_the_cause_and_no_rollback_erases_its_denials() {
    let vmm = monitor(&format!(
        "[tools.trial]
        tier = 'wasm'
        module = '/opt/command.cwasm'
        read = ['/data/in']
        write = ['/data/out']
        memory_mib = 16
        output_bytes = 1000
        atomic = true
        [tools.brief]
        tier = 'wasm'
        module = '/opt/command.cwasm'
        timeout_ms = {}
        [tools.greedy]
        tier = 'wasm'
        module = '/opt/command.cwasm'
        memory_mib = 1024
        [tools.missing]
        tier = 'wasm'
        module = '/opt/missing.wasm'",
        scaled_ms(200)
    ));
    let sandbox = sandbox(&vmm);
    upload(&sandbox, "tests/command.cwasm");
    sandbox.run("mkdir -p /data/{in,out}; echo in >/data/in/a; ln -s /etc/passwd /data/in/link");
    sandbox.checkpoint();
    assert_eq!(run(&sandbox, "trial", "read /data/in/a"), "in");
    for (tool, input, cause) in [
        ("brief", "show - spin", "timeout"),
        ("brief", "sleep 1000", "timeout"),
        ("trial", "hog", "memory"),
        ("trial", "flood", "output"),
        ("trial", "show - trap", "trap"),
        ("trial", "read /data/in/../../etc/passwd", "denied"),
        ("trial", "read /data/in/link", "denied"),
        ("trial?fork=true", "write /data/in/a\n\"b x", "denied"),
    ] {
        let reply = fail(&sandbox, tool, input, Some(cause));
        assert_eq!(reply["rolled_back"], tool == "trial", "{reply}");
        assert_eq!(run(&sandbox, "trial", "echo next"), "next");
    }
    assert_refused(try_call(&sandbox, "missing", ""), "bad_request", "/opt/missing.wasm");

    // A throwaway leaves nothing: no file, sandbox or snapshot, nor a new target for a rollback.
    run(&sandbox, "trial", "write /data/out/kept x");
    run(&sandbox, "trial?fork=true", "write /data/out/thrown x");
    assert_eq!(sandbox.run("ls /data/out"), "kept");
    assert_eq!((vmm.sandboxes().len(), vmm.snapshots().len()), (1, 2), "{:?}", vmm.snapshots());
    sandbox.rollback();
    assert_eq!(sandbox.run("ls /data/out"), "");
    let denials = ["read /data/in/../../etc/passwd", "read /data/in/link", "write /data/in/a\n\"b"];
    assert_eq!(audit(&sandbox), denials.map(|denial| format!("trial {denial}")));

    let [one, two] = [(); 2].map(|()| run(&sandbox, "trial?fork=true", "random"));
    assert_ne!(one, two);
    // A limit that the guest cannot meet costs the runner its life, and no more.
    fail(&sandbox, "greedy", "grow 400", Some("memory"));
    assert_eq!(run(&sandbox, "trial", "echo restarted"), "restarted");
}

#[test]
fn a_stateful_module_compiled_in_the_guest_reverts_itself_and_follows_the_sandbox() {
    let vmm = monitor(
        "tools.tables = { tier = 'wasm', module = '/opt/tables.wasm', stateful = true, fuel = 9999 }
        tools.heap = { tier = 'wasm', module = '/opt/reactor.cwasm', stateful = true }",
    );
    let sandbox = sandbox(&vmm);
    upload(&sandbox, "tests/tables.wasm");
    upload(&sandbox, "tests/reactor.cwasm");
    assert_eq!(run(&sandbox, "tables", "+"), "11323");
    run(&sandbox, "heap", "grow 1");
    let kept = run(&sandbox, "heap", "note kept");
    sandbox.checkpoint();
    for (tool, input) in [("tables", "!"), ("heap", "grow 2 trap"), ("heap", "poke 9 trap")] {
        assert_eq!(fail(&sandbox, tool, input, Some("trap"))["rolled_back"], true);
    }
    assert_eq!(run(&sandbox, "heap", "show"), kept);
    assert_eq!(run(&sandbox, "tables", "+"), "12431");
    sandbox.rollback();
    assert_eq!(run(&sandbox, "tables", "?"), "11323");
}

/// With F6 and F7.
#[test]
fn a_python_component_reaches_its_one_server_and_nothing_else() {
    const SERVE: &str = r#"
import os, socket, select
servers = [socket.create_server(("127.0.0.1", port)) for port in (8001, 8002)]
if os.fork():
    os._exit(0)
while True:
    client, _ = select.select(servers, [], [])[0][0].accept()
    print(client.getsockname()[1], file=open("/run/served", "a"), flush=True)
    client.recv(4096)
    client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
"#;
    let python = "tier = 'wasm', module = '/opt/python.cwasm'";
    let vmm = monitor(&format!(
        "tools.fetch = {{ {python}, http = ['http://localhost:8001'] }}
        tools.files = {{ {python}, read = ['/etc'] }}
        tools.notes = {{ {python}, stateful = true, atomic = true }}"
    ));
    let sandbox = vmm.create();
    upload(&sandbox, "python/python.cwasm");
    sandbox.exec(json!({"argv": ["python3", "-S", "-c", SERVE]})).success();

    assert_eq!(run(&sandbox, "fetch", "get('localhost:8001')"), "200 hello");
    for input in ["get('localhost:8002')", "socket.socket()", "File.open('/etc/passwd')"] {
        fail(&sandbox, "fetch", input, Some("denied"));
    }
    fail(&sandbox, "files", "get('localhost:8001')", Some("denied"));
    assert_eq!(sandbox.run("cat /run/served"), "8001");
    assert_eq!(
        audit(&sandbox),
        [
            "fetch http http://localhost:8002",
            "fetch socket create-tcp-socket",
            "fetch read /etc/passwd",
            "files http http://localhost:8001",
        ]
    );
    let passwd = run(&sandbox, "files", "File.open('/etc/passwd').read_bytes(2**63).decode()");
    assert_eq!(passwd, sandbox.run("cat /etc/passwd"));

    let note = |word| format!("notes.append('{word}') or ' '.join(notes)");
    assert_eq!(run(&sandbox, "files", &note("a")), "built a");
    assert_eq!(run(&sandbox, "files", &note("b")), "built b");
    assert_eq!(run(&sandbox, "notes", &note("a")), "built a");
    assert_eq!(fail(&sandbox, "notes", "notes.append('b') or 1 / 0", None)["rolled_back"], true);
    assert_eq!(run(&sandbox, "notes", &note("c")), "built a c");
}

#[test]
fn a_process_tool_has_only_its_folders_network_and_limits() {
    let shell = "tier = 'process', argv = ['bash']";
    let vmm = monitor(&format!(
        "tools.sh = {{ {shell}, read = ['/data'], write = ['/data/out'], env = {{ A = 'b c' }} }}
        tools.wide = {{ {shell}, read = ['/'], write = ['/data/out'], network = true }}
        tools.small = {{ {shell}, memory_mib = 8, output_bytes = 1000 }}
        tools.lost = {{ {shell}, read = ['/gone'] }}"
    ));
    let sandbox = sandbox(&vmm);
    sandbox.run("mkdir -p /data/out; echo in >/data/a; echo no >/root/a; ln -s /root/a /data/link");
    let other = sandbox.run("sleep 10000 >/dev/null 2>&1 & echo $!");
    let allowed =
        "echo $A $(</data/a) >/tmp/x; cp /tmp/x /data/out/; grep ^CapEff /proc/self/status";
    assert_eq!(run(&sandbox, "sh", allowed), "CapEff:\t0000000000000000");
    assert_eq!(sandbox.run("cat /data/out/x; ! test -e /tmp/x"), "b c in");

    let attempts = [
        (": </root/a", "No such file"),
        (": </data/../root/a", "No such file"),
        (": </data/link", "No such file"),
        (": </dev/vda", "No such file"),
        (&format!(": </proc/{other}/root/root/a"), "Permission denied"),
        (": >/data/a", "Read-only"),
        (": >/etc/passwd", "Read-only"),
        (": >/new", "Read-only"),
        (": <>/dev/tcp/127.0.0.1/1", "unreachable"),
        (&format!("kill -0 {other}"), "not permitted"),
    ];
    let script = attempts.map(|(attempt, _)| format!("{{ {attempt}; }} 2>&1; echo =\n")).concat();
    let answers = run(&sandbox, "sh", &script);
    assert_eq!(answers.matches('=').count(), attempts.len());
    for ((attempt, cause), answer) in attempts.into_iter().zip(answers.split('=')) {
        assert!(answer.contains(cause), "{attempt}: {answer}");
    }
    let wide = "exec 2>&1; cat /root/a; : >/data/out/y; : >/data/a; : <>/dev/tcp/127.0.0.1/1; :";
    let wide = run(&sandbox, "wide", wide);
    assert!(wide.starts_with("no\n") && wide.contains("refused"), "{wide}");
    assert_eq!(wide.matches("Read-only").count(), 1, "{wide}");

    fail(&sandbox, "small", "tail /dev/zero", Some("memory"));
    fail(&sandbox, "small", "yes", Some("output"));
    assert!(text(&fail(&sandbox, "lost", "", None)["stderr"]).contains("granted folder \"/gone\""));
}

#[test]
fn a_process_tools_denials_are_logged_and_halt_it_if_the_policy_says_so() {
    let shell = "tier = 'process', argv = ['bash']";
    let vmm = monitor(&format!(
        "tools.lenient = {{ {shell} }}
        tools.strict = {{ {shell}, halt_on_denial = true }}"
    ));
    let sandbox = sandbox(&vmm);
    assert_eq!(
        run(&sandbox, "strict", "python3 -c 'print(1, file=open(\"/tmp/a\", \"w\"))'; cat /tmp/a"),
        "1"
    );
    assert_eq!(audit(&sandbox), [""; 0]);

    let attempts = ["cd /etc; : >passwd", ": <>/dev/tcp/127.0.0.1/1"];
    let script = format!("exec 2>/dev/null; {}; echo on", attempts.join("; "));
    assert_eq!(run(&sandbox, "lenient", &script), "on");
    for attempt in attempts {
        assert_eq!(
            fail(&sandbox, "strict", &format!("{attempt}; echo on"), Some("denied"))["stdout"],
            ""
        );
    }
    let denials = ["write /etc/passwd", "socket 127.0.0.1:1"];
    let lines = ["lenient", "strict"].map(|tool| denials.map(|denial| format!("{tool} {denial}")));
    assert_eq!(audit(&sandbox), lines.concat());
}

#[test]
fn the_bridge_runs_commands_for_a_client_that_speaks_bincode() {
    let vmm = Vmm::linux().flag("--bridge-sock", "bridge").flag("--bridge-sandbox", "box").start();
    let connect = || UnixStream::connect(vmm.folder().join("bridge")).unwrap();
    let send = |mut stream: &UnixStream, message: &[u8]| {
        stream.write_all(&[&(message.len() as u32).to_le_bytes(), message].concat()).unwrap();
    };
    let request = |command: &str, payload: &[u8], seconds: u32| {
        bincode::serialize(&("id", command, payload, seconds)).unwrap()
    };
    let stream = connect();
    stream.set_read_timeout(Some(scaled(30.0))).unwrap();
    let ask = |message: &[u8]| {
        send(&stream, message);
        let length: u32 = bincode::deserialize_from(&stream).unwrap();
        let reply = (&stream).take(length.into());
        bincode::deserialize_from::<_, (i32, String, String)>(reply).unwrap()
    };
    assert!(matches!(ask(&request("true", b"", 0)), (125, _, why) if why.contains("box")));
    let sandbox = sandbox_with(&vmm, json!({"name": "box"}));
    let reply = ask(&request("cat; echo é >&2; exit 3", b"a\0\xff", 0));
    assert_eq!(reply, (3, "a\0\u{fffd}".into(), "é\n".into()));
    assert!(matches!(ask(&[0xff; 20]), (125, _, why) if why.contains("not bincode")));
    assert_eq!(ask(&request("sleep 1000", b"", 1)).0, 124);

    let leaver = connect();
    send(&leaver, &request("echo $$ >/run/pid; exec sleep 1000", b"", 0));
    let is_alive = || sandbox.attempt("test -s /run/pid && kill -0 $(</run/pid)").exit_code == 0;
    wait_until("the command to start", is_alive);
    drop(leaver);
    wait_until("the command to be killed", || !is_alive());
}

/// Shipped, stateful, failing, process-tier and plain calls, with 64 under way at a time.
fn mixed_calls(count: usize) {
    let vmm = monitor(
        "tools.trial = { tier = 'wasm', module = '/opt/command.cwasm' }
        tools.sum = { tier = 'wasm', module = '/opt/reactor.cwasm', stateful = true }
        tools.cat = { tier = 'process', argv = ['cat'] }",
    );
    let sandbox = &sandbox(&vmm);
    let next = AtomicUsize::new(0);
    upload(sandbox, "tests/command.cwasm");
    upload(sandbox, "tests/reactor.cwasm");
    let call = |number: usize| {
        let answer = match number % 8 {
            0 => run(sandbox, "json", &json!({"query": ".[1]", "json": [0, number]}).to_string()),
            1 => {
                let input = json!({"pattern": "x", "text": format!("x{number}"), "replace": ""});
                run(sandbox, "regex", &input.to_string())
            }
            2 => run(sandbox, "trial", &format!("echo {number}")),
            3 => run(sandbox, "cat", &number.to_string()),
            4 => sandbox.exec(json!({"argv": ["echo", number.to_string()]})).success(),
            5 => {
                let reply = fail(sandbox, "trial", &format!("read /{number}"), Some("denied"));
                text(&reply["message"]).rsplit('/').next().unwrap().into()
            }
            6 => return drop(run(sandbox, "sum", "add 1")),
            _ => {
                let reply = fail(sandbox, "sum", &format!("note {number} trap"), Some("trap"));
                text(&reply["stdout"]).split(' ').nth(1).unwrap().into()
            }
        };
        assert_eq!(answer, number.to_string());
    };
    let numbers = || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
    thread::scope(|scope| {
        for _ in 0..64 {
            scope.spawn(|| numbers().take_while(|&number| number < count).for_each(call));
        }
    });
    assert!(run(sandbox, "sum", "show").starts_with(&format!("{} initial ", count / 8)));
    assert_eq!(audit(sandbox).len(), count / 8);
    sandbox.assert_quiet_kernel();
}

#[test]
fn mixed_calls_64_at_a_time_all_get_their_own_answer() {
    mixed_calls(128);
}

#[test]
#[ignore = "a soak"]
fn five_thousand_mixed_calls_all_get_their_own_answer() {
    mixed_calls(5000);
}
