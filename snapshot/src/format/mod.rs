//! Pages on disk: a crash-safe folder of checksummed files, and compressed deltas inside them.
//!
//! `docs/formats.md` specifies the bytes. What the files mean is up to `coppice-store`.

mod container;
mod delta;
mod folder;
mod output;
mod remote;
mod stub;

pub use container::{Container, Tag, Writer};
pub use delta::Delta;
pub(crate) use delta::{DeltaWriter, WINDOW, Window};
pub use folder::{Batch, Folder};
pub use remote::Supplier;
pub(crate) use remote::patiently;
pub use stub::write_stub;
