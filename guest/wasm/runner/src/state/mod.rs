//! What a stateful tool keeps between calls: a shadow of its memories, globals and tables.
//!
//! Every call gets a new instance, laid over the shadow. Success commits what it touched. Any other
//! end only drops the instance, so there is no undoing to get wrong, of growth or of anything else.

mod expose;
mod shadow;

use std::collections::HashMap;
use std::sync::Arc;

use coppice_wasm_wire::Request;
use tokio::sync::{Mutex, OwnedMutexGuard};
use wasmtime::error::Context;
use wasmtime::{Extern, Func, Instance, InstancePre, Ref, Result, Store, Val, bail};

use crate::host::{AgentToolEnvironment, Host};
use expose::PREFIX;
pub use expose::{REPEATABLE, START, expose};
use shadow::Shadow;

/// By the tool's name.
#[derive(Default)]
pub struct States(parking_lot::Mutex<HashMap<String, Arc<Mutex<State>>>>);

#[derive(Default)]
pub struct State {
    /// Of the module that it belongs to.
    digest: u64,
    /// In the order of the added exports. `None` until a call has succeeded.
    parts: Option<Vec<Part>>,
    /// Wasmtime hides a component's state, so its instance is kept, and the VM does the reverting.
    pub component: Option<Kept>,
}

pub struct Kept {
    /// What it was made with, less the input. It holds on to those grants.
    pub request: Request,
    pub store: Store<Host>,
    pub tool: AgentToolEnvironment,
}

enum Part {
    Memory(Shadow),
    Number(Val),
    Reference(FunctionIndex),
    Table(Vec<FunctionIndex>),
}

/// Among the exported functions, which is the same in every instance. `None` is null.
type FunctionIndex = Option<usize>;

impl States {
    /// Waits for the tool's other calls. A changed module starts afresh.
    pub async fn lock(&self, tool: &str, digest: u64) -> OwnedMutexGuard<State> {
        let state = self.0.lock().entry(tool.into()).or_default().clone();
        let mut state = state.lock_owned().await;
        if state.digest != digest {
            *state = State { digest, ..State::default() };
        }
        state
    }
}

impl State {
    /// Makes a new instance what the last committed one was. Returns false if there was none.
    pub fn restore(&self, store: &mut Store<Host>, instance: Instance) -> Result<bool> {
        let Some(parts) = &self.parts else { return Ok(false) };
        let (exports, functions) = exposed(store, instance);
        let function = |index: &FunctionIndex| index.map(|index| functions[index]);
        for pair in parts.iter().zip(exports) {
            match pair {
                (Part::Memory(shadow), Extern::Memory(memory)) => {
                    shadow.lay_under(store, memory)?
                }
                (Part::Number(value), Extern::Global(global)) => global.set(&mut *store, *value)?,
                (Part::Reference(index), Extern::Global(global)) => {
                    global.set(&mut *store, Val::FuncRef(function(index)))?;
                }
                (Part::Table(elements), Extern::Table(table)) => {
                    for (at, index) in (0..).zip(elements) {
                        let element = Ref::Func(function(index));
                        if at < table.size(&*store) {
                            table.set(&mut *store, at, element)?;
                        } else {
                            table.grow(&mut *store, 1, element)?;
                        }
                    }
                }
                _ => bail!("the tool's state does not fit its module"),
            }
        }
        Ok(true)
    }

    /// Keeps what the instance now holds, and returns how many pages that took.
    pub fn commit(&mut self, store: &mut Store<Host>, instance: Instance) -> Result<u64> {
        let (exports, functions) = exposed(store, instance);
        let address = |store: &mut Store<Host>, function: Func| function.to_raw(store).addr();
        let indices: HashMap<_, _> =
            functions.into_iter().map(|function| address(store, function)).zip(0..).collect();
        let index = |store: &mut Store<Host>, function: Option<Func>| {
            let index = function.map(|function| indices.get(&address(store, function)).copied());
            index.map(|index| index.context("it refers to a function of the host")).transpose()
        };
        // Half of a commit would be worse than none, so a failure leaves no state at all.
        let mut old = self.parts.take().into_iter().flatten();
        let mut pages = 0;
        let save = |export| match (export, old.next()) {
            (Extern::Memory(memory), old) => {
                let old = if let Some(Part::Memory(shadow)) = old { Some(shadow) } else { None };
                let (shadow, written) = Shadow::commit(old, memory.data(&*store))?;
                pages += written;
                Ok(Part::Memory(shadow))
            }
            (Extern::Global(global), _) => match global.get(&mut *store) {
                Val::FuncRef(function) => index(store, function).map(Part::Reference),
                value => Ok(Part::Number(value)),
            },
            (Extern::Table(table), _) => {
                let elements = (0..table.size(&*store)).map(|at| {
                    let element = table.get(&mut *store, at);
                    index(store, element.and_then(|element| element.as_func()?.copied()))
                });
                elements.collect::<Result<_>>().map(Part::Table)
            }
            _ => bail!("it has state of an unknown kind"),
        };
        let parts = exports.into_iter().map(save).collect::<Result<_>>();
        self.parts = Some(parts.context("the tool's state could not be kept, and is lost")?);
        Ok(pages)
    }
}

/// Holds a stateful call's instance until the reply has gone, since freeing its pages takes time.
#[derive(Default)]
pub struct Spent(Option<(Store<Host>, Instance)>);

impl Spent {
    pub fn holds_an_instance(&self) -> bool {
        self.0.is_some()
    }

    pub async fn instantiate(
        &mut self,
        mut store: Store<Host>,
        module: &InstancePre<Host>,
    ) -> Result<(&mut Store<Host>, Instance)> {
        let instance = module.instantiate_async(&mut store).await?;
        Ok((&mut self.0.insert((store, instance)).0, instance))
    }
}

impl Drop for Spent {
    fn drop(&mut self) {
        let Some((store, instance)) = &mut self.0 else { return };
        for memory in exposed(store, *instance).0.into_iter().filter_map(Extern::into_memory) {
            shadow::release(memory.data_mut(&mut *store));
        }
    }
}

/// What `expose` added: the state, and the functions.
pub fn exposed<T>(store: &mut Store<T>, instance: Instance) -> (Vec<Extern>, Vec<Func>) {
    let mut state = Vec::new();
    let mut functions = Vec::new();
    let is_added = |name: &str| name.starts_with(PREFIX) && name != REPEATABLE;
    for export in instance.exports(store).filter(|export| is_added(export.name())) {
        match export.into_extern() {
            Extern::Func(function) => functions.push(function),
            other => state.push(other),
        }
    }
    (state, functions)
}
