//! Dockerfiles, with no Docker. The text becomes a plan of steps, each with a key that covers all that
//! it depends on. A sandbox carries them out, and its snapshot after each step is that step's cache.

mod builder;
mod cache;
mod context;
mod lines;
mod mounts;
mod plan;
mod stage;
mod words;

use std::path::PathBuf;

use clap::Args;

use crate::values;
pub use builder::Builder;
pub use cache::clear as clear_cache;
pub use plan::{LARGEST_ENVIRONMENT, LONGEST_LABEL, MAX_INSTRUCTIONS, plan};
pub use stage::{Action, Bundle, Files, Install, Program, Run, Stage, key};
pub use words::{Variables, expand_text};

#[derive(Args)]
pub struct Dockerfile {
    /// Follow a Dockerfile, whose COPY reads this folder
    #[arg(conflicts_with_all = ["from", "run", "copy"])]
    pub context: Option<PathBuf>,
    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, requires = "context")]
    file: Option<PathBuf>,
    /// Set one of its ARGs (repeatable)
    #[arg(long = "build-arg", value_name = "KEY=VALUE", value_parser = values::pair, requires = "context")]
    arguments: Vec<(String, String)>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE", requires = "context")]
    target: Option<String>,
    /// Carry out every step again
    #[arg(long, requires = "context")]
    pub no_cache: bool,
}
