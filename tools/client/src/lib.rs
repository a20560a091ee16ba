//! How the CLI, the benchmark and the tests reach a monitor: a blocking client of its control
//! socket or of a gateway, the folders that hold its state, and a guard for its process.
//!
//! The client and the guard work with Firecracker too.

mod client;
mod endpoint;
mod error;
pub mod folders;
mod gateway;
mod lease;
mod process;
mod response;
mod stream;

pub use client::{Canceller, Client};
pub use coppice_api::escape as segment;
pub use endpoint::{Endpoint, connect};
pub use error::Error;
pub use gateway::Gateway;
pub use lease::Lease;
pub use process::{SpawnError, VmmProcess};
pub use response::{Response, ResponseReader};
pub use stream::{Event, Input, Stream};
