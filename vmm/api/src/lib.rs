//! What the monitor and its clients say to each other: ids, errors, the bodies of requests and
//! replies, and the frames of a stream. Nothing here does any I/O.
//!
//! [`routes`] lists every route. `docs/openapi.yaml` is generated from that list and from these
//! types, whose comments become its descriptions. In a request, `None` means the default.

mod bundles;
mod calls;
mod cells;
mod error;
mod files;
pub mod frames;
mod id;
pub mod json;
mod layer_id;
mod node;
mod processes;
mod query;
pub mod reference;
pub mod routes;
mod sandboxes;
mod secrets;
mod snapshots;
mod store;
mod tools;
mod volumes;

pub use bundles::*;
pub use calls::*;
pub use cells::*;
pub use error::*;
pub use files::*;
pub use id::*;
pub use layer_id::*;
pub use node::*;
pub use processes::*;
pub use query::*;
pub use sandboxes::*;
pub use secrets::*;
pub use snapshots::*;
pub use store::*;
pub use tools::*;
pub use volumes::*;
