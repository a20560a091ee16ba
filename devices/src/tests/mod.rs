//! Tests that drive the devices as a guest does: through their registers, with rings in RAM.

mod block;
mod channel;
mod driver;
mod machine;
mod malformed;
mod net;
mod platform;
mod transport;
mod users;

pub(crate) use malformed::seeded;
