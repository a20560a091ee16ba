//! Each command, against a monitor that runs the probe.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use coppice_tests::{Ran, User, Vmm, json, number, text, wait_until};
use rustix::process::{Pid, Signal, kill_process};

#[test]
fn a_sandbox_is_checkpointed_rolled_back_forked_and_removed() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    let id = user.run("up --name box");
    assert_eq!(vmm.sandbox("box").info()["id"], id);
    user.run("exec box -- poke 0x400000 1");
    let first = user.run("checkpoint box --name first");
    user.run("exec box -- poke 0x400000 2");
    assert_eq!(user.run("rollback box"), first);
    assert_eq!(user.run("exec box -- peek 0x400000"), "1");

    user.run("exec box -- poke 0x400000 3");
    let children = user.run("fork box -n 3");
    assert_eq!(children.lines().count(), 3);
    for child in children.lines() {
        assert_eq!(user.run(&format!("exec {child} -- peek 0x400000")), "3");
    }
    assert_eq!(user.json("rollback box first")["snapshot"], first);
    assert_eq!(user.json("suspend box")["state"], "suspended");
    assert!(user.run("verify box").starts_with("clean"));

    assert_eq!(user.run(&format!("rm box {children}")), "");
    assert!(vmm.sandboxes().is_empty());
    assert_eq!(user.run("run --from first -- peek 0x400000"), "1");
    assert_eq!(user.json("rm first"), json!({"removed": [first]}));
}

#[test]
fn shapes_labels_and_times_to_live_reach_the_monitor_and_show_in_ls() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    let sandbox = user.json("up --name box --cpus 2 --memory 0.25G --label a=b=c --ttl 2h");
    assert_eq!((number(&sandbox["vcpus"]), number(&sandbox["memory_mib"])), (2, 256));
    assert!((7_000_000..=7_200_000).contains(&number(&sandbox["expires_in_ms"])));
    user.run("checkpoint box --name saved --label step=1 --ttl 1h");
    assert_eq!(vmm.get("/v1/snapshots/saved")["labels"], json!({"step": "1"}));
    user.command("fork box --suspended --label").arg("note=two\nlines").output().unwrap();

    let listing = user.run("ls");
    assert_eq!(listing.lines().count(), 3, "{listing}");
    for shown in [&text(&sandbox["id"]), "box", "256 MiB", "a=b=c", "suspended", r"two\nlines"] {
        assert!(listing.contains(shown), "{shown} is not in:\n{listing}");
    }
    assert_eq!(user.json("ls")["sandboxes"].as_array().unwrap().len(), 2);
}

#[test]
fn exec_exits_with_the_commands_status_and_says_what_else_happened() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.run("up --name box");
    let plain = user.try_run("exec box -- exit 42");
    assert_eq!((plain.status, &*plain.stdout, &*plain.stderr), (Some(42), "42\n", ""));
    user.try_run("exec box --atomic -- exit 3 10 1 1").ends(3, "rolled back");
    user.try_run("exec box --timeout 0.1 -- sleep 0xffffffffffff").ends(124, "timed out");
    user.try_run("exec box --atomic -- crash").ends(255, "the guest failed");

    let ran = user.try_run("exec box --atomic --json -- exit 3");
    let reply: serde_json::Value = serde_json::from_str(&ran.ends(3, "").stdout).unwrap();
    assert_eq!((&reply["stdout"], &reply["rolled_back"]), (&json!("3\n"), &json!(true)));
}

#[test]
fn our_own_failures_exit_125_from_a_call_and_name_their_cause() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.run("up --name box");
    user.try_run("exec nobody -- echo").ends(125, "nobody");
    user.try_run("exec box --timeout soon -- echo").ends(125, "--timeout");
    user.try_run("run --image nothing -- echo").ends(125, "nothing");
    user.try_run("rollback box nowhere").ends(1, "nowhere");
    user.try_run("up --memory lots").ends(2, "--memory");
    assert_eq!(vmm.sandboxes().len(), 1);
}

#[test]
fn a_name_is_only_ever_a_name() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.run("up --name box");
    for name in ["", "box/", "box?x", "%62ox", "../sandboxes/box", "box HTTP/1.1\r\n\r\n"] {
        Ran::from(user.command("rm").arg(name).output().unwrap()).ends(1, "coppice:");
    }
    assert_eq!(vmm.sandboxes().len(), 1);
}

#[test]
fn rm_removes_what_it_can_and_will_not_guess() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.run("up --name twin");
    user.run("checkpoint twin --name twin");
    user.run("up --name other");
    user.try_run("rm twin nobody other").ends(1, "both").ends(1, "nobody");
    assert_eq!((vmm.sandboxes().len(), vmm.snapshots().len()), (1, 2));
}

#[test]
fn tree_shows_each_snapshots_size_and_who_stands_on_it() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    let sandbox = vmm.create_with(json!({"name": "box"}));
    sandbox.run("dirty 2560 1 1");
    let large = sandbox.checkpoint_with(json!({"name": "large"}));
    for _ in 0..300 {
        sandbox.checkpoint();
    }
    let drawing = user.run("tree");
    let lines: Vec<_> = drawing.lines().collect();
    assert_eq!(lines.len(), 303);
    assert!(lines[1].starts_with(&format!("● {} large  own ", large.id)), "{}", lines[1]);
    assert!(lines[1].contains("10 MiB"), "{}", lines[1]);
    assert_eq!(lines[302], format!("└─○ {} box  running", sandbox.id));
    assert_eq!(user.json("tree")["snapshots"], json!(vmm.snapshots()));
}

#[test]
fn run_removes_its_sandbox_however_it_ends() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    assert_eq!(user.run("run -- echo hello"), "hello");
    user.try_run("run -- exit 7").ends(7, "");
    user.try_run("run -- crash").ends(255, "the guest failed");
    assert!(vmm.sandboxes().is_empty());
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut run = user.command("run -- sleep 0xffffffffffff");
        // SAFETY: `signal` is safe after a fork. A shell has a background job ignore this one.
        let heed = || unsafe {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        };
        // SAFETY: as above.
        let mut run = unsafe { run.pre_exec(heed) }.spawn().unwrap();
        wait_until("its sandbox", || !vmm.sandboxes().is_empty());
        kill_process(Pid::from_child(&run), signal).unwrap();
        assert_eq!(run.wait().unwrap().signal(), Some(signal.as_raw()));
        wait_until("the end of its lease", || vmm.sandboxes().is_empty());
    }
}

#[test]
fn a_slow_first_use_of_an_image_says_what_it_is_waiting_for() {
    let image = json!({"memory_mib": 32, "warm": [["sleep", "8000000000"]]});
    let vmm = Vmm::probe().image("slow", image).start();
    let first = User::of(&vmm).try_run("run --image slow -- echo ready");
    assert_eq!(first.ends(0, "the image slow").ends(0, "golden snapshot").stdout, "ready\n");
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    let user = User::new("home");
    for shell in ["bash", "zsh", "fish"] {
        let script = user.run(&format!("completions {shell}"));
        assert!(script.contains("rollback") && script.contains("atomic"), "{shell}");
    }
    user.try_run("completions csh").ends(2, "bash");
}

#[test]
fn mcp_refuses_flags_that_cannot_work_before_it_serves() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.try_run("mcp --sandbox nobody").ends(1, "nobody");
    user.try_run("mcp --sandbox box --cpus 2").ends(2, "--cpus");
    user.try_run("mcp --sandbox box --network open").ends(2, "--network");
    assert_eq!(user.run("mcp"), "");
}

#[test]
fn a_closed_stdout_is_no_failure_but_a_full_one_is() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.run("up --name box");
    for line in ["ls", "tree --json", "--help", "exec box -- print 200000", "verify box"] {
        let (_, closed) = io::pipe().unwrap();
        let ran = Ran::from(user.command(line).stdout(closed).output().unwrap());
        assert!(ran.status == Some(0) && !ran.stderr.contains("panic"), "{line}: {ran:?}");
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    Ran::from(user.command("ls").stdout(full).output().unwrap()).ends(1, "No space");
}

/// A sound monitor never finds a difference, so the report comes from a stand-in for its socket.
#[test]
fn verify_fails_and_names_the_page_when_the_monitor_reports_one() {
    let user = User::new("home");
    let socket = user.home.join("reporter.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    let user = user.with("COPPICE_SOCKET", socket);
    let verify = user.command("verify box").spawn().unwrap();

    let (mut stream, _) = listener.accept().unwrap();
    assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
    let report = json!({"clean": false, "pages": 9, "blocks": 0, "dirty_pages": 1, "untracked_pages": [7], "untracked_blocks": []});
    let report = report.to_string();
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{report}", report.len()).unwrap();
    assert!(Ran::from(verify.wait_with_output().unwrap()).ends(1, "").stdout.contains("page 7"));
}

#[test]
fn with_a_named_socket_nothing_is_ever_started() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    assert_eq!(user.json("down"), json!({"stopped": true}));
    assert!(vmm.wait_for_exit().success());
    user.try_run("up").ends(1, "COPPICE_SOCKET");
    user.try_run("run -- echo").ends(125, "COPPICE_SOCKET");
    assert_eq!(fs::read_dir(&user.home).unwrap().count(), 0);
}

#[test]
fn an_atomic_call_that_waits_for_its_input_holds_up_no_other() {
    let vmm = Vmm::probe().start();
    let user = User::of(&vmm);
    user.run("up --name box");
    let mut consumer = user.command("exec box --atomic -i -- echo second").spawn().unwrap();
    // More than a pipe holds, so it has started to read.
    consumer.stdin.as_ref().unwrap().write_all(&[0; 100_000]).unwrap();
    assert_eq!(user.run("exec box -- echo first"), "first");
    assert!(consumer.try_wait().unwrap().is_none());
    assert_eq!(Ran::from(consumer.wait_with_output().unwrap()).ends(0, "").stdout.trim(), "second");
}

#[test]
fn a_forward_turns_away_another_user_unless_it_is_public() {
    let user = User::with_probe("home");
    user.run("up --name box");
    for (flag, uid, is_refused) in [("", 65534, true), ("", 0, false), ("--public", 65534, false)] {
        let mut forward = user.command(&format!("forward box :80 {flag}")).spawn().unwrap();
        let mut printed = BufReader::new(forward.stdout.take().unwrap()).lines();
        let address = printed.next().unwrap().unwrap();
        let mut peer = Command::new("bash");
        peer.arg("-c").arg(format!("cat </dev/tcp/{}", address.replace(':', "/")));
        let heard = Ran::from(peer.uid(uid).current_dir("/").output().unwrap());
        forward.kill().unwrap();
        let notices = Ran::from(forward.wait_with_output().unwrap()).stderr;
        // The probe has no ports, and says so to whoever reaches it.
        assert_eq!(heard.stdout.is_empty(), is_refused, "{heard:?}");
        assert_eq!(notices.contains("refused the user 65534"), is_refused, "{notices}");
    }
}
