//! A monitor of a test's own.

pub(crate) mod sandbox;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::thread;

use coppice_client::{Client, Error, VmmProcess, folders};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Sandbox, WORKER, binary, descendants_named, eventually, scaled, text};

/// The flags and images of a monitor that has not started yet.
#[derive(Debug)]
pub struct Builder {
    descriptors: Option<u64>,
    folder: TempDir,
    flags: Vec<OsString>,
    program: PathBuf,
    unread_stdout: bool,
    wrapper: Vec<String>,
}

impl Builder {
    /// The monitor's temporary folder, for a test's files too.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Adds a flag, such as `--max-running`, with its value.
    pub fn flag(self, name: &str, value: impl ToString) -> Self {
        self.path_flag(name, value.to_string())
    }

    /// Adds a flag that has no value.
    pub fn switch(mut self, name: &str) -> Self {
        self.flags.push(name.into());
        self
    }

    /// Adds a flag whose value is a path.
    pub fn path_flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.flags.extend([name.into(), value.as_ref().into()]);
        self
    }

    /// Writes an image's description in the temporary folder, which [`Vmm::probe`] reads from.
    pub fn image(self, name: &str, description: Value) -> Self {
        let images = self.folder().join("images");
        fs::create_dir_all(&images).unwrap();
        fs::write(images.join(format!("{name}.json")), description.to_string()).unwrap();
        self
    }

    /// Runs another build of the monitor.
    pub fn program(mut self, program: PathBuf) -> Self {
        self.program = program;
        self
    }

    /// Makes the monitor's stdout a pipe that nobody reads, so [`Vmm::serial`] stays empty.
    pub fn unread_stdout(mut self) -> Self {
        self.unread_stdout = true;
        self
    }

    /// Limits the monitor's descriptors, as a jailer does.
    pub fn descriptors(mut self, limit: u64) -> Self {
        self.descriptors = Some(limit);
        self.under(&["prlimit", &format!("--nofile={limit}")])
    }

    /// Starts it through this command, if any, which must become the monitor.
    pub fn under(mut self, command: &[&str]) -> Self {
        self.wrapper = command.iter().map(ToString::to_string).collect();
        self
    }

    /// Starts the monitor, and waits until it is ready.
    pub fn start(self) -> Vmm {
        let log = self.folder().join("vmm.log");
        let mut command = Command::new(&self.program);
        if let [wrapper, arguments @ ..] = &self.wrapper[..] {
            command = Command::new(wrapper);
            command.args(arguments).arg(&self.program);
        }
        command
            .args(&self.flags)
            .current_dir(self.folder())
            .stdin(Stdio::piped())
            .stdout(File::create(self.folder().join("serial.log")).unwrap())
            .stderr(File::create(&log).unwrap());
        if self.unread_stdout {
            command.stdout(Stdio::piped());
        }
        let socket = self.folder().join("api.sock");
        let (mut process, _) = VmmProcess::spawn(&mut command, &socket, scaled(30.0))
            .unwrap_or_else(|error| panic!("{error}\n{}", read_lossy(&log)));
        Vmm {
            pid: process.pid(),
            stdin: process.take_stdin().unwrap(),
            process: Mutex::new(process),
            idle: Mutex::default(),
            setup: self,
        }
    }
}

/// What a monitor holds, as the kernel sees it. VMs and memory include its workers'.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open file descriptors.
    pub descriptors: usize,
    /// KVM virtual machines.
    pub vms: usize,
    /// Threads.
    pub threads: usize,
    /// Memory mappings.
    pub mappings: usize,
    /// Resident memory.
    pub resident_bytes: u64,
    /// The part of it that no file holds.
    pub anonymous_bytes: u64,
    /// Pages allocated to its memfds, mapped or not.
    pub memfd_bytes: u64,
}

/// A running monitor, killed on drop. Threads may share it: each request borrows a connection.
#[derive(Debug)]
pub struct Vmm {
    process: Mutex<VmmProcess>,
    pid: u32,
    stdin: ChildStdin,
    idle: Mutex<Vec<Client>>,
    setup: Builder,
}

impl Vmm {
    /// A monitor with the images and golden snapshots of the user's folders: Linux is `default`.
    pub fn linux() -> Builder {
        let image = folders::home().unwrap().join("images/default.json");
        assert!(image.is_file(), "{} is missing: run tools/setup", image.display());
        Self::builder()
    }

    /// A monitor with temporary images and golden snapshots: the probe, in 128 MiB, is `default`.
    pub fn probe() -> Builder {
        let builder = Self::builder();
        let images = builder.folder().join("images");
        let golden = builder.folder().join("golden");
        builder
            .path_flag("--images", images)
            .path_flag("--golden", golden)
            .image("default", json!({"kernel": binary("coppice-probe"), "memory_mib": 128}))
    }

    fn builder() -> Builder {
        Builder {
            descriptors: None,
            folder: TempDir::with_prefix("coppice-").unwrap(),
            flags: Vec::new(),
            program: binary("coppice-vmm"),
            unread_stdout: false,
            wrapper: Vec::new(),
        }
    }

    /// Kills the monitor, and returns what starts another with the same flags and folder.
    pub fn stop(mut self) -> Builder {
        std::mem::replace(&mut self.setup, Self::builder())
    }

    /// The monitor's temporary folder, for a test's files too.
    pub fn folder(&self) -> &Path {
        self.setup.folder()
    }

    /// The control socket.
    pub fn socket(&self) -> PathBuf {
        self.folder().join("api.sock")
    }

    /// The monitor's process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends the monitor a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid.cast_signed()).unwrap(), signal).unwrap();
    }

    /// Lowers one of the monitor's limits while `work` runs.
    pub fn limited<T>(&self, resource: Resource, limit: u64, work: impl FnOnce() -> T) -> T {
        let pid = Pid::from_raw(self.pid.cast_signed());
        let own = self.setup.descriptors.filter(|_| resource == Resource::Nofile);
        let maximum = own.or(getrlimit(resource).maximum);
        let usual = prlimit(pid, resource, Rlimit { current: Some(limit), maximum }).unwrap();
        let outcome = work();
        prlimit(pid, resource, usual).unwrap();
        outcome
    }

    /// Opens a connection for the caller alone. A reply may take 120 scaled seconds.
    pub fn connect(&self) -> Client {
        self.try_connect().unwrap()
    }

    fn try_connect(&self) -> Result<Client, Error> {
        let client = Client::connect(self.socket())?;
        client.set_timeout(Some(scaled(120.0))).map(|()| client)
    }

    fn with_client<T>(
        &self,
        work: impl FnOnce(&mut Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let idle = self.idle.lock().unwrap().pop();
        let mut client = idle.map_or_else(|| self.try_connect(), Ok)?;
        let result = work(&mut client);
        if matches!(result, Ok(_) | Err(Error::Api { .. })) {
            self.idle.lock().unwrap().push(client);
        }
        result
    }

    /// Sends a request that may be refused. A `body` of null is not sent.
    pub fn try_request(&self, method: &str, path: &str, body: Value) -> Result<Value, Error> {
        let body = Some(&body).filter(|body| !body.is_null());
        self.with_client(|client| client.request(method, path, body))
    }

    /// Sends a request that must succeed.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Value) -> Value {
        match self.try_request(method, path, body) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {path}: {error:?}"),
        }
    }

    /// Sends a `GET`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path, Value::Null)
    }

    /// Sends a `GET` whose reply is text.
    #[track_caller]
    pub fn get_text(&self, path: &str) -> String {
        self.with_client(|client| client.get_text(path)).unwrap()
    }

    /// Sends a `POST`.
    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.request("POST", path, body)
    }

    /// Sends a `PUT`.
    #[track_caller]
    pub fn put(&self, path: &str, body: Value) -> Value {
        self.request("PUT", path, body)
    }

    /// Sends a `DELETE`.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request("DELETE", path, Value::Null);
    }

    /// Creates a sandbox of the image `default`.
    #[track_caller]
    pub fn create(&self) -> Sandbox<'_> {
        self.create_with(json!({}))
    }

    /// Creates a sandbox with these fields.
    #[track_caller]
    pub fn create_with(&self, body: Value) -> Sandbox<'_> {
        self.try_create(body).unwrap()
    }

    /// Asks for a sandbox with these fields.
    pub fn try_create(&self, body: Value) -> Result<Sandbox<'_>, Error> {
        let reply = self.try_request("POST", "/v1/sandboxes", body)?;
        Ok(self.sandbox(&text(&reply["id"])))
    }

    /// A handle for an id or a name, such as `default`.
    pub fn sandbox(&self, id: &str) -> Sandbox<'_> {
        Sandbox { vmm: self, id: id.into() }
    }

    /// Every sandbox.
    pub fn sandboxes(&self) -> Vec<Value> {
        self.list("sandboxes")
    }

    /// Every snapshot, oldest first.
    pub fn snapshots(&self) -> Vec<Value> {
        self.list("snapshots")
    }

    fn list(&self, kind: &str) -> Vec<Value> {
        serde_json::from_value(self.get(&format!("/v1/{kind}"))[kind].take()).unwrap()
    }

    /// One series of the metrics, such as `coppice_sandboxes{state="running"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.get_text("/v1/metrics");
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in:\n{metrics}")).parse().unwrap()
    }

    /// Its workers, spare and retired ones included.
    pub fn workers(&self) -> Vec<u32> {
        descendants_named(self.pid, WORKER)
    }

    /// What the monitor holds now.
    pub fn usage(&self) -> Usage {
        use std::os::unix::fs::MetadataExt;

        let process = PathBuf::from(format!("/proc/{}", self.pid));
        let entries = |name| fs::read_dir(process.join(name)).unwrap().flatten();
        let mut memfds = std::collections::HashMap::new();
        let mut descriptors = 0;
        let mut vms = 0;
        for entry in entries("fd") {
            let target = fs::read_link(entry.path()).unwrap_or_default();
            let target = target.to_string_lossy();
            descriptors += 1;
            vms += usize::from(target == "anon_inode:kvm-vm");
            if target.starts_with("/memfd:")
                && let Ok(file) = fs::metadata(entry.path())
            {
                memfds.insert(file.ino(), file.blocks() * 512);
            }
        }
        let workers = self.workers();
        let of_workers: u64 = workers.iter().map(|&pid| resident_and_anonymous(pid).1).sum();
        let (resident, anonymous) = resident_and_anonymous(self.pid);
        Usage {
            descriptors,
            vms: vms + workers.len(),
            threads: entries("task").count(),
            mappings: read_lossy(&process.join("maps")).lines().count(),
            resident_bytes: resident + of_workers,
            anonymous_bytes: anonymous + of_workers,
            memfd_bytes: memfds.values().sum(),
        }
    }

    /// Types on the serial console of `default`.
    pub fn serial_write(&self, input: &str) {
        (&self.stdin).write_all(input.as_bytes()).unwrap();
    }

    /// All that the monitor has written to stdout: the serial console of `default`.
    pub fn serial(&self) -> String {
        read_lossy(&self.folder().join("serial.log"))
    }

    /// All that the monitor has written to stderr.
    pub fn log(&self) -> String {
        read_lossy(&self.folder().join("vmm.log"))
    }

    /// How the monitor ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.process.lock().unwrap().try_wait().unwrap()
    }

    /// Waits for the monitor to end by itself.
    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        let mut process = self.process.lock().unwrap();
        eventually(|| process.try_wait().unwrap().ok_or_else(|| "the monitor still runs".into()))
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        if thread::panicking() {
            for (name, output) in [("log", self.log()), ("serial console", self.serial())] {
                let lines: Vec<_> = output.lines().collect();
                let tail = lines[lines.len().saturating_sub(40)..].join("\n");
                eprintln!("--- the monitor's {name} ---\n{tail}");
            }
        }
    }
}

/// Zeros for a process that has gone.
fn resident_and_anonymous(pid: u32) -> (u64, u64) {
    let statm = read_lossy(format!("/proc/{pid}/statm").as_ref());
    let bytes =
        |field| statm.split(' ').nth(field).map_or(0, |it| it.parse::<u64>().unwrap() * 4096);
    (bytes(1), bytes(1) - bytes(2))
}

fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
