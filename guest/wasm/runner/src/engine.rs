//! Wasmtime's engines, and the clock that interrupts what runs on them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Thread};
use std::time::Duration;

use wasmtime::{Config, Enabled, Engine, PoolingAllocationConfig, Result};

/// How many calls run at once. Others wait to be accepted.
pub const MAX_CALLS: u32 = 64;
/// How often running Wasm yields, and a call's deadline and connection are looked at.
pub const TICK: Duration = Duration::from_millis(10);

/// What a call needs of its engine.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flavour {
    /// Counting is compiled in, so it takes other code.
    pub fuel: bool,
    /// Its memory is remapped, so it must not come from the pool.
    pub stateful: bool,
}

static ENGINES: [OnceLock<Engine>; 4] = [const { OnceLock::new() }; 4];

pub fn get(Flavour { fuel, stateful }: Flavour) -> Result<&'static Engine> {
    let slot = &ENGINES[usize::from(fuel) * 2 + usize::from(stateful)];
    if let Some(engine) = slot.get() {
        return Ok(engine);
    }
    let mut config = config(fuel);
    if !stateful {
        config.allocation_strategy(pool());
    }
    let engine = Engine::new(&config)?;
    Ok(slot.get_or_init(|| engine))
}

/// One that compiles for every x86-64 CPU, since naming a target turns off what this one adds.
pub fn portable(fuel: bool) -> Result<Engine> {
    Engine::new(config(fuel).target("x86_64-unknown-linux-gnu")?)
}

fn config(fuel: bool) -> Config {
    let mut config = Config::new();
    config.epoch_interruption(true).consume_fuel(fuel);
    config.memory_may_move(false).wasm_memory64(false);
    // A trap is reported by its cause alone, which makes code smaller and `exit` quicker.
    config.wasm_backtrace_max_frames(None).generate_address_map(false).native_unwind_info(false);
    config
}

/// Address space only: a slot takes memory while it is used, and a little while it stays warm.
fn pool() -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_stacks(MAX_CALLS).total_component_instances(MAX_CALLS);
    pool.total_core_instances(MAX_CALLS * 128).max_core_instance_size(8 << 20);
    pool.total_memories(MAX_CALLS * 4).max_memories_per_module(4).max_memory_size(4 << 30);
    pool.total_tables(MAX_CALLS * 4).max_tables_per_module(4).table_elements(100_000);
    // Rewriting a few pages is quicker than dropping them and faulting them back.
    pool.linear_memory_keep_resident(512 << 10).table_keep_resident(64 << 10);
    pool.max_unused_warm_slots(8).pagemap_scan(Enabled::Auto);
    pool
}

/// Advances the epoch while calls run. Otherwise it sleeps for good, so an idle guest stays idle.
pub struct Ticker(Thread);

/// How many ticks it goes on for after the last call. To wake it costs as much as a short call does.
const LINGER: u32 = 3;

static RUNNING: AtomicUsize = AtomicUsize::new(0);

impl Ticker {
    pub fn start() -> Result<Self> {
        let tick = || {
            loop {
                thread::park();
                let mut left = LINGER;
                while left > 0 {
                    thread::sleep(TICK);
                    ENGINES.iter().filter_map(OnceLock::get).for_each(Engine::increment_epoch);
                    left = if RUNNING.load(Ordering::Acquire) > 0 { LINGER } else { left - 1 };
                }
            }
        };
        Ok(Self(thread::Builder::new().name("epoch".into()).spawn(tick)?.thread().clone()))
    }

    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        RUNNING.fetch_add(1, Ordering::Release);
        self.0.unpark();
        let result = call();
        RUNNING.fetch_sub(1, Ordering::Release);
        result
    }
}
