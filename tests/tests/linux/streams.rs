//! Calls whose input and output flow while they run, and terminals.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use coppice_client::{Event, Stream};
use coppice_tests::{Output, Rng, User, json, scaled, scaled_ms, wait_until};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::support::{Guest, monitor, sandbox};

/// Reads to the end, and returns stdout and stderr too.
#[track_caller]
pub fn drain(call: &mut Stream) -> (Output, Vec<u8>, Vec<u8>) {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    loop {
        match call.receive().unwrap() {
            Event::Stdout(bytes) => stdout.extend(bytes),
            Event::Stderr(bytes) => stderr.extend(bytes),
            Event::End(reply) => return (json!(reply).into(), stdout, stderr),
        }
    }
}

/// Reads stdout until it has shown `wanted`.
#[track_caller]
pub fn expect(call: &mut Stream, wanted: &str) {
    let mut seen = String::new();
    while !seen.contains(wanted) {
        match call.receive() {
            Ok(Event::Stdout(bytes)) => seen += &String::from_utf8_lossy(&bytes),
            other => panic!("{other:?} after {seen:?}, with no {wanted:?}"),
        }
    }
}

#[test]
fn binary_input_and_output_flow_together_while_the_call_runs() {
    let vmm = monitor();
    let body = json!({"argv": ["tee", "/dev/stderr"], "interactive": true, "stdin": "first"});
    let mut call = sandbox(&vmm).stream("exec", body);
    let mut events = [call.receive().unwrap(), call.receive().unwrap()];
    events.sort_by_key(|event| matches!(event, Event::Stderr(_)));
    assert_eq!(events, [Event::Stdout("first".into()), Event::Stderr("first".into())]);

    let mut input = call.input();
    let mut rng = Rng(1);
    let bytes: Vec<_> = (0..2 << 20).map(|_| rng.below(256) as u8).collect();
    thread::scope(|scope| {
        scope.spawn(|| input.write_all(&bytes).and_then(|()| input.close()).unwrap());
        let (output, stdout, stderr) = drain(&mut call);
        assert!(output.exit_code == 0 && stdout == bytes && stderr == bytes, "{output:?}");
    });
}

#[test]
fn a_client_that_does_not_read_stalls_only_its_own_call_and_loses_nothing() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let mut slow = sandbox.stream("exec", json!({"command": "exec head -c 9M /dev/zero"}));
    let blocked = || sandbox.attempt("pgrep -x -r S head").exit_code == 0;
    wait_until("the writer to block", blocked);
    thread::sleep(scaled(0.2));
    wait_until("the writer to be blocked still", blocked);
    assert_eq!(sandbox.run("head -c 1M /dev/zero | tr '\\0' a").len(), 1 << 20);
    let (output, stdout, _) = drain(&mut slow);
    assert!(stdout.len() == 9 << 20 && !output.truncated, "{output:?}");
}

#[test]
fn a_call_that_does_not_read_stalls_only_its_own_client_and_dies_when_that_hangs_up() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let call = sandbox.stream("exec", json!({"argv": ["sleep", "9999"], "interactive": true}));
    let mut input = call.input();
    let sent = AtomicUsize::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            while input.write_all(&[0; 4096]).is_ok() {
                sent.fetch_add(4096, Relaxed);
            }
        });
        wait_until("init's share of the input", || sent.load(Relaxed) > 192 << 10);
        thread::sleep(scaled(0.1));
        let running = sandbox.attempt("pgrep -x sleep");
        drop(call);
        running.success();
    });
    assert!(sent.into_inner() < 2 << 20);
    wait_until("the call to die", || sandbox.attempt("pgrep -x sleep").exit_code == 1);
}

#[test]
fn many_calls_at_once_each_get_their_own_answer() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let start = |_| sandbox.stream("exec", json!({"argv": ["cat"], "interactive": true}));
    let mut calls: Vec<_> = (0..32).map(start).collect();
    for (index, call) in calls.iter_mut().enumerate() {
        write!(call.input(), "<{index}>").unwrap();
        expect(call, &format!("<{index}>"));
    }
    for call in &mut calls {
        call.input().close().unwrap();
        let (output, rest, _) = drain(call);
        assert_eq!((output.exit_code, rest), (0, vec![]));
    }
}

#[test]
fn a_streaming_call_takes_signals_and_can_be_atomic() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let command = "touch made; trap 'echo caught; exit 7' USR1; echo ready; while :; do :; done";
    let mut call = sandbox.stream("exec", json!({"command": command, "atomic": true}));
    expect(&mut call, "ready");
    call.input().signal(10).unwrap();
    let (output, rest, _) = drain(&mut call);
    assert_eq!((output.exit_code, output.rolled_back, &*rest), (7, true, &b"caught\n"[..]));
    assert_eq!(sandbox.run("ls"), "");
    let mut call = sandbox.stream("exec", json!({"argv": ["yes"], "timeout_ms": scaled_ms(50)}));
    assert!(drain(&mut call).0.timed_out);
}

#[test]
fn a_terminal_has_a_size_job_control_and_its_users_name_on_it() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let tty = json!({"rows": 30, "cols": 100});
    let body = json!({"argv": ["bash", "--norc"], "tty": tty, "interactive": true, "user": "user"});
    let mut call = sandbox.stream("exec", body);
    let mut keys = call.input();
    keys.write_all(b"echo $(stty size) $(stat -c %U $(tty)) $TERM >&2\n").unwrap();
    expect(&mut call, "30 100 user xterm\r\n");
    keys.resize(40, 120).unwrap();
    keys.write_all(b"sh -c 'stty size; exec sleep 9999'\n").unwrap();
    expect(&mut call, "40 120");
    keys.write_all(b"\x03").unwrap();
    expect(&mut call, "$ ");
    keys.write_all(b"exit\n").unwrap();
    assert_eq!(drain(&mut call).0.exit_code, 130);

    let output = sandbox.exec(json!({"command": "seq 20000", "tty": {}}));
    assert!(output.success().ends_with("19999\r\n20000"));
}

#[test]
fn exec_it_follows_our_terminal_and_puts_it_back() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let user = User::of(&vmm);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let resize = |ws_row| {
        tcsetwinsize(&terminal, Winsize { ws_row, ws_col: 90, ws_xpixel: 0, ws_ypixel: 0 }).unwrap()
    };
    let is_cooked = || tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ICANON);
    resize(33);
    let script = "trap 'stty size' WINCH; trap 'exit 5' INT; stty size; while :; do :; done";
    let mut command = user.command(&format!(
        "exec {} -it --timeout {} -- bash -c",
        sandbox.id,
        scaled(30.0).as_secs()
    ));
    command.arg(script).stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap());
    let mut child = command.spawn().unwrap();
    rustix::io::ioctl_fionbio(&screen, true).unwrap();
    let mut seen = Vec::new();
    let mut shows = |text: &str| {
        wait_until(text, || {
            let _ = screen.read_to_end(&mut seen);
            String::from_utf8_lossy(&seen).contains(text)
        })
    };
    shows("33 90");
    assert!(!is_cooked());
    resize(44);
    let pid = rustix::process::Pid::from_child(&child);
    rustix::process::kill_process(pid, rustix::process::Signal::WINCH).unwrap();
    shows("44 90");
    screen.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(5));
    assert!(is_cooked());

    let (_, closed) = std::io::pipe().unwrap();
    let status = user.command(&format!("exec {} -- yes", sandbox.id)).stdout(closed).status();
    assert_eq!(status.unwrap().code(), Some(141));
}

#[test]
fn in_every_mode_a_call_returns_when_its_command_ends_though_stdin_stays_open() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let user = User::of(&vmm);
    for flags in ["", "--json", "--atomic", "--atomic --json"] {
        let line = format!("exec -i {flags} {} -- head -n 1", sandbox.id);
        let mut child = user.command(&line).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        writeln!(stdin, "first").unwrap();
        wait_until(&line, || child.try_wait().unwrap().is_some());
        let ran = coppice_tests::Ran::from(child.wait_with_output().unwrap());
        assert!(ran.ends(0, "").stdout.contains("first"), "{ran:?}");
    }
}
