//! Files and folders as a tar stream, in constant memory. Init and the `coppice` command both use
//! it, so a copy needs no `tar` at either end.
//!
//! An archive is hostile: unpacking never follows a link that it brought, nor writes outside its destination.

mod pack;
mod replace;
mod unpack;

pub use pack::pack;
pub use replace::{overwrite, replace};
pub use unpack::{Destination, Trust, unpack};
