//! Sandboxes that do not outlive the command, even one that is interrupted.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use coppice_client::Client;
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use crate::output::notice;
use crate::sandbox;

/// A set of sandboxes, removed on drop or on a signal that would end the process.
pub struct Throwaways(Arc<Shared>);

struct Shared {
    socket: PathBuf,
    /// Locked while one is created, so that a signal at that moment waits to learn its id.
    ids: Mutex<Vec<String>>,
}

impl Throwaways {
    pub fn new(client: &Client) -> Result<Self> {
        let shared = Arc::new(Shared { socket: client.socket().into(), ids: Mutex::default() });
        watch_signals(shared.clone()).context("cannot handle signals")?;
        Ok(Self(shared))
    }

    /// Creates a sandbox, and returns its id.
    pub fn create(&self, client: &mut Client, body: &Value) -> Result<String> {
        let mut ids = self.0.ids();
        let id = sandbox::field(&sandbox::create(client, body)?, "id")?.to_owned();
        ids.push(id.clone());
        Ok(id)
    }
}

impl Drop for Throwaways {
    fn drop(&mut self) {
        self.0.remove(&mut self.0.ids());
    }
}

impl Shared {
    fn ids(&self) -> MutexGuard<'_, Vec<String>> {
        self.ids.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remove(&self, ids: &mut Vec<String>) {
        for id in ids.drain(..) {
            let removed =
                Client::connect(&self.socket).and_then(|mut c| c.delete(&sandbox::route(&id)));
            if let Err(error) = removed
                && error.code() != Some("not_found")
            {
                notice(format_args!("cannot remove the throwaway sandbox {id}: {error}"));
            }
        }
    }
}

/// The first signal removes the sandboxes, then takes its course. A later one does not wait.
fn watch_signals(shared: Arc<Shared>) -> io::Result<()> {
    let mut watched = vec![SIGINT, SIGTERM];
    // SAFETY: ignoring a signal installs no code. The old setting tells whether `nohup` did so.
    if unsafe { libc::signal(SIGHUP, libc::SIG_IGN) } != libc::SIG_IGN {
        watched.push(SIGHUP);
    }
    let mut signals = Signals::new(watched)?;
    thread::Builder::new().spawn(move || {
        let Some(signal) = signals.forever().next() else {
            return;
        };
        let end = move || drop(low_level::emulate_default_handler(signal));
        thread::spawn(move || {
            // Held to the end, so that the main thread cannot report its broken call as an error.
            let mut ids = shared.ids();
            shared.remove(&mut ids);
            end();
        });
        // One request to stop often arrives twice: sent to the process, and to its group.
        thread::sleep(Duration::from_secs(1));
        signals.pending().for_each(drop);
        notice("waiting to remove the sandbox. Interrupt again to leave it");
        signals.forever().next();
        end();
    })?;
    Ok(())
}
