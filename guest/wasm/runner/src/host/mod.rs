//! What a tool can reach: WASI and `sandbox-filesystem`, cut down to what its call grants.

mod clocks;
mod files;
mod network;
mod output;
mod paths;

use std::fmt;

use coppice_wasm_wire::{Capability, End, Request};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use wasmtime::component::{self, HasSelf};
use wasmtime::{Engine, Linker, ResourceLimiter, Result, Store, UpdateDeadline};
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::p2::pipe::MemoryInputPipe;
use wasmtime_wasi::{WasiCtxBuilder, WasiCtxView, WasiView};

pub use files::{AgentToolEnvironment, AgentToolEnvironmentPre};
pub use output::Output;

/// Open files, streams and the like, which take the runner's memory and descriptors.
const MAX_RESOURCES: usize = 1024;
/// The most that one call of a host function copies out of a tool.
const MAX_COPY: usize = 16 << 20;

/// What the host has to know of a program.
pub struct Needs<'a> {
    pub engine: &'a Engine,
    pub is_component: bool,
    pub has_paths: bool,
}

/// The host's side of one call.
pub struct Host {
    /// Serves WASI 0.2 as well.
    wasi: WasiP1Ctx,
    folders: paths::Folders,
    network: network::Network,
    allowance: Allowance,
    pub outlet: output::Outlet,
}

impl Host {
    pub fn store(
        program: Needs<'_>,
        Request { tool, args, limits, grants, .. }: &Request,
        stdin: Vec<u8>,
        output: &Output,
    ) -> Result<Store<Self>> {
        let mut wasi = WasiCtxBuilder::new();
        wasi.arg(tool).args(args);
        for (name, value) in &grants.env {
            wasi.env(name, value);
        }
        let outlet = output::Outlet::new(output);
        wasi.stdin(MemoryInputPipe::new(stdin)).stdout(outlet.stdout()).stderr(outlet.stderr());
        // A generator in our own memory would repeat itself in every fork of a snapshot.
        wasi.secure_random(UnwrapErr(SysRng)).insecure_random(UnwrapErr(SysRng));
        // Only a component can ask for this.
        if program.is_component {
            wasi.insecure_random_seed(rand::RngExt::random(&mut UnwrapErr(SysRng)));
        }
        wasi.max_random_size(MAX_COPY as u64);
        let clock = clocks::Clock::new(grants.precise_clocks);
        wasi.wall_clock(clock).monotonic_clock(clock);
        let folders = match program.has_paths {
            true => paths::Folders::preopen(&mut wasi, grants.read.clone(), grants.write.clone())?,
            false => paths::Folders::default(),
        };
        let mut wasi = wasi.build_p1();
        wasi.ctx().table.set_max_capacity(MAX_RESOURCES);

        let network = network::Network::new(grants.http.clone());
        let host =
            Self { wasi, folders, network, allowance: Allowance(limits.memory_bytes), outlet };
        let mut store = Store::new(program.engine, host);
        store.limiter(|host| &mut host.allowance);
        store.set_hostcall_fuel(MAX_COPY);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|_| Ok(UpdateDeadline::Yield(1)));
        limits.fuel.map_or(Ok(()), |fuel| store.set_fuel(fuel))?;
        Ok(store)
    }
}

/// How many more bytes a call's memories and tables may take.
pub struct Allowance(pub u64);

impl Allowance {
    /// A tool that is refused memory seldom says so, so its call ends instead.
    fn charge(&mut self, growth: usize) -> Result<bool> {
        self.0 = self.0.checked_sub(growth as u64).ok_or(Halt(End::OutOfMemory))?;
        Ok(true)
    }
}

impl ResourceLimiter for Allowance {
    fn memory_growing(&mut self, from: usize, to: usize, most: Option<usize>) -> Result<bool> {
        Ok(most.is_none_or(|most| to <= most) && self.charge(to - from)?)
    }

    fn table_growing(&mut self, from: usize, to: usize, most: Option<usize>) -> Result<bool> {
        let bytes = (to - from).saturating_mul(size_of::<usize>());
        Ok(most.is_none_or(|most| to <= most) && self.charge(bytes)?)
    }
}

impl WasiView for Host {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.ctx()
    }
}

pub fn module_linker(engine: &Engine) -> Result<Linker<Host>> {
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p1::add_to_linker_async(&mut linker, |host: &mut Host| &mut host.wasi)?;
    paths::guard_modules(linker.allow_shadowing(true))?;
    Ok(linker)
}

pub fn component_linker(engine: &Engine) -> Result<component::Linker<Host>> {
    let mut linker = component::Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    AgentToolEnvironment::add_to_linker::<_, HasSelf<_>>(&mut linker, |host| host)?;
    linker.allow_shadowing(true);
    paths::guard_components(&mut linker)?;
    network::guard(&mut linker)?;
    Ok(linker)
}

/// The version under which Wasmtime defines WASI's interfaces. It serves imports of any 0.2.
const WASI: &str = "0.2.12";

/// The error with which a host function ends a call.
#[derive(Debug)]
pub struct Halt(pub End);

impl Halt {
    fn denied(capability: Capability, target: &str) -> wasmtime::Error {
        Self(End::Denied(capability, target.chars().take(1024).collect())).into()
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

impl std::error::Error for Halt {}
