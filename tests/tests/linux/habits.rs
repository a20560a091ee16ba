//! What models write, and what agents do first, in the default image.

use coppice_tests::{json, text};

use crate::code::Repl;
use crate::support::{Guest, monitor, sandbox, sandbox_with};

/// Each is a cell, its stdout and its value.
#[track_caller]
fn assert_cells(repl: &Repl, cells: &[(&str, &str, &str)]) {
    for &(code, stdout, value) in cells {
        let reply = repl.run(code);
        assert!(reply["exit_code"] == 0 && reply["stderr"] == "", "{code}: {reply}");
        assert_eq!(text(&reply["stdout"]), stdout, "{code}");
        assert_eq!(reply["value"].as_str().unwrap_or_default(), value, "{code}");
    }
}

#[test]
fn code_for_a_notebook_or_a_script_runs_as_a_cell_and_gives_all_of_its_output() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let python = [
        ("import asyncio\nawait asyncio.sleep(0, 3)", "", "3"),
        ("async def main(): return 4\nasyncio.run(main())", "", "4"),
        ("%matplotlib inline\nif True:\n    !echo hi\nx = '''\n!text'''\nx", "hi\n", r"'\n!text'"),
        ("%%bash\necho $((1 + 1))", "2\n", ""),
        ("%cd /etc\n!pwd\n%cd", "/etc\n", ""),
        (
            "import sys\nif __name__ == '__main__': print(__file__); sys.exit(0)",
            "/root/cell.py\n",
            "",
        ),
        ("len(x)", "", "6"),
    ];
    assert_cells(&Repl(&sandbox, "python"), &python);
    let node = [
        (
            "import os, { EOL as end } from 'os'\nimport * as path from 'node:path'; end + path.sep",
            "",
            r"'\n/'",
        ),
        ("export const a = 'import x from \"y\"'; a", "", r#"'import x from "y"'"#),
        ("import.meta.url", "", "'file:///root/cell.mjs'"),
        ("void setTimeout(() => console.log('late'), 200)", "late\n", ""),
        ("require('fs').stat('/', () => console.log('called back'))", "called back\n", ""),
        (
            "async function main() { await 0; console.log(1) }\nif (require.main === module) main()",
            "1\n",
            "",
        ),
        ("console.log(1); process.exit(0); console.log(2)", "1\n", ""),
        ("a.length", "", "17"),
    ];
    assert_cells(&Repl(&sandbox, "node"), &node);
}

#[test]
fn a_cell_sees_the_settings_and_packages_that_a_new_interpreter_would() {
    let vmm = monitor();
    let sandbox = sandbox_with(&vmm, json!({"env": {"TZ": "JST-9", "PYTHONPATH": "/srv"}}));
    // Without numpy, it starts again sooner.
    sandbox.run("mv /usr/lib/python3/dist-packages/numpy /tmp; echo 'x = 5' >/srv/early.py");
    let python = Repl(&sandbox, "python");
    assert_eq!(python.value("import early, time; early.x, time.localtime(0).tm_hour"), "(5, 9)");
    let site = "/root/.local/lib/python3.11/site-packages";
    sandbox.run(&format!(
        "mkdir -p {site}; echo 'x = 7' >{site}/late.py; echo /opt >{site}/a.pth; echo 'x = 8' >/opt/linked.py"
    ));
    assert_eq!(python.value("import late, linked; early.x, late.x, linked.x"), "(5, 7, 8)");
    assert_eq!(Repl(&sandbox, "JavaScript").value("new Date(0).getHours()"), "9");
}

#[test]
fn the_usual_first_steps_find_what_they_need() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("for p in pytest g++ make rg jq patch zip unzip xz bzip2 zstd ssh; do type $p || exit; done");
    sandbox.run(
        "git init -q /srv && git -C /srv commit --allow-empty -m a && ls .cache/matplotlib/font*",
    );
    sandbox.run("type npm npx git; ls /usr/lib/python3*/ensurepip /usr/share/python-wheels/pip-*");
    let edited = sandbox.run(
        "sed -i '$a 10.1.2.3 db' /etc/hosts; echo mine >/etc/new; mv /etc/new /etc/hostname
        getent hosts db; cat /etc/hostname",
    );
    assert_eq!(edited.split_whitespace().collect::<Vec<_>>(), ["10.1.2.3", "db", "mine"]);
    sandbox.fork(1)[0].run("getent hosts db && getent hosts $(uname -n)");
}

#[test]
#[ignore = "takes minutes in the lab"]
fn a_venv_gets_pip_and_an_npm_project_runs() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    assert!(sandbox.run("python3 -m venv v && v/bin/pip --version").contains("/root/v/"));
    let npm = "npm init -y >/dev/null && npm pkg set scripts.test='echo ran' && npm -s test";
    assert_eq!(sandbox.run(npm), "ran");
    let cpp = "echo '#include <string>\nint main() { return std::string().size(); }' >a.cpp";
    sandbox.run(&format!("{cpp} && make a && ./a"));
    let pip = Repl(&sandbox, "python").run("%pip --version\nimport pandas; pandas.DataFrame([1])");
    assert!(text(&pip["stdout"]).starts_with("pip "), "{pip}");
    assert!(text(&pip["displays"][0]["html"]).contains("<table"), "{pip}");
}

#[test]
fn a_script_that_cannot_be_run_says_why() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for (start, cause) in
        [(r"#!/bin/sh\r", "CRLF"), (r"\xef\xbb\xbf#!/bin/sh", "BOM"), ("#!/bin/gone", "/bin/gone")]
    {
        sandbox
            .attempt(&format!(r"printf '{start}\ntrue\n' >/usr/bin/job; chmod +x /usr/bin/job"))
            .success();
        let output = sandbox.exec(json!({"argv": ["job"]}));
        assert!(output.exit_code == 126 && output.stderr.contains(cause), "{output:?}");
    }
}
