//! The serial console of the sandbox `default`, on stdin and stdout.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Once;
use std::thread;
use std::time::Duration;

use coppice_vmm::{Role, Tenant};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

/// Output beyond this, while nobody reads stdout, is dropped: the guest never waits.
const MAX_PENDING: usize = 1 << 20;
/// How long an exit waits for stdout to take the guest's last words.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);
/// How long to wait for room in the guest's serial port.
const RETRY: Duration = Duration::from_millis(2);

struct Output {
    pending: Vec<u8>,
    writing: bool,
}

static OUTPUT: Mutex<Output> = Mutex::new(Output { pending: Vec::new(), writing: false });
static CHANGED: Condvar = Condvar::new();
static ORIGINAL_MODE: Mutex<Option<Termios>> = Mutex::new(None);
static REDIRECTED: Mutex<Option<File>> = Mutex::new(None);

/// Sends the output to a file instead of stdout, if this comes before [`attach`].
pub fn redirect(file: File) {
    *REDIRECTED.lock() = Some(file);
}

/// Starts copying in both directions, if that has not been done.
pub fn attach(tenant: &Tenant) {
    static ATTACH: Once = Once::new();
    ATTACH.call_once(|| {
        let tenant = tenant.clone();
        let output = Role::Control.spawn("stdout", copy_output);
        let input = Role::Control.spawn("stdin", move || copy_input(&tenant));
        if let Err(error) = output.and(input) {
            tracing::warn!("the console is not connected: {error}");
        }
    });
}

/// Queues the guest's output.
pub fn print(bytes: &[u8]) {
    let mut output = OUTPUT.lock();
    if output.pending.len() < MAX_PENDING {
        output.pending.extend_from_slice(bytes);
        CHANGED.notify_all();
    }
}

/// Flushes the output, and leaves the terminal as it was found.
pub fn finish() {
    let unfinished = |output: &mut Output| output.writing || !output.pending.is_empty();
    CHANGED.wait_while_for(&mut OUTPUT.lock(), unfinished, FLUSH_LIMIT);
    if let Some(mode) = ORIGINAL_MODE.lock().take() {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &mode);
    }
}

fn copy_output() {
    let mut target: Box<dyn Write> = match REDIRECTED.lock().take() {
        Some(file) => Box::new(file),
        None => Box::new(io::stdout()),
    };
    let mut output = OUTPUT.lock();
    loop {
        CHANGED.wait_while(&mut output, |output| output.pending.is_empty());
        let bytes = std::mem::take(&mut output.pending);
        output.writing = true;
        // A closed stdout is no reason to stop the guest.
        let _ = MutexGuard::unlocked(&mut output, || target.write_all(&bytes).and(target.flush()));
        output.writing = false;
        CHANGED.notify_all();
    }
}

fn copy_input(tenant: &Tenant) {
    if let Ok(original) = termios::tcgetattr(io::stdin()) {
        // In the background, touching the terminal would stop the whole process.
        if termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp()) {
            return;
        }
        let mut raw = original.clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        *ORIGINAL_MODE.lock() = Some(original);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw);
    }
    let mut buffer = [0; 1024];
    while let Ok(len @ 1..) = io::stdin().read(&mut buffer) {
        let mut rest = &buffer[..len];
        while let Ok(taken) = tenant.sandbox(crate::DEFAULT).and_then(|s| s.type_on_console(rest)) {
            rest = &rest[taken..];
            if rest.is_empty() {
                break;
            }
            thread::sleep(RETRY);
        }
    }
}
