//! A user with a home folder of their own.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Value, Vmm, binary, checkout, folders, json};

/// What a command printed, and its status.
#[derive(Debug)]
#[allow(missing_docs, reason = "these are a process's own")]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Asserts the status, and that stderr has `notice`.
    #[track_caller]
    pub fn ends(&self, status: i32, notice: &str) -> &Self {
        assert!(self.status == Some(status) && self.stderr.contains(notice), "{self:#?}");
        self
    }
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

/// On drop, stops whatever monitor and lab the user's commands started.
pub struct User {
    /// Their `COPPICE_HOME`.
    pub home: PathBuf,
    env: Vec<(&'static str, PathBuf)>,
    _folder: TempDir,
}

impl User {
    /// One whose home is an empty folder of this name.
    pub fn new(name: &str) -> Self {
        let folder = TempDir::with_prefix("coppice-").unwrap();
        let home = folder.path().join(name);
        fs::create_dir_all(&home).unwrap();
        Self { env: vec![("COPPICE_HOME", home.clone())], home, _folder: folder }
    }

    /// One who names a running monitor.
    pub fn of(vmm: &Vmm) -> Self {
        Self::new("home").with("COPPICE_SOCKET", vmm.socket())
    }

    /// One whose default image is the probe, which needs no lab.
    pub fn with_probe(name: &str) -> Self {
        let user = Self::new(name);
        let cache = user.home.join("cache");
        let image = json!({"kernel": binary("coppice-probe"), "memory_mib": 32});
        user.with("COPPICE_LAB", "never").with("COPPICE_CACHE", cache).with_image(image.to_string())
    }

    /// One whose default image is the Linux that `tools/setup` built.
    pub fn with_linux() -> Self {
        let image = fs::read_to_string(folders::home().unwrap().join("images/default.json"));
        Self::new("a user's home").with_image(image.expect("run tools/setup first"))
    }

    /// Sets a variable for their commands.
    pub fn with(mut self, variable: &'static str, value: impl Into<PathBuf>) -> Self {
        self.env.push((variable, value.into()));
        self
    }

    /// Describes their default image.
    pub fn with_image(self, description: String) -> Self {
        fs::create_dir_all(self.home.join("images")).unwrap();
        fs::write(self.home.join("images/default.json"), description).unwrap();
        self
    }

    /// `coppice` with the words of `line`, and with all three streams piped.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(binary("coppice"));
        command.args(line.split_whitespace()).env_remove("COPPICE_SOCKET");
        command.env_remove("COPPICE_URL").env_remove("COPPICE_API_KEY").envs(self.env.clone());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs a command that may fail.
    pub fn try_run(&self, line: &str) -> Ran {
        self.command(line).output().unwrap().into()
    }

    /// Runs a command that must succeed, and returns its trimmed stdout.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).ends(0, "").stdout.trim().into()
    }

    /// Runs a command that must succeed, with `--json`.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("--json {line}"))).unwrap()
    }

    /// Runs a shell script through `line`, which is a `run` or an `exec`.
    pub fn script(&self, line: &str, script: &str) -> Ran {
        self.command(line).args(["--", "bash", "-ec", script]).output().unwrap().into()
    }

    /// `tools/lab`, for the lab of this user's home.
    pub fn lab(&self) -> Command {
        let mut lab = Command::new(checkout().join("tools/lab"));
        lab.env("COPPICE_HOME", &self.home);
        lab
    }

    /// Runs a command with this input.
    pub fn feed(&self, line: &str, input: &[u8]) -> std::process::Output {
        let mut child = self.command(line).spawn().unwrap();
        // A command that refuses its input stops reading it.
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let _ =
            self.command("down").env_remove("COPPICE_SOCKET").env_remove("COPPICE_URL").output();
    }
}
