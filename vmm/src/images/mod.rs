//! Images, and their golden snapshots.

mod collect;
mod folder;
mod golden;
mod recipe;
mod warm_up;

pub(crate) use folder::ImageFolder;
pub(crate) use golden::Goldens;
pub use recipe::Image;
