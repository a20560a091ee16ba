//! A call on its way to init, and what comes back.

mod end;
mod request;
mod stream;
mod table;

pub use end::{CallEnd, Finished, Output};
pub use request::{CallRequest, MAX_BACKLOG, Opening, Tell, init_too_old, too_much_input};
pub use stream::{CallInput, CallStream};
pub use table::CallTable;
