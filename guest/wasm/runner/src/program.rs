//! Modules and components: compiled and linked once, and kept until their file changes.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use wasmtime::component::Component;
use wasmtime::error::Context;
use wasmtime::{Engine, InstancePre, Module, Precompiled, Result, bail, ensure, format_err};
use wasmtime_wasi::p2::bindings::CommandPre;

use crate::engine::{self, Flavour};
use crate::filter::Filter;
use crate::host::{self, AgentToolEnvironmentPre, Host, Needs};
use crate::state;

const PLAIN: Flavour = Flavour { fuel: false, stateful: false };
const MAX_KEPT: usize = 32;
const MAX_FILE: u64 = 512 << 20;

pub struct Program {
    pub engine: &'static Engine,
    pub code: Code,
    /// Whether it imports any way to name a file.
    pub has_paths: bool,
    /// Of a stateful tool's file, since its state fits no other.
    pub digest: u64,
}

pub enum Code {
    /// A small module that exports `_start`, and imports little.
    Filter(Filter),
    /// Any other module that exports `_start`.
    Command(InstancePre<Host>),
    /// A module that exports `run`.
    Reactor(InstancePre<Host>),
    /// A component that exports `wasi:cli/run`.
    CommandComponent(CommandPre<Host>),
    /// A component that exports `run-execution`.
    AgentTool(AgentToolEnvironmentPre<Host>),
}

#[derive(Default)]
pub struct Programs {
    /// The tools beside this binary. They are as fixed as it is, so no call looks at their files.
    shipped: OnceLock<Vec<(String, Arc<Program>)>>,
    kept: Mutex<HashMap<(String, Flavour), Entry>>,
}

struct Entry {
    stamp: Stamp,
    used: Instant,
    program: Arc<OnceLock<Result<Arc<Program>, String>>>,
}

type Stamp = ([u64; 3], [i64; 2]);

impl Program {
    pub fn needs(&self) -> Needs<'_> {
        let is_component = matches!(self.code, Code::CommandComponent(_) | Code::AgentTool(_));
        Needs { engine: self.engine, is_component, has_paths: self.has_paths }
    }
}

impl Programs {
    pub fn shipped(&self, path: &str, flavour: Flavour) -> Option<&Arc<Program>> {
        let all = self.shipped.get().filter(|_| flavour == PLAIN)?;
        all.iter().find(|(name, _)| name == path).map(|(_, program)| program)
    }

    /// Compiling goes on if the caller gives up, so a later call finds it done.
    pub async fn get(&self, path: &str, flavour: Flavour) -> Result<Arc<Program>> {
        if let Some(program) = self.shipped(path, flavour) {
            return Ok(program.clone());
        }
        let cannot = |why: &dyn std::fmt::Display| format_err!("cannot load {path:?}: {why}");
        let file = fs::metadata(path).map_err(|error| cannot(&error))?;
        let stamp = ([file.dev(), file.ino(), file.len()], [file.ctime(), file.ctime_nsec()]);
        let cell = {
            let mut kept = self.kept.lock();
            let new = || Entry { stamp, used: Instant::now(), program: Arc::default() };
            let entry = kept.entry((path.into(), flavour)).or_insert_with(new);
            if entry.stamp != stamp || matches!(entry.program.get(), Some(Err(_))) {
                *entry = new();
            }
            entry.used = Instant::now();
            let cell = entry.program.clone();
            if kept.len() > MAX_KEPT {
                let oldest = kept.values().map(|entry| entry.used).min();
                kept.retain(|_, entry| Some(entry.used) != oldest);
            }
            cell
        };
        let program = match cell.get() {
            Some(program) => program.clone(),
            None => {
                let path = path.to_owned();
                let load = move || load(&path, flavour).map_err(|error| format!("{error:#}"));
                tokio::task::spawn_blocking(move || cell.get_or_init(load).clone()).await?
            }
        };
        program.map_err(|why| cannot(&why))
    }

    /// Loads the tools beside this binary, so that a golden snapshot has them ready.
    pub async fn load_shipped(&self) {
        let folder = std::env::current_exe().and_then(|us| fs::read_dir(us.with_file_name("")));
        let mut shipped = Vec::new();
        for file in folder.into_iter().flatten().flatten() {
            if let Some(path) = file.path().to_str().filter(|path| is_precompiled(path)) {
                // Its first caller hears what is wrong with it.
                shipped.extend(self.get(path, PLAIN).await.map(|program| (path.into(), program)));
            }
        }
        let _ = self.shipped.set(shipped);
    }
}

/// By its name, which the policy gives. Native code is trusted, so no contents can claim to be it.
pub fn is_precompiled(path: &str) -> bool {
    path.ends_with(".cwasm")
}

pub fn read(path: &str) -> Result<Vec<u8>> {
    let file = fs::metadata(path)?;
    ensure!(file.is_file(), "it is not a regular file");
    ensure!(file.len() <= MAX_FILE, "it is larger than {} MiB", MAX_FILE >> 20);
    Ok(fs::read(path)?)
}

pub fn compile(engine: &Engine, wasm: &[u8]) -> Result<Vec<u8>> {
    if wasmparser::Parser::is_component(wasm) {
        return engine.precompile_component(wasm);
    }
    ensure!(wasmparser::Parser::is_core_wasm(wasm), "it is no binary Wasm module or component");
    Module::validate(engine, wasm)?;
    engine.precompile_module(&state::expose(wasm)?)
}

fn load(path: &str, flavour: Flavour) -> Result<Arc<Program>> {
    let engine = engine::get(flavour)?;
    let bytes = read(path)?;
    let mut hasher = DefaultHasher::new();
    if flavour.stateful {
        hasher.write(&bytes);
    }
    let native = if is_precompiled(path) { bytes } else { compile(engine, &bytes)? };
    let mismatch = || {
        let with = if flavour.fuel { "with" } else { "without" };
        format!("it must come from this runner's `precompile`, {with} --fuel")
    };
    let (code, has_paths) = match Engine::detect_precompiled(&native).with_context(mismatch)? {
        Precompiled::Module => {
            // SAFETY: we compiled it just now, or the policy vouches that `precompile` did.
            let module = unsafe { Module::deserialize(engine, native) }.with_context(mismatch)?;
            let has_paths = module.imports().any(|import| import.name().starts_with("path_"));
            (link_module(&module, flavour)?, has_paths)
        }
        Precompiled::Component => {
            // SAFETY: as above.
            let component = unsafe { Component::deserialize(engine, native) };
            (link_component(&component.with_context(mismatch)?, flavour)?, true)
        }
    };
    Ok(Arc::new(Program { engine, code, has_paths, digest: hasher.finish() }))
}

fn link_module(module: &Module, flavour: Flavour) -> Result<Code> {
    module.initialize_copy_on_write_image()?;
    if let Some(filter) = Filter::new(module).filter(|_| !flavour.stateful) {
        return Ok(Code::Filter(filter));
    }
    let linked = host::module_linker(module.engine())?.instantiate_pre(module)?;
    let exports = |name| module.get_export(name).is_some();
    match (exports("_start"), exports("run")) {
        (false, true) => Ok(Code::Reactor(linked)),
        _ if flavour.stateful => bail!("a stateful module must export `run`, and no `_start`"),
        (true, _) => Ok(Code::Command(linked)),
        (false, false) => bail!("it exports neither `_start` nor `run`"),
    }
}

fn link_component(component: &Component, flavour: Flavour) -> Result<Code> {
    component.initialize_copy_on_write_image()?;
    let linked = host::component_linker(component.engine())?.instantiate_pre(component)?;
    if component.get_export_index(None, "run-execution").is_some() {
        return AgentToolEnvironmentPre::new(linked).map(Code::AgentTool);
    }
    ensure!(!flavour.stateful, "a stateful component must export `run-execution`");
    let command = CommandPre::new(linked).map(Code::CommandComponent);
    command.context("it exports neither `run-execution` nor `wasi:cli/run`")
}
