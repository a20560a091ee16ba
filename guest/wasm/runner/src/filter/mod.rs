//! Filters: small commands that only turn input into output, as most pure logic does.
//!
//! Such a call takes microseconds, so building an instance and all of WASI for it would take most
//! of its time. A filter's one instance is instead put back as it began, and since none of its
//! imports can wait, it runs on the caller's own stack.

mod wasi;

use coppice_wasm_wire::{End, Request};
use parking_lot::Mutex;
use wasmtime::error::Context;
use wasmtime::{
    Extern, Global, InstancePre, Memory, Module, Result, Store, TypedFunc, UpdateDeadline, Val,
};

use crate::host::{Allowance, Halt, Output};
use crate::leash::Leash;
use crate::state::{REPEATABLE, START, exposed};
use wasi::Io;

const PAGE: usize = 4096;
/// Beyond this, comparing a memory takes longer than a new instance does.
const MAX_MEMORY: usize = 512 << 10;

pub struct Filter {
    module: InstancePre<Io>,
    idle: Mutex<Option<Box<Instance>>>,
}

struct Instance {
    store: Store<Io>,
    entries: Vec<TypedFunc<(), ()>>,
    memory: Memory,
    /// What it began with: each page that is not zeros, each mutable global, and its size in all.
    pages: Vec<Option<Box<[u8]>>>,
    globals: Vec<(Global, Val)>,
    bytes: u64,
}

impl Filter {
    /// `None` if the module is not one.
    pub fn new(module: &Module) -> Option<Self> {
        let memory = module.get_export(REPEATABLE)?.memory()?.clone();
        let small = memory.minimum().saturating_mul(memory.page_size()) <= MAX_MEMORY as u64;
        module.get_export("_start").filter(|_| small)?;
        let module = wasi::linker(module.engine()).ok()?.instantiate_pre(module).ok()?;
        Some(Self { module, idle: Mutex::default() })
    }

    pub fn run(&self, request: Request, output: &Output, leash: &Leash) -> Result<()> {
        let limits = request.limits;
        let idle = self.idle.lock().take();
        let mut instance = idle.map_or_else(|| self.instantiate(limits.memory_bytes), Ok)?;
        let Instance { store, entries, memory, bytes, .. } = &mut *instance;
        let left = limits.memory_bytes.checked_sub(*bytes).ok_or(Halt(End::OutOfMemory))?;
        store.data_mut().begin(request, output, leash, *memory, Allowance(left));
        store.set_epoch_deadline(1);
        limits.fuel.map_or(Ok(()), |fuel| store.set_fuel(fuel))?;

        let ended = entries.iter().try_for_each(|entry| entry.call(&mut *store, ()));
        if instance.reset().is_some() {
            self.idle.lock().get_or_insert(instance);
        }
        ended
    }

    fn instantiate(&self, memory_bytes: u64) -> Result<Box<Instance>> {
        let mut store = Store::new(self.module.module().engine(), Io::new(Allowance(memory_bytes)));
        store.limiter(|io| &mut io.allowance);
        store.epoch_deadline_callback(|store| match store.data().must_stop() {
            true => Err(Halt(End::TimedOut).into()),
            false => Ok(UpdateDeadline::Continue(1)),
        });
        // Setting it up may run code of Wasmtime's own making, but none of the module's.
        store.set_epoch_deadline(1);
        let _ = store.set_fuel(u64::MAX);
        let instance = self.module.instantiate(&mut store)?;
        let entries = [START, "_start"].map(|name| instance.get_func(&mut store, name));
        let entries = entries.iter().flatten().map(|entry| entry.typed(&store));
        let entries = entries.collect::<Result<_>>()?;
        let memory = instance.get_memory(&mut store, REPEATABLE).context("it has no memory")?;
        let globals = exposed(&mut store, instance).0.into_iter().filter_map(Extern::into_global);
        let globals = globals.map(|global| (global, global.get(&mut store))).collect();
        let pages = memory.data(&store).chunks(PAGE);
        let pages = pages.map(|page| (!is_blank(page)).then(|| page.into())).collect();
        let bytes = memory_bytes - store.data().allowance.0;
        Ok(Box::new(Instance { store, entries, memory, pages, globals, bytes }))
    }
}

impl Instance {
    /// Fails if its memory has grown, which nothing can undo.
    fn reset(&mut self) -> Option<()> {
        self.store.data_mut().end();
        let memory = self.memory.data_mut(&mut self.store);
        if memory.len() != self.pages.len() * PAGE {
            return None;
        }
        for (page, first) in memory.chunks_mut(PAGE).zip(&self.pages) {
            // Writing a page that is right would dirty it for the guest's next snapshot.
            match first.as_deref() {
                Some(first) if page != first => page.copy_from_slice(first),
                None if !is_blank(page) => page.fill(0),
                _ => {}
            }
        }
        self.globals.iter().try_for_each(|(global, first)| global.set(&mut self.store, *first).ok())
    }
}

fn is_blank(page: &[u8]) -> bool {
    #[inline(always)]
    fn scan(page: &[u8]) -> bool {
        page.as_chunks().0.iter().fold(0, |any, &word| any | u64::from_ne_bytes(word)) == 0
    }
    #[target_feature(enable = "avx2")]
    fn with_avx2(page: &[u8]) -> bool {
        scan(page)
    }
    // SAFETY: the CPU has it.
    if is_x86_feature_detected!("avx2") { unsafe { with_avx2(page) } } else { scan(page) }
}
