//! Cells, in the interpreters that the golden snapshot holds.

use std::collections::BTreeSet;
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_tests::{
    Sandbox, Value, Vmm, assert_refused, json, scaled, scaled_ms, text, wait_until,
};

use crate::support::{monitor, sandbox, sleep};

/// One of a sandbox's interpreters.
pub struct Repl<'a>(pub &'a Sandbox<'a>, pub &'a str);

impl Repl<'_> {
    #[track_caller]
    fn with(&self, code: &str, mut fields: Value) -> Value {
        fields["language"] = self.1.into();
        fields["code"] = code.into();
        self.0.post("code", fields)
    }

    #[track_caller]
    pub fn run(&self, code: &str) -> Value {
        self.with(code, json!({}))
    }

    /// The value of a cell that must succeed.
    #[track_caller]
    pub fn value(&self, code: &str) -> String {
        let reply = self.run(code);
        assert!(reply["exit_code"] == 0 && reply["error"].is_null(), "{code}: {reply}");
        reply["value"].as_str().unwrap_or_default().into()
    }

    #[track_caller]
    fn assert_interrupted(&self, code: &str) {
        let reply = self.with(code, json!({"timeout_ms": scaled_ms(400)}));
        assert!(reply["timed_out"] == true && reply["exit_code"] == 124, "{code}: {reply}");
        assert!(text(&reply["error"]["name"]).contains("Interrupt"), "{code}: {reply}");
    }

    #[track_caller]
    fn assert_dies(&self, code: &str, exit_code: i64, cause: &str) -> Value {
        let reply = self.run(code);
        assert!(reply["exit_code"] == exit_code, "{code}: {reply}");
        assert!(text(&reply["error"]["message"]).contains(cause), "{code}: {reply}");
        reply
    }
}

#[test]
fn python_is_warm_keeps_its_state_and_returns_output_value_and_traceback() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let python = Repl(&sandbox, "python");
    let warm = sandbox.run("pgrep -x python3");
    assert_eq!(
        python.value("import os, sys; 'numpy' in sys.modules, os.getpid()"),
        format!("(True, {warm})")
    );
    assert_eq!(python.value("\u{feff}def half(n):\r\n    return 1 / n\r\n"), "");

    let reply = python.run(
        "import ctypes; print('ü'); os.system('echo child'); ctypes.CDLL(None).puts(b'C')\n\
         print('warning', file=sys.stderr); half(2)",
    );
    assert_eq!(
        [&reply["stdout"], &reply["stderr"], &reply["value"]],
        ["ü\nchild\nC\n", "warning\n", "0.5"]
    );
    let reply = python.run("half(0)");
    assert!(reply["exit_code"] == 1 && reply["error"]["name"] == "ZeroDivisionError", "{reply}");
    let traceback = text(&reply["error"]["traceback"]);
    assert!(traceback.contains("return 1 / n") && !traceback.contains("coppice"), "{traceback}");
    for (code, name) in
        [("1 +", "SyntaxError"), ("input()", "EOFError"), ("sys.exit(2)", "SystemExit")]
    {
        assert_eq!(python.run(code)["error"]["name"], name);
    }
    assert_eq!(python.run("raise OSError('\\udcff')")["error"]["message"], "\\udcff");
    assert_eq!(python.value("_ + half(4)"), "0.75");
}

#[test]
fn node_is_warm_keeps_its_state_and_returns_output_value_and_traceback() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let node = Repl(&sandbox, "node");
    let warm = sandbox.run("pgrep -x node");
    assert_eq!(node.value("let a = 1; function fail() { null.x }; process.pid"), warm);
    let reply = node.run(
        "let a = await new Promise(done => setTimeout(done, 1, 2)); console.error('warning');\n\
         console.log('ü'.repeat(99999)); ({a, path: require('path').join('b', 'c')})",
    );
    assert_eq!([&reply["stderr"], &reply["value"]], ["warning\n", "{ a: 2, path: 'b/c' }"]);
    assert!(reply["stdout"] == "ü".repeat(99_999) + "\n");
    let error = node.run("fail()")["error"].take();
    assert!(
        error["name"] == "TypeError" && text(&error["traceback"]).contains("at fail"),
        "{error}"
    );
    assert_eq!(node.run("1 +")["error"]["name"], "SyntaxError");
    assert_eq!(node.value("(await import('node:path')).sep + ' import(x)'"), "'/ import(x)'");
    node.assert_interrupted("for (;;);");
    node.assert_interrupted("await new Promise(() => {})");
    assert_eq!(node.with("a = 3; throw 1", json!({"atomic": true}))["rolled_back"], true);
    assert_eq!(node.value("a"), "2");
    node.assert_dies("process.exit(5)", 5, "status 5");
    assert_eq!(node.value("typeof a"), "'undefined'");
}

#[test]
fn a_timeout_or_a_hang_up_interrupts_a_cell_and_only_an_atomic_one_loses_its_work() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let python = Repl(&sandbox, "python");
    python.value("x = 1");
    python.assert_interrupted("while True: pass");
    let call =
        sandbox.begin("code", json!({"code": "x += 1; open('begun', 'w')\nwhile True: pass"}));
    wait_until("the cell to start", || sandbox.run("ls") == "begun");
    drop(call);
    assert_eq!(python.value("x"), "2");

    let atomic = json!({"atomic": true, "timeout_ms": scaled_ms(1000)});
    for ending in ["1 / 0", "while True: pass", "import os; os._exit(0)"] {
        let reply =
            python.with(&format!("x = 9; open('made', 'w'); print(x)\n{ending}"), atomic.clone());
        assert!(reply["rolled_back"] == true && reply["stdout"] == "9\n", "{reply}");
    }
    assert_eq!(python.with("x += 1", json!({"atomic": true}))["rolled_back"], false);
    assert_eq!((python.value("x"), sandbox.run("ls")), ("3".into(), "begun".into()));
}

#[test]
fn a_cell_that_kills_its_interpreter_gets_the_cause_and_the_next_works() {
    let vmm = Vmm::linux().flag("--time-scale", scaled(0.2).as_secs_f64().max(1.0)).start();
    let sandbox = sandbox(&vmm);
    let python = Repl(&sandbox, "python");
    // Without numpy, it starts again sooner.
    sandbox.run("mv /usr/lib/python3/dist-packages/numpy /tmp");
    assert_eq!(
        python.assert_dies("import os; print('bye'); os._exit(3)", 3, "status 3")["stdout"],
        "bye\n"
    );
    python.assert_dies("import ctypes; ctypes.string_at(0)", 139, "signal 11");
    let shrink = "open('/sys/fs/cgroup%s/memory.max' % open('/proc/self/cgroup').read()[3:-1], 'wb', 0).write(b'30M')";
    python.value(shrink);
    python.assert_dies("a = []\nwhile True: a.append(b'x' * 9999999)", 137, "memory");
    python.value("import signal");
    let deaf = "signal.signal(2, signal.SIG_IGN)\nwhile True: pass";
    let reply = python.with(deaf, json!({"timeout_ms": scaled_ms(400)}));
    assert!(reply["timed_out"] == true && reply["error"]["name"] == "InterpreterDied", "{reply}");
    assert_eq!(python.value("1 + 1"), "2");

    sandbox.run("rm /usr/bin/node; pkill -x node; while pgrep -f 'interpreter nod[e]'; do :; done");
    let cell = json!({"language": "node", "code": "1"});
    assert_refused(sandbox.try_post("code", cell), "bad_request", "\"node\"");
}

#[test]
fn generators_are_reseeded_after_a_restore_unless_the_user_seeded_them() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let python = Repl(&sandbox, "python");
    let node = Repl(&sandbox, "node");
    python.value("import random, numpy");
    let draw = |sandbox: &Sandbox| {
        let python = Repl(sandbox, "python").value("random.random(), numpy.random.rand()");
        let node = Repl(sandbox, "node").value(
            "[Math.random(), c.randomUUID(), c.randomBytes(9).toString('hex'), c.randomInt(2 ** 40)].join()",
        );
        format!("{python},{node}").split(',').map(String::from).collect::<Vec<_>>()
    };
    node.value("const c = require('crypto')");
    draw(&sandbox);
    let distinct = || {
        sandbox.checkpoint();
        let fork = sandbox.fork(1).remove(0);
        let first = draw(&sandbox);
        sandbox.rollback();
        let draws = [first, draw(&sandbox), draw(&fork)];
        (0..6)
            .map(|at| draws.iter().map(|draw| &draw[at]).collect::<BTreeSet<_>>().len())
            .collect::<Vec<_>>()
    };
    assert_eq!(distinct(), [3; 6]);
    python.value("random.seed(0); numpy.random.seed(seed=0)");
    assert_eq!(distinct(), [1, 1, 3, 3, 3, 3]);
}

#[test]
#[ignore = "matplotlib is slow to start under emulation"]
fn figures_come_back_as_png_with_all_that_lies_outside_their_axes() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let python = Repl(&sandbox, "python");
    let reply = python.run(
        "import matplotlib.pyplot as plt\n\
         plt.figure(figsize=(2, 2)); plt.plot([1]); plt.show()\n\
         plt.figure(figsize=(2, 2)); plt.plot([1], label='x' * 60); plt.legend(loc=(1, 0))",
    );
    let width = |figure| {
        let png = BASE64_STANDARD.decode(text(figure)).unwrap();
        assert!(png.starts_with(b"\x89PNG\r\n"));
        u32::from_be_bytes(png[16..20].try_into().unwrap())
    };
    let widths: Vec<_> = reply["figures"].as_array().unwrap().iter().map(width).collect();
    assert!(matches!(widths[..], [150..250, 500..2000]), "{widths:?}");
    assert_eq!(python.run("1")["figures"], json!([]));
}

#[test]
fn idle_interpreters_never_wake_and_only_what_cells_start_keeps_a_sandbox_running() {
    let vmm = Vmm::linux().flag("--idle-suspend-ms", scaled_ms(400)).start();
    let sandbox = sandbox(&vmm);
    let python = Repl(&sandbox, "python");
    Repl(&sandbox, "node").value("1");
    python.value("import subprocess; child = subprocess.Popen(['sleep', '9999'])");
    let switches = "for p in $(cat /sys/fs/cgroup/calls/service-*/cgroup.procs); do grep -h ctxt /proc/$p/task/*/status; done";
    sandbox.run(&sleep(0.1));
    let before = sandbox.run(switches);
    thread::sleep(scaled(0.5));
    assert_eq!(sandbox.state(), "running");
    assert_eq!(sandbox.run(switches), before);
    python.value("child.kill(); child.wait()");
    wait_until("it to suspend", || sandbox.state() == "suspended");
    assert_eq!(python.value("child.returncode"), "-9");
}
