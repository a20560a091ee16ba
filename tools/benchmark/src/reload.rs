//! The `reload` baseline: start a process, load a full snapshot, resume, and get an answer.
//!
//! The snapshot is in the page cache. Ending the previous process is not timed. Firecracker resets
//! vsock connections in a snapshot, so requests go over the serial port, at an exit for each byte:
//! they are kept to a few bytes where the row allows.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use coppice_client::{Client, VmmProcess};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::{Bench, settle, time};
use crate::console::Console;
use crate::monitor::expect;
use crate::report::Baseline;

pub struct Reload<'a> {
    bench: &'a Bench,
    folder: TempDir,
    prompt: &'static str,
}

/// A process that has been reloaded. It ends when this is dropped.
pub struct Loaded {
    _process: VmmProcess,
    _console: Console,
}

impl<'a> Reload<'a> {
    /// Boots a guest that these `PUT`s describe, lets `prepare` talk to it, and saves it.
    pub fn new<T>(
        bench: &'a Bench,
        machine: &[(&str, Value)],
        prompt: &'static str,
        prepare: impl FnOnce(&mut Console) -> Result<T>,
    ) -> Result<(Self, T)> {
        let folder = bench.folder()?;
        let reload = Self { bench, folder, prompt };
        let prepared = reload.save(machine, prepare);
        Ok((reload, prepared.context("cannot make the baseline's snapshot")?))
    }

    pub fn baseline(&self) -> Baseline {
        let counts = self.bench.firecracker.is_some();
        let name = if counts { "reload (Firecracker)" } else { "reload (coppice-vmm)" };
        Baseline { name, counts }
    }

    /// Reloads, and checks the guest's answer to one request.
    pub fn load(&self, request: &str, answer: &str) -> Result<Loaded> {
        let (process, mut client, mut console) = self.start()?;
        let folder = self.folder.path();
        let body = json!({
            "snapshot_path": text(&folder.join("state"))?,
            "mem_backend": {"backend_type": "File", "backend_path": text(&folder.join("memory"))?},
            "resume_vm": true,
        });
        client.put("/snapshot/load", &body).context("the baseline cannot load")?;
        expect(request, &console.ask(request)?, answer)?;
        Ok(Loaded { _process: process, _console: console })
    }

    /// The microseconds of one [`Self::load`], with quiet before and after.
    pub fn time(&self, request: &str, answer: &str) -> Result<f64> {
        settle();
        let (micros, loaded) = time(|| self.load(request, answer))?;
        drop(loaded);
        settle();
        Ok(micros)
    }

    fn save<T>(
        &self,
        machine: &[(&str, Value)],
        prepare: impl FnOnce(&mut Console) -> Result<T>,
    ) -> Result<T> {
        let (_process, mut client, mut console) = self.start()?;
        for (route, body) in machine {
            client.put(route, body)?;
        }
        client.put("/actions", &json!({"action_type": "InstanceStart"}))?;
        console.answer()?;
        let prepared = prepare(&mut console)?;
        settle();
        client.patch("/vm", &json!({"state": "Paused"}))?;
        let [state, memory] = ["state", "memory"].map(|name| self.folder.path().join(name));
        let body = json!({"snapshot_path": text(&state)?, "mem_file_path": text(&memory)?});
        client.put("/snapshot/create", &body)?;
        // So that no write-back runs during the rounds.
        File::open(memory)?.sync_all()?;
        Ok(prepared)
    }

    fn start(&self) -> Result<(VmmProcess, Client, Console)> {
        let mut command = match &self.bench.firecracker {
            Some(firecracker) => Command::new(firecracker),
            None => Command::new(self.bench.program("coppice-vmm")),
        };
        if self.bench.firecracker.is_some() {
            // Its log shares stdout with the console.
            command.args(["--level", "Error"]);
        }
        let (mut process, client) = self.bench.spawn(&mut command, true)?;
        let console = Console::new(&mut process, self.prompt)?;
        Ok((process, client, console))
    }
}

/// A path, as JSON can carry it.
pub fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))
}
