//! How a program tells its user about waits.

/// What to do while a request takes longer than it should.
#[derive(Clone, Copy)]
pub struct Console {
    /// Says one line.
    pub notice: fn(&str),
    /// Runs work that may be slow, under a label.
    pub during: fn(&str, &mut dyn FnMut()),
}
