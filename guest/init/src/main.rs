//! PID 1 of a Coppice guest.

fn main() {}
