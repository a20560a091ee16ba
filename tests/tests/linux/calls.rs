//! What a call is given, and what it gives back.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coppice_tests::{Rng, assert_refused, json, scaled_ms, wait_until};

use crate::support::{Guest, finish, monitor, sandbox};

#[test]
fn a_call_returns_both_streams_and_its_status() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let output = sandbox.attempt("[[ $BASH ]] && echo out; echo err >&2; exit 3");
    assert_eq!((output.exit_code, &*output.stdout, &*output.stderr), (3, "out\n", "err\n"));
    assert!(!output.timed_out && !output.rolled_back && !output.truncated && !output.out_of_memory);
    assert_eq!(sandbox.attempt("kill -TERM $$").exit_code, 143);
}

#[test]
fn awkward_arguments_variables_and_folders_arrive_unchanged() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for text in ["-n", "", "a  b", "it's \"so\"", "$HOME `id` *", "one\ntwo\n", "\\ü🌳"] {
        assert_eq!(
            sandbox.exec(json!({"argv": ["printf", "[%s]", text]})).stdout,
            format!("[{text}]")
        );
        let output = sandbox.exec(json!({"argv": ["printenv", "X"], "env": {"X": text}}));
        assert_eq!(output.stdout, format!("{text}\n"));
        let folder = format!("/tmp/in {text}");
        sandbox.exec(json!({"argv": ["mkdir", folder]})).success();
        assert_eq!(
            sandbox.exec(json!({"argv": ["pwd"], "cwd": folder})).stdout,
            format!("{folder}\n")
        );
    }
    let mut long = vec!["x".repeat(100_000); 11];
    long[0] = "echo".into();
    assert_eq!(sandbox.exec(json!({"argv": long})).stdout.len(), 1_000_010);
}

#[test]
fn binary_input_comes_back_exactly_though_both_pipes_fill() {
    let vmm = monitor();
    let mut rng = Rng(1);
    let input = STANDARD.encode((0..2 << 20).map(|_| rng.below(256) as u8).collect::<Vec<_>>());
    let call = json!({"argv": ["tee", "/dev/stderr"], "stdin": input, "encoding": "base64"});
    let output = sandbox(&vmm).exec(call);
    assert!(output.success() == input && output.stderr == input);
}

#[test]
fn input_is_empty_by_default_and_may_go_unread() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    assert_eq!(sandbox.run("wc -c"), "0");
    let call = json!({"argv": ["head", "-c", "3"], "stdin": "x".repeat(1 << 20)});
    assert_eq!(sandbox.exec(call).success(), "xxx");
    assert_eq!(sandbox.run("echo next"), "next");
}

#[test]
fn a_call_starts_with_nothing_of_inits() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let argv = |argv: &[&str]| sandbox.exec(json!({"argv": argv})).success();
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    assert_eq!(
        argv(&["env"]),
        format!("HOME=/root\nLANG=C.UTF-8\nLOGNAME=root\n{path}\nUSER=root")
    );
    assert_eq!(argv(&["ls", "/proc/self/fd"]), "0\n1\n2\n3");
    let status = argv(&["cat", "/proc/self/status"]);
    for line in ["SigBlk:\t0000000000000000", "SigIgn:\t0000000000000000", "Umask:\t0022"] {
        assert!(status.contains(line), "{status}");
    }
    let rest =
        sandbox.run("pwd; nice; cat /proc/self/oom_score_adj; echo $(($(ps -o sid= $$) == $$))");
    assert_eq!(rest, "/root\n0\n0\n1");
}

#[test]
fn another_user_has_its_home_groups_and_a_working_system() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let run = |user: &str, command: &str| {
        sandbox.exec(json!({"command": command, "user": user, "stdin": "input"})).success()
    };
    assert_eq!(
        run("user", "echo $USER $HOME $PWD $(id -Gn)"),
        "user /home/user /home/user user users"
    );
    assert_eq!(run("1000:users", "echo $(id -un) $(id -gn)"), "user users");
    assert_eq!(run("4242", "echo $(id -u) $(id -g)"), "4242 0");
    assert_eq!(
        run("user", &format!("cat; wc -c <<END\n{}\nEND", "x".repeat(200_000))),
        "input200001"
    );
    assert_eq!(run("user", "cat /dev/stdin >/dev/stdout"), "input");
    run("user", "touch /tmp/a /dev/shm/a && ! touch /etc/a");
    run("user", "getent hosts localhost && getent hosts $HOSTNAME");
    assert!(run("user", "script -qc tty /dev/null </dev/null").starts_with("/dev/pts/"));
}

#[test]
fn a_program_that_cannot_run_ends_as_in_a_shell() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for (program, code) in
        [("no-such-tool", 127), ("/no/such", 127), ("/etc/passwd", 126), ("/tmp", 126)]
    {
        let output = sandbox.exec(json!({"argv": [program]}));
        assert!(output.exit_code == code && output.stderr.contains(program), "{output:?}");
    }
}

#[test]
fn a_call_that_cannot_start_is_refused_with_the_cause() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for (call, cause) in [
        (json!({"command": "true", "user": "nemo"}), "nemo"),
        (json!({"command": "true", "user": "user:crew"}), "crew"),
        (json!({"command": "true", "cwd": "/nowhere"}), "/nowhere"),
        (json!({"command": "true", "env": {"A=B": "c"}}), "A=B"),
        (json!({"argv": ["echo", "a\0b"]}), "NUL"),
    ] {
        assert_refused(sandbox.try_post("exec", call), "bad_request", cause);
    }
    assert_eq!(sandbox.run("echo fine"), "fine");
}

#[test]
fn output_beyond_the_limit_is_dropped_and_the_call_goes_on() {
    let vmm = monitor();
    let output = sandbox(&vmm).attempt("yes 123456789abcdef | head -c 9M; echo done >&2");
    assert_eq!((output.exit_code, output.truncated), (0, true));
    assert_eq!((output.stdout.len(), &*output.stderr), (8 << 20, "done\n"));
}

#[test]
fn a_timeout_kills_the_whole_tree_daemons_included() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let command = "trap '' TERM HUP; (setsid sleep 9999 &); sleep 9999 & echo so far; wait";
    let output = sandbox.exec(json!({"command": command, "timeout_ms": scaled_ms(500)}));
    assert_eq!((output.exit_code, output.timed_out, &*output.stdout), (124, true, "so far\n"));
    assert_eq!(sandbox.attempt("pgrep -x sleep").exit_code, 1);
}

#[test]
fn a_daemon_that_holds_stdout_outlives_its_call_and_can_still_write() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let daemon = "(read -r </run/go; head -c 1M /dev/zero && echo wrote >/run/daemon) &";
    assert_eq!(sandbox.run(&format!("mkfifo /run/go; {daemon} echo started")), "started");
    sandbox.run("echo >/run/go");
    wait_until("the daemon to finish", || sandbox.attempt("cat /run/daemon").stdout == "wrote\n");
}

#[test]
fn a_chatty_call_starves_no_other_and_dies_when_its_client_hangs_up() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let chatty = sandbox.start("exec yes", json!({"limits": {"output_bytes": u64::MAX}}));
    let waiting = sandbox.start("mkfifo /run/pipe; cat /run/pipe", json!({}));
    sandbox.run("until [[ -p /run/pipe ]]; do :; done; echo across >/run/pipe");
    assert_eq!(finish(waiting).success(), "across");
    sandbox.run("pgrep -x yes");
    drop(chatty);
    wait_until("the call to die", || sandbox.attempt("pgrep -x yes").exit_code == 1);
}
