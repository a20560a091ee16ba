//! The `coppice-vmm` under test, and its routes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coppice_client::{Client, VmmProcess};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::{Bench, PATIENCE};

/// The spare VMs that it keeps: its default.
const SPARES: u32 = 2;

/// Images whose golden snapshots are made and on disk, as they are for all but a host's first run.
pub struct Images<'a> {
    bench: &'a Bench,
    folder: PathBuf,
    /// What removes that, unless later rows need it.
    _temporary: Option<TempDir>,
}

impl<'a> Images<'a> {
    pub fn new(bench: &'a Bench, images: &[(&str, Value)]) -> Result<Self> {
        let temporary = bench.folder()?;
        let folder = temporary.path().into();
        Self { bench, folder, _temporary: Some(temporary) }.prepare(images)
    }

    /// One that is booted once for all rows.
    pub fn shared(bench: &'a Bench, name: &str, image: Value) -> Result<Self> {
        let folder = bench.shared_folder(name);
        fs::create_dir_all(&folder)?;
        Self { bench, folder, _temporary: None }.prepare(&[(name, image)])
    }

    fn prepare(self, images: &[(&str, Value)]) -> Result<Self> {
        for (name, image) in images {
            fs::write(self.folder.join(format!("{name}.json")), image.to_string())?;
            self.serve()?.create(name).context("cannot boot the image")?;
        }
        rustix::fs::syncfs(fs::File::open(&self.folder)?)?;
        Ok(self)
    }

    /// Starts a monitor that lets a hundred forks run at once.
    pub fn serve(&self) -> Result<Monitor> {
        self.serve_with(&[])
    }

    pub fn serve_with(&self, flags: &[&str]) -> Result<Monitor> {
        let mut command = Command::new(self.bench.program("coppice-vmm"));
        command.args(flags).arg("--images").arg(&self.folder);
        command.arg("--golden").arg(self.folder.join("golden"));
        command.args(["--max-running", "128", "--spares", &SPARES.to_string()]);
        let (process, client) = self.bench.spawn(&mut command, false)?;
        Ok(Monitor { process, client: client.into() })
    }
}

pub struct Monitor {
    pub process: VmmProcess,
    client: RefCell<Client>,
}

impl Monitor {
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let reply = self.client.borrow_mut().request(method, path, body);
        reply.with_context(|| format!("{method} {path}"))
    }

    pub fn create(&self, image: &str) -> Result<Sandbox<'_>> {
        self.create_with(&json!({"image": image}))
    }

    pub fn create_with(&self, body: &Value) -> Result<Sandbox<'_>> {
        self.sandbox(&self.request("POST", "/v1/sandboxes", Some(body))?["id"])
    }

    /// The pages moved so far, by every kind of operation.
    pub fn pages_moved(&self) -> Result<u64> {
        self.metric("coppice_pages_moved_total")
    }

    /// Runs `rounds`, and prints this monitor's time in each phase, for each `operation`.
    pub fn profile<T>(&self, operation: &str, rounds: impl FnOnce() -> Result<T>) -> Result<T> {
        let done =
            || self.metric(&format!("coppice_operation_seconds_count{{operation=\"{operation}\""));
        let earlier = done()?;
        let before = self.phase_seconds()?;
        let measured = rounds()?;
        let count = (done()? - earlier) as f64;
        let spent = self.phase_seconds()?.into_iter().zip(before);
        let means: Vec<_> = spent
            .map(|((name, after), (_, before))| {
                format!("{name} {:.0}", (after - before) * 1e6 / count)
            })
            .collect();
        eprintln!("bench: mean us per {operation}: {}", means.join(", "));
        Ok(measured)
    }

    fn phase_seconds(&self) -> Result<BTreeMap<String, f64>> {
        let text = self.client.borrow_mut().get_text("/v1/metrics")?;
        let lines = text.lines().filter_map(|line| {
            line.strip_prefix("coppice_phase_seconds_total{phase=\"")?.split_once("\"} ")
        });
        lines.map(|(name, seconds)| Ok((name.into(), seconds.parse()?))).collect()
    }

    /// Waits until the pool of spare VMs is full again.
    pub fn await_spares(&self) -> Result<()> {
        let start = Instant::now();
        while self.metric("coppice_spare_vms")? < SPARES.into() {
            ensure!(start.elapsed() < PATIENCE / 20, "the pool of spare VMs stays short");
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    pub fn prefaulted_vms(&self) -> Result<u64> {
        self.metric("coppice_prefaulted_vms")
    }

    /// The sum of a metric over its labels.
    fn metric(&self, name: &str) -> Result<u64> {
        let text = self.client.borrow_mut().get_text("/v1/metrics")?;
        let values = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit(' ').next());
        let sum: Result<u64, _> = values.map(str::parse::<u64>).sum();
        sum.with_context(|| format!("{name} is not a count"))
    }

    fn sandbox(&self, id: &Value) -> Result<Sandbox<'_>> {
        let path = format!("/v1/sandboxes/{}", string(id)?);
        Ok(Sandbox { monitor: self, path })
    }
}

pub struct Sandbox<'a> {
    monitor: &'a Monitor,
    path: String,
}

impl<'a> Sandbox<'a> {
    pub fn post(&self, action: &str, body: &Value) -> Result<Value> {
        self.monitor.request("POST", &format!("{}/{action}", self.path), Some(body))
    }

    /// The trimmed output of a command that must succeed.
    pub fn run(&self, command: &str) -> Result<String> {
        let reply = self.post("exec", &json!({"command": command}))?;
        ensure!(reply["exit_code"] == 0, "`{command}` failed: {reply}");
        Ok(string(&reply["stdout"])?.trim().into())
    }

    /// Runs a command and checks its output.
    pub fn expect(&self, command: &str, answer: &str) -> Result<()> {
        expect(command, &self.run(command)?, answer)
    }

    /// Returns the snapshot's id, and the pages stored.
    pub fn checkpoint(&self) -> Result<(String, u64)> {
        let reply = self.post("checkpoint", &json!({}))?;
        Ok((string(&reply["id"])?.into(), count(&reply["pages"])?))
    }

    /// Returns the pages moved.
    pub fn rollback(&self) -> Result<u64> {
        count(&self.post("rollback", &json!({}))?["pages"])
    }

    pub fn fork(&self, body: &Value) -> Result<Vec<Sandbox<'a>>> {
        let reply = self.post("fork", body)?;
        let ids = reply["sandboxes"].as_array().context("a fork has no sandboxes")?;
        ensure!(body["count"] == ids.len(), "a fork has {} sandboxes", ids.len());
        ids.iter().map(|id| self.monitor.sandbox(id)).collect()
    }

    pub fn state(&self) -> Result<String> {
        Ok(string(&self.monitor.request("GET", &self.path, None)?["state"])?.into())
    }

    /// Its worker's.
    pub fn pid(&self) -> Result<u64> {
        count(&self.monitor.request("GET", &self.path, None)?["pid"])
    }

    pub fn delete(self) -> Result<()> {
        self.monitor.request("DELETE", &self.path, None).map(drop)
    }
}

pub fn expect(request: &str, found: &str, wanted: &str) -> Result<()> {
    ensure!(found == wanted, "`{request}` answered {found:?}, and not {wanted:?}");
    Ok(())
}

pub fn string(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("{value} is not a string"))
}

pub fn count(value: &Value) -> Result<u64> {
    value.as_u64().with_context(|| format!("{value} is not a count"))
}
