//! Turns an OCI image into an ext4 root disk, with no root, no mount and no other program.
//!
//! Each layer is read once. Its files' contents go straight into the disk, and its names into a
//! tree in memory, from which the file system's metadata is written last. No name in a layer is
//! ever a path on the host, so a layer has nowhere to write but its image.
//!
//! It also makes the disks of volumes, and of folders that sandboxes mount.

mod archive;
mod blob;
mod data;
mod ext4;
mod image;
mod layer;
mod member;
mod stream;
mod tree;

pub use archive::Archive;
pub use blob::{Blob, Blobs, Digest, MAX_DOCUMENT, is_hex, read_document};
pub use data::{Listing, write_empty_disk};
pub use image::{Image, MANIFEST_TYPES};
pub use stream::{decompress, is_compressed};

/// Quotes a name from an image, which may be long, and any bytes.
fn shown(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&name[..name.len().min(300)]))
}
