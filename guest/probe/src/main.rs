//! A bare-metal guest for tests and benchmarks.

fn main() {}
