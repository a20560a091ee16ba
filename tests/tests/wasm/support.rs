//! A runner of a test's own, and requests for it.

use std::fs;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

pub use coppice_tests::{json, scaled, scaled_ms, wait_until};
pub use coppice_wasm_wire::{Capability, End, Grants, Limits, Reply, Request, decode, encode};

/// `tests/wasm/trial.c`, for both generations of WASI.
pub const TRIALS: [&str; 2] = ["tests/command.wasm", "tests/component.wasm"];
/// The same, with so few imports that its instance is reset, not made anew.
pub const FILTER: &str = "tests/filter.wasm";
/// `tests/wasm/evaluate.py`.
pub const PYTHON: &str = "python/python.cwasm";

/// Something under `target/wasm`.
pub fn built(name: &str) -> PathBuf {
    let path = coppice_tests::checkout().join("target/wasm").join(name);
    assert!(path.is_file(), "{} is not built: run tests/wasm/build", path.display());
    path
}

/// A request with generous limits and no grants.
pub fn tool(name: &str) -> Request {
    Request {
        tool: "tool".into(),
        module: built(name).to_str().unwrap().into(),
        args: Vec::new(),
        stateful: false,
        atomic: false,
        limits: Limits {
            timeout_ms: scaled_ms(60_000),
            memory_bytes: 128 << 20,
            output_bytes: 1 << 20,
            fuel: None,
        },
        grants: Grants::default(),
        input: Vec::new(),
    }
}

pub struct Runner {
    process: Child,
    folder: TempDir,
}

impl Runner {
    pub fn start() -> Self {
        let folder = TempDir::with_prefix("coppice-").unwrap();
        let socket = OwnedFd::from(UnixListener::bind(folder.path().join("socket")).unwrap());
        let mut command = Command::new(built("shipped/coppice-wasm"));
        command.arg("serve").env("RUNNERS_OWN", "secret").stdin(socket);
        Self { process: command.spawn().unwrap(), folder }
    }

    /// A path in a folder of the test's own.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().into()
    }

    /// Sends bytes as init does.
    pub fn send(&self, bytes: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(self.path("socket")).unwrap();
        stream.set_read_timeout(Some(scaled(90.0))).unwrap();
        stream.write_all(bytes).unwrap();
        let _ = stream.shutdown(Shutdown::Write);
        stream
    }

    pub fn begin(&self, tool: &Request, input: &str) -> UnixStream {
        self.send(&encode(&Request { input: input.into(), ..tool.clone() }).unwrap())
    }

    pub fn call(&self, tool: &Request, input: &str) -> Reply {
        decode(self.begin(tool, input)).unwrap()
    }

    /// The stdout of a call that must succeed.
    #[track_caller]
    pub fn run(&self, tool: &Request, input: &str) -> String {
        let reply = self.call(tool, input);
        assert_eq!(reply.end, End::Exit(0), "{input}: {}", String::from_utf8_lossy(&reply.stderr));
        String::from_utf8(reply.stdout).unwrap()
    }

    /// Asserts that a call exits with 1, and names `cause` on stderr.
    #[track_caller]
    pub fn fails(&self, tool: &Request, input: &str, cause: &str) {
        let reply = self.call(tool, input);
        let said = String::from_utf8_lossy(&reply.stderr);
        assert!(reply.end == End::Exit(1) && said.contains(cause), "{:?}: {said}", reply.end);
    }

    #[track_caller]
    pub fn refuses(&self, tool: &Request, cause: &str) {
        let end = self.call(tool, "").end;
        assert!(matches!(&end, End::Unusable(why) if why.contains(cause)), "{end:?}");
    }

    /// How often its threads have been scheduled, and whether any wants to be.
    pub fn activity(&self) -> (u64, bool) {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status")).ok();
        let all: String = threads.flatten().filter_map(status).collect();
        let switches = all.lines().filter_map(|line| line.split_once("ctxt_switches:"));
        let switches = switches.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum();
        (switches, all.contains("(running)"))
    }

    /// Waits for a while in which no thread of it runs at all.
    #[track_caller]
    pub fn await_stillness(&self) {
        wait_until("the runner to be still", || {
            let (before, _) = self.activity();
            std::thread::sleep(scaled(0.5));
            self.activity() == (before, false)
        });
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
