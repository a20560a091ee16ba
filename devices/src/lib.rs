//! The devices of a Coppice machine.
