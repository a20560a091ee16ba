//! Files and folders as a tar stream, in constant memory. Init and the `coppice` command both use
//! it, so a copy needs no `tar` at either end.
//!
//! An archive is hostile: unpacking never follows a link that it brought, nor writes outside its destination.

mod cursor;
mod filter;
mod gather;
mod mirror;
mod pack;
mod regular;
mod replace;
mod unpack;

pub use filter::Filter;
pub use gather::{Ignore, Sources, tidy, top_folder};
pub use pack::pack;
pub use regular::{open_regular, read_regular};
pub use replace::{overwrite, replace};
pub use unpack::{Destination, Trust, Unpacked, unpack};
