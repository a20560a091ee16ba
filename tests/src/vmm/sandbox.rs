//! The routes of one sandbox.

use coppice_client::{Client, Error, Stream, segment};
use serde_json::{Value, json};

use crate::{Vmm, number, text};

/// What a call returned.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "these are the reply's fields")]
pub struct Output {
    pub exit_code: i64,
    pub stdout: String,
    pub stderr: String,
    pub timed_out: bool,
    pub rolled_back: bool,
    pub out_of_memory: bool,
    pub exceeded: Option<String>,
    pub truncated: bool,
    pub guest_failure: Option<String>,
    pub pages: u64,
}

impl Output {
    /// The call's stdout without the space around it. Panics unless it exited with 0.
    #[track_caller]
    pub fn success(&self) -> String {
        assert_eq!(self.exit_code, 0, "{self:#?}");
        self.stdout.trim().to_owned()
    }
}

impl From<Value> for Output {
    fn from(reply: Value) -> Self {
        let flag = |name: &str| reply[name].as_bool().unwrap_or_else(|| panic!("{name}: {reply}"));
        Self {
            exit_code: reply["exit_code"].as_i64().unwrap(),
            stdout: text(&reply["stdout"]),
            stderr: text(&reply["stderr"]),
            timed_out: flag("timed_out"),
            rolled_back: flag("rolled_back"),
            out_of_memory: flag("out_of_memory"),
            exceeded: reply["exceeded"].as_str().map(Into::into),
            truncated: flag("truncated"),
            guest_failure: reply["guest_failure"].as_str().map(Into::into),
            pages: reply["pages"].as_u64().unwrap_or(0),
        }
    }
}

/// What a checkpoint stored, or what a rollback moved.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The snapshot that the sandbox now stands on.
    pub id: String,
    /// Pages of memory.
    pub pages: u64,
    /// Blocks of disk.
    pub blocks: u64,
}

impl Snapshot {
    fn new(reply: &Value, id: &str) -> Self {
        Self {
            id: text(&reply[id]),
            pages: number(&reply["pages"]),
            blocks: number(&reply["blocks"]),
        }
    }
}

/// A handle for a sandbox. Dropping it deletes nothing.
#[derive(Clone)]
pub struct Sandbox<'a> {
    /// Its monitor.
    pub vmm: &'a Vmm,
    /// Its id or name.
    pub id: String,
}

impl std::fmt::Debug for Sandbox<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.id)
    }
}

impl Sandbox<'_> {
    /// The sandbox's own route.
    pub fn path(&self) -> String {
        format!("/v1/sandboxes/{}", segment(&self.id))
    }

    /// Posts to an action such as `checkpoint`, which may be refused.
    pub fn try_post(&self, action: &str, body: Value) -> Result<Value, Error> {
        self.vmm.try_request("POST", &format!("{}/{action}", self.path()), body)
    }

    /// Posts to an action that must succeed.
    #[track_caller]
    pub fn post(&self, action: &str, body: Value) -> Value {
        self.vmm.post(&format!("{}/{action}", self.path()), body)
    }

    /// Posts to an action on a new connection, without waiting. The caller may `receive` the
    /// reply, or drop the connection to hang up.
    pub fn begin(&self, action: &str, body: Value) -> Client {
        let mut client = self.vmm.connect();
        client.send("POST", &format!("{}/{action}", self.path()), Some(&body)).unwrap();
        client
    }

    /// Posts to an action in its streaming form.
    #[track_caller]
    pub fn stream(&self, action: &str, body: Value) -> Stream {
        self.vmm.connect().stream(&format!("{}/{action}", self.path()), &body).unwrap()
    }

    /// The route of one of its files.
    pub fn file(&self, path: &str) -> String {
        format!("{}/files?path={}", self.path(), segment(path))
    }

    /// Its description.
    #[track_caller]
    pub fn info(&self) -> Value {
        self.vmm.get(&self.path())
    }

    /// `running`, `paused`, `suspended` or `stopped`.
    #[track_caller]
    pub fn state(&self) -> String {
        text(&self.info()["state"])
    }

    /// The process id of its worker.
    #[track_caller]
    pub fn pid(&self) -> u32 {
        number(&self.info()["pid"]) as u32
    }

    /// Makes a call with these fields.
    #[track_caller]
    pub fn exec(&self, body: Value) -> Output {
        self.post("exec", body).into()
    }

    /// Runs a command that must succeed, and returns its trimmed stdout.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        let output = self.exec(json!({"command": command}));
        assert_eq!(output.exit_code, 0, "{command}: {output:#?}");
        output.success()
    }

    /// Runs a command as an atomic call.
    #[track_caller]
    pub fn atomic(&self, command: &str) -> Output {
        self.exec(json!({"command": command, "atomic": true}))
    }

    /// Takes an unnamed checkpoint.
    #[track_caller]
    pub fn checkpoint(&self) -> Snapshot {
        self.checkpoint_with(json!({}))
    }

    /// Takes a checkpoint with these fields.
    #[track_caller]
    pub fn checkpoint_with(&self, body: Value) -> Snapshot {
        Snapshot::new(&self.post("checkpoint", body), "id")
    }

    /// Rolls back to the snapshot that it stands on.
    #[track_caller]
    pub fn rollback(&self) -> Snapshot {
        Snapshot::new(&self.post("rollback", json!({})), "snapshot")
    }

    /// Rolls back to a snapshot, by id or name.
    #[track_caller]
    pub fn rollback_to(&self, snapshot: &str) -> Snapshot {
        Snapshot::new(&self.post("rollback", json!({"snapshot": snapshot})), "snapshot")
    }

    /// Forks `count` ways.
    #[track_caller]
    pub fn fork(&self, count: usize) -> Vec<Self> {
        let children = self.fork_with(json!({"count": count}));
        assert_eq!(children.len(), count);
        children
    }

    /// Forks with these fields.
    #[track_caller]
    pub fn fork_with(&self, body: Value) -> Vec<Self> {
        let reply = self.post("fork", body);
        let ids = reply["sandboxes"].as_array().unwrap();
        ids.iter().map(|id| self.vmm.sandbox(&text(id))).collect()
    }

    /// Gives its VM back.
    #[track_caller]
    pub fn suspend(&self) {
        self.post("suspend", json!({}));
    }

    /// Asserts that no page or block changed without being tracked, and returns the report.
    #[track_caller]
    pub fn verify(&self) -> Value {
        let report = self.post("verify", json!({}));
        assert_eq!(report["clean"], true, "{report}");
        report
    }

    /// The end of its serial output.
    #[track_caller]
    pub fn console(&self) -> String {
        self.vmm.get_text(&format!("{}/console", self.path()))
    }

    /// Deletes it.
    #[track_caller]
    pub fn delete(&self) {
        self.vmm.delete(&self.path());
    }
}
