//! One call, from its request to its reply.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_wasm_wire::{End, Reply, Request};
use tokio::runtime::Runtime;
use wasmtime::error::Context;
use wasmtime::{Instance, InstancePre, Result, Store, Trap};
use wasmtime_wasi::I32Exit;

use crate::engine::Flavour;
use crate::host::{AgentToolEnvironment, Halt, Host, Output};
use crate::leash::Leash;
use crate::program::{Code, Programs};
use crate::state::{Kept, START, Spent, States};

/// All that outlives a call.
#[derive(Default)]
pub struct Tools {
    pub programs: Programs,
    states: States,
}

/// A tool's exit code, and the pages that it committed.
type Done = (i32, Option<u64>);

impl Tools {
    pub fn call(
        &self,
        request: Request,
        client: &Arc<UnixStream>,
        runtime: &Runtime,
        spent: &mut Spent,
    ) -> Reply {
        let deadline = Instant::now().checked_add(Duration::from_millis(request.limits.timeout_ms));
        let leash = Leash { deadline, client: client.clone() };
        let output = Output::new(request.limits.output_bytes);
        let flavour = Flavour { fuel: request.limits.fuel.is_some(), stateful: request.stateful };
        let done = match self.programs.shipped(&request.module, flavour).map(|it| &it.code) {
            // Nothing here can wait, so it needs no runtime.
            Some(Code::Filter(filter)) => filter.run(request, &output, &leash).map(|()| (0, None)),
            _ => runtime.block_on(leash.lead(self.run(request, flavour, &output, &leash, spent))),
        };
        let (end, committed) = match done {
            Ok((code, committed)) => (End::Exit(code), committed),
            Err(error) => (explain(&error), None),
        };
        let [stdout, stderr] = output.take();
        Reply { end, stdout, stderr, committed }
    }

    async fn run(
        &self,
        mut request: Request,
        flavour: Flavour,
        output: &Output,
        leash: &Leash,
        spent: &mut Spent,
    ) -> Result<Done> {
        let program = self.programs.get(&request.module, flavour).await.map_err(unusable)?;
        let input = std::mem::take(&mut request.input);
        let store = |stdin| Host::store(program.needs(), &request, stdin, output).map_err(unusable);
        let code = match &program.code {
            Code::Filter(filter) => {
                filter.run(Request { input, ..request }, output, leash).map(|()| 0)?
            }
            Code::Reactor(module) if flavour.stateful => {
                let mut state = self.states.lock(&request.tool, program.digest).await;
                let (store, instance) = spent.instantiate(store(input)?, module).await?;
                if !state.restore(store, instance)? {
                    initialize(store, instance).await?;
                }
                let code = run(store, instance).await?;
                let committed = (code == 0).then(|| state.commit(store, instance));
                return Ok((code, committed.transpose()?));
            }
            Code::Reactor(module) => {
                let mut store = store(input)?;
                let instance = fresh(&mut store, module).await?;
                run(&mut store, instance).await?
            }
            Code::Command(module) => {
                let mut store = store(input)?;
                let instance = fresh(&mut store, module).await?;
                let start = instance.get_typed_func::<(), ()>(&mut store, "_start")?;
                start.call_async(&mut store, ()).await.map(|()| 0)?
            }
            Code::CommandComponent(component) => {
                let mut store = store(input)?;
                let command = component.instantiate_async(&mut store).await?;
                command.wasi_cli_run().call_run(&mut store).await?.is_err().into()
            }
            Code::AgentTool(component) if flavour.stateful => {
                if !request.atomic {
                    let why = "a stateful component must be atomic: only the VM can revert it";
                    return Err(Halt(End::Unusable(why.into())).into());
                }
                let mut state = self.states.lock(&request.tool, program.digest).await;
                let mut kept = match state.component.take() {
                    Some(kept) if kept.request == request => kept,
                    _ => {
                        let mut store = store(Vec::new())?;
                        let tool = component.instantiate_async(&mut store).await?;
                        Kept { request: request.clone(), store, tool }
                    }
                };
                kept.store.data().outlet.lead_to(output);
                request.limits.fuel.map_or(Ok(()), |fuel| kept.store.set_fuel(fuel))?;
                let code = execute(&mut kept.store, &kept.tool, &input).await?;
                state.component = (code == 0).then_some(kept);
                return Ok((code, (code == 0).then_some(0)));
            }
            Code::AgentTool(component) => {
                let mut store = store(Vec::new())?;
                let tool = component.instantiate_async(&mut store).await?;
                execute(&mut store, &tool, &input).await?
            }
        };
        Ok((code, None))
    }
}

async fn fresh(store: &mut Store<Host>, module: &InstancePre<Host>) -> Result<Instance> {
    let instance = module.instantiate_async(&mut *store).await?;
    initialize(store, instance).await.map(|()| instance)
}

async fn initialize(store: &mut Store<Host>, instance: Instance) -> Result<()> {
    for name in [START, "_initialize"] {
        if let Some(function) = instance.get_func(&mut *store, name) {
            function.typed::<(), ()>(&*store)?.call_async(&mut *store, ()).await?;
        }
    }
    Ok(())
}

async fn run(store: &mut Store<Host>, instance: Instance) -> Result<i32> {
    let run = instance.get_typed_func::<(), i32>(&mut *store, "run");
    run.context("`run` must take nothing and return an i32")?.call_async(store, ()).await
}

async fn execute(
    store: &mut Store<Host>,
    tool: &AgentToolEnvironment,
    input: &[u8],
) -> Result<i32> {
    let script = str::from_utf8(input).context("the input is not UTF-8").map_err(unusable)?;
    match tool.call_run_execution(&mut *store, script).await? {
        Ok(text) => store.data().outlet.stdout().append(text.as_bytes()).map(|()| 0),
        Err(text) => store.data().outlet.stderr().append(text.as_bytes()).map(|()| 1),
    }
}

fn unusable(error: wasmtime::Error) -> wasmtime::Error {
    Halt(End::Unusable(describe(&error))).into()
}

fn explain(error: &wasmtime::Error) -> End {
    if let Some(Halt(end)) = error.downcast_ref() {
        end.clone()
    } else if let Some(I32Exit(code)) = error.downcast_ref() {
        End::Exit(*code)
    } else if error.downcast_ref() == Some(&Trap::OutOfFuel) {
        End::OutOfFuel
    } else {
        End::Trap(describe(error))
    }
}

/// An error can quote a module, so it has no natural bound.
fn describe(error: &wasmtime::Error) -> String {
    format!("{error:#}").chars().take(2000).collect()
}
