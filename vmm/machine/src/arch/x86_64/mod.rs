//! An x86-64 CPU as a guest sees it, and its saved state.

mod baseline;
mod cpuid;
mod state;
mod template;

pub use baseline::CpuBaseline;
pub use cpuid::CpuModel;
pub use state::{Chip, Clocks, KvmState, Registers};
pub use template::CpuTemplate;
