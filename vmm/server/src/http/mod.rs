//! As much of HTTP/1.1 as the control socket needs.

mod body;
mod request;
mod response;

pub use body::Body;
pub(crate) use request::{BUSY, CONTINUE, Share};
pub use request::{End, Extras, Length, Reader, Request};
pub(crate) use response::Response;
