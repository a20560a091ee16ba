//! The Wasm tier: its runner on the host, and a tool through the monitor and a guest.
//!
//! The tool is the shipped `json`. As a process it is the same source, built natively and statically.

use std::cell::RefCell;
use std::fs;
use std::io::{BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use coppice_wasm_wire::{End, Grants, Limits, Reply, Request, decode, encode};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::alternate;
use crate::bench::{Bench, PATIENCE, time};
use crate::copy::{Buffers, COPY};
use crate::image::{self, LINUX};
use crate::monitor::{expect, string};
use crate::probe::Change;
use crate::report::{Baseline, Measured, Sample};

const PROCESS: Baseline = Baseline::new("process");
const HEAP_PAGES: u64 = 512 << 8;
const DIRTY_PAGES: u64 = 10 << 8;

struct Runner {
    process: Child,
    /// Kept from call to call, as init keeps it in a guest.
    connection: RefCell<BufReader<UnixStream>>,
    _folder: TempDir,
}

impl Runner {
    fn start(bench: &Bench) -> Result<Self> {
        let folder = bench.folder()?;
        let socket = OwnedFd::from(UnixListener::bind(folder.path().join("socket"))?);
        let connection = BufReader::new(UnixStream::connect(folder.path().join("socket"))?).into();
        let process =
            Command::new(bench.program("coppice-wasm")).arg("serve").stdin(socket).spawn();
        Ok(Self {
            process: process.context("cannot start coppice-wasm")?,
            connection,
            _folder: folder,
        })
    }

    /// Returns its stdout.
    fn call(&self, request: &Request, input: &str, code: i32) -> Result<String> {
        let mut stream = self.connection.borrow_mut();
        stream
            .get_mut()
            .write_all(&encode(&Request { input: input.into(), ..request.clone() })?)?;
        let Reply { end, stdout, .. } = decode(&mut *stream)?;
        ensure!(end == End::Exit(code), "the tool ended with {end:?}");
        Ok(String::from_utf8(stdout)?)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Its real path, by which the runner knows the tools that came with it.
fn built(bench: &Bench, name: &str) -> String {
    let path = bench.program("../wasm").join(name);
    path.canonicalize().unwrap_or(path).display().to_string()
}

fn request(module: String) -> Request {
    let timeout_ms = PATIENCE.as_millis() as u64;
    let memory_bytes = 1 << 30;
    Request {
        tool: "bench".into(),
        module,
        args: Vec::new(),
        stateful: false,
        atomic: false,
        limits: Limits { timeout_ms, memory_bytes, output_bytes: 1 << 20, fuel: None },
        grants: Grants::default(),
        input: Vec::new(),
    }
}

/// A query over `count` records, and its answer.
fn query(round: u64, count: u64) -> (Value, String) {
    let users: Vec<_> = (0..count).map(|id| json!({"id": id, "seen": round + id})).collect();
    let input = json!({"query": ".users[] | select(.id == 1) | .seen", "json": {"users": users}});
    (input, format!("{}\n", round + 1))
}

fn unpaged(value: f64) -> Sample {
    Sample { value, pages: None }
}

/// The runner resets an instance before it replies. A round is the mean of a burst of calls.
///
/// Both sides keep to one CPU, as in a default guest. Waking another would take most of the time.
pub fn call(bench: &Bench) -> Result<Measured> {
    let all = sched_getaffinity(None)?;
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let measured = call_here(bench);
    sched_setaffinity(None, &all)?;
    measured
}

fn call_here(bench: &Bench) -> Result<Measured> {
    const BURST: u32 = 20;
    let runner = Runner::start(bench)?;
    let tool = request(built(bench, "shipped/json.cwasm"));
    let mut native = Command::new(built(bench, "tools/json"));
    native.stdin(Stdio::piped()).stdout(Stdio::piped());
    alternate(PROCESS, 200, |round| {
        let (input, answer) = query(round, 3);
        let input = input.to_string();
        let burst = |call: &mut dyn FnMut() -> Result<String>| {
            let calls = || (0..BURST).try_for_each(|_| expect("json", &call()?, &answer));
            time(calls).map(|(micros, ())| micros / f64::from(BURST))
        };
        let ours = burst(&mut || runner.call(&tool, &input, 0))?;
        let theirs = burst(&mut || {
            let mut process = native.spawn()?;
            process.stdin.take().context("no stdin")?.write_all(input.as_bytes())?;
            Ok(String::from_utf8(process.wait_with_output()?.stdout)?)
        })?;
        Ok((unpaged(ours), theirs))
    })
}

/// From the tool's last write, by its own clock, until it has answered the next call. The
/// runner frees the abandoned pages meanwhile.
pub fn rollback(bench: &Bench) -> Result<Measured> {
    let runner = Runner::start(bench)?;
    let mut tool = request(built(bench, "tools/heap.wasm"));
    tool.stateful = true;
    tool.grants.precise_clocks = true;
    runner.call(&tool, &format!("f 0 {HEAP_PAGES}"), 0)?;
    let mut buffers = Buffers::new();
    alternate(COPY, 100, |round| {
        let check = |pages: u64| {
            expect(
                "check",
                &runner.call(&tool, &format!("c {round} {pages}"), 0)?,
                &pages.to_string(),
            )
        };
        let dirtied: u128 = runner.call(&tool, &format!("d {round} {DIRTY_PAGES}"), 1)?.parse()?;
        check(1)?;
        let nanos = UNIX_EPOCH.elapsed()?.as_nanos().checked_sub(dirtied);
        let ours = nanos.context("the clock went back")? as f64 / 1e3;
        check(DIRTY_PAGES)?;
        Ok((unpaged(ours), buffers.restore(Change::new(DIRTY_PAGES, round))))
    })
}

/// A call with fuel has an epoch deadline too.
pub fn fuel(bench: &Bench) -> Result<Measured> {
    let runner = Runner::start(bench)?;
    let plain = request(built(bench, "tools/json.wasm"));
    let fuelled =
        Request { limits: Limits { fuel: Some(1 << 60), ..plain.limits }, ..plain.clone() };
    alternate(Baseline::new("epochs"), 50, |round| {
        let (input, answer) = query(round, 20_000);
        let input = input.to_string();
        let call = |tool| time(|| expect("json", &runner.call(tool, &input, 0)?, &answer));
        Ok((unpaged(call(&fuelled)?.0), call(&plain)?.0))
    })
}

/// The baseline is a plain `exec`, without the process tier's confinement.
pub fn linux(bench: &Bench) -> Result<Measured> {
    const NATIVE: &str = "/usr/local/bin/json";
    let images = image::images(bench)?;
    let folder = bench.folder()?;
    let policy = folder.path().join("policy.toml");
    fs::write(&policy, "tools.json = { tier = 'wasm', module = '/run/coppice/json.cwasm' }")?;
    let monitor = images.serve_with(&["--policy", &policy.display().to_string()])?;
    let sandbox = monitor.create_with(&json!({"image": LINUX, "name": "box"}))?;
    let route = format!("/v1/sandboxes/box/files?path={NATIVE}&mode=755");
    monitor.process.connect()?.put_bytes(&route, &fs::read(built(bench, "tools/json"))?)?;
    alternate(PROCESS, 30, |round| {
        let (input, answer) = query(round, 3);
        let call = |action, body: &Value| {
            time(|| expect(action, string(&sandbox.post(action, body)?["stdout"])?, &answer))
        };
        let exec = json!({"argv": [NATIVE], "stdin": input.to_string()});
        Ok((unpaged(call("tools/json", &input)?.0), call("exec", &exec)?.0))
    })
}
