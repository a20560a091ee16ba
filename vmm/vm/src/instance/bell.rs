//! Waking a thread so that it takes over the waker's core, unless another is idle.
//!
//! Linux does that for a socket's reader, since it expects the writer to sleep next. A thread that waits
//! on a futex goes back to its last core instead, and queues there while the waker's goes idle.

use std::io;
use std::os::unix::net::UnixStream;

use rustix::net::{RecvFlags, SendFlags, recv, send};

pub struct Bell {
    ringer: UnixStream,
    listener: UnixStream,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        UnixStream::pair().map(|(ringer, listener)| Self { ringer, listener })
    }

    /// Ends the wait that is under way, or else the next.
    pub fn ring(&self) {
        // This fails only if the socket is full of earlier rings.
        let _ = send(&self.ringer, &[0], SendFlags::DONTWAIT);
    }

    /// It may also end for no reason.
    pub fn wait(&self) {
        let _ = recv(&self.listener, &mut [0; 64], RecvFlags::empty());
    }
}
