//! What is spoken on the monitor's sockets.

mod bridge;
mod control;
mod firecracker;
mod v1;

pub use bridge::Bridge;
pub use control::ControlSocket;
pub use firecracker::{FIRECRACKER_VERSION, Firecracker};
pub use v1::V1;
