//! The parts of the probe that also run on the host: what it writes where, so that its answers can
//! be predicted, and its encoding of frames, so that it can be tested against the real one.
//!
//! The guest itself, and the list of its commands, is in `main.rs`.

#![cfg_attr(not(test), no_std)]

pub mod pattern;
pub mod trace;
pub mod wire;
