//! What the Linux tests share.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use coppice_tests::{Client, Output, Sandbox, Value, Vmm, json, scaled, wait_until};

/// One size for nearly every test, since each shape has a golden snapshot to boot.
pub const MEMORY_MIB: u64 = 256;
const SERVER_PORT: u32 = 7000;

pub fn monitor() -> Vmm {
    Vmm::linux().start()
}

pub fn sandbox(vmm: &Vmm) -> Sandbox<'_> {
    sandbox_with(vmm, json!({}))
}

pub fn sandbox_with(vmm: &Vmm, mut fields: Value) -> Sandbox<'_> {
    fields["memory_mib"] = MEMORY_MIB.into();
    vmm.create_with(fields)
}

/// A sandbox with `guest/server.py` in the background, which [`Connection::open`] reaches.
pub fn served_sandbox(vmm: &Vmm, vcpus: u64) -> Sandbox<'_> {
    let sandbox = sandbox_with(vmm, json!({"vcpus": vcpus, "vsock_path": vsock_path(vmm)}));
    sandbox.start_server();
    sandbox
}

pub fn vsock_path(vmm: &Vmm) -> PathBuf {
    vmm.folder().join("vsock.sock")
}

/// Things to do in a Linux guest.
pub trait Guest {
    /// Runs a command that may fail.
    fn attempt(&self, command: &str) -> Output;
    /// Compiles a C program to `/usr/local/bin/NAME`.
    fn install(&self, name: &str, source: &str);
    /// Leaves `guest/server.py` running.
    fn start_server(&self);
    /// Has that server evaluate a Python expression, by way of a call.
    fn ask(&self, expression: &str) -> String;
    /// Makes a call with these fields, and returns once `command` is about to run.
    fn start(&self, command: &str, fields: Value) -> Client;
    fn assert_quiet_kernel(&self);
}

impl Guest for Sandbox<'_> {
    fn attempt(&self, command: &str) -> Output {
        self.exec(json!({"command": command}))
    }

    fn install(&self, name: &str, source: &str) {
        let argv = ["gcc", "-pipe", "-x", "c", "-", "-o", &format!("/usr/local/bin/{name}")];
        self.exec(json!({"argv": argv, "stdin": source})).success();
    }

    fn start_server(&self) {
        self.exec(
            json!({"argv": ["python3", "-S", "-"], "stdin": include_str!("guest/server.py")}),
        )
        .success();
    }

    #[track_caller]
    fn ask(&self, expression: &str) -> String {
        let command = format!(
            r#"exec 3<>/dev/tcp/127.0.0.1/{SERVER_PORT} && echo "$Q" >&3 && read -r -u 3 && echo "$REPLY""#
        );
        value_of(&self.exec(json!({"command": command, "env": {"Q": expression}})).success())
    }

    fn start(&self, command: &str, mut fields: Value) -> Client {
        // The console is the one way out of a guest that an atomic call has to itself.
        let mark = format!("started-{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos());
        fields["command"] = format!("echo {mark} >/dev/ttyS0; {command}").into();
        let call = self.begin("exec", fields);
        wait_until("the call to start", || self.console().contains(&mark));
        call
    }

    #[track_caller]
    fn assert_quiet_kernel(&self) {
        assert_no_complaint(&self.run("dmesg"));
    }
}

/// Waits for a call that was begun earlier.
#[track_caller]
pub fn finish(mut call: Client) -> Output {
    call.receive().unwrap().into()
}

/// A `sleep` command for this many scaled seconds.
pub fn sleep(seconds: f64) -> String {
    format!("sleep {}", scaled(seconds).as_secs_f64())
}

#[track_caller]
pub fn assert_no_complaint(kernel_log: &str) {
    const COMPLAINTS: [&str; 12] = [
        "WARNING:",
        "BUG:",
        "Call Trace",
        " stall",
        "lockup",
        "starved",
        "EXT4-fs error",
        "EXT4-fs warning",
        "I/O error",
        "timekeeping watchdog",
        "Marking clocksource",
        "nobody cared",
    ];
    for complaint in COMPLAINTS {
        assert!(!kernel_log.contains(complaint), "{complaint:?} in:\n{kernel_log}");
    }
}

#[track_caller]
fn value_of(reply: &str) -> String {
    let value = reply.strip_prefix('=');
    value.unwrap_or_else(|| panic!("the server said {reply:?}")).trim().into()
}

/// A user's own vsock connection to the server of [`served_sandbox`].
pub struct Connection(BufReader<UnixStream>);

impl Connection {
    /// Tries only once.
    #[track_caller]
    pub fn open(vmm: &Vmm) -> Self {
        let stream = UnixStream::connect(vsock_path(vmm)).unwrap();
        stream.set_read_timeout(Some(scaled(30.0))).unwrap();
        let mut connection = Self(BufReader::new(stream));
        connection.send(&format!("CONNECT {SERVER_PORT}"));
        let greeting = connection.line();
        assert!(greeting.starts_with("OK "), "refused: {greeting:?}");
        connection
    }

    pub fn send(&mut self, line: &str) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn receive(&mut self) -> String {
        value_of(&self.line())
    }

    #[track_caller]
    pub fn ask(&mut self, expression: &str) -> String {
        self.send(expression);
        self.receive()
    }

    /// Reads to the end, which must come.
    #[track_caller]
    pub fn assert_ends(mut self) {
        if let Err(error) = std::io::copy(&mut self.0, &mut std::io::sink()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    }

    #[track_caller]
    fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        line
    }
}
