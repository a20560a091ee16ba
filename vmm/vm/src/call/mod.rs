//! A call on its way to init, and what comes back.

mod end;
mod request;
mod stream;

pub use end::{CallEnd, Finished, Output};
pub use request::CallRequest;
pub use stream::{CallInput, CallStream};
