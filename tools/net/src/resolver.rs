//! Lookups that never make the caller wait: each runs on a thread, and rings a bell when done.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use crate::host::{self, Found};

const MAX_RUNNING: usize = 8;
const MAX_KEPT: usize = 1024;
/// Long enough for the connection that follows a lookup. The host's resolver has the real cache.
const KEEP: Duration = Duration::from_secs(5);

pub struct Resolver {
    running: Vec<String>,
    kept: HashMap<String, (Found, Instant)>,
    sender: Sender<(String, Found)>,
    results: Receiver<(String, Found)>,
    bell: Arc<OwnedFd>,
}

impl Resolver {
    pub fn new() -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, results) = mpsc::channel();
        Ok(Self { running: Vec::new(), kept: HashMap::new(), sender, results, bell })
    }

    /// Readable when there is something to [`collect`](Self::collect).
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// `None` means: ask again after the next [`collect`](Self::collect).
    pub fn get(&mut self, name: &str) -> Option<Found> {
        if let Some((found, _)) = self.kept.get(name).filter(|(_, since)| since.elapsed() < KEEP) {
            return Some(found.clone());
        }
        if self.running.len() == MAX_RUNNING || self.running.iter().any(|other| other == name) {
            return None;
        }
        let wanted = name.to_owned();
        let results = self.sender.clone();
        let bell = self.bell.clone();
        let started = std::thread::Builder::new().spawn(move || {
            let found = host::look_up(&wanted);
            let _ = results.send((wanted, found));
            let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
        });
        if started.is_err() {
            return Some(Found::Failed);
        }
        self.running.push(name.into());
        None
    }

    pub fn collect(&mut self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        if self.kept.len() >= MAX_KEPT {
            self.kept.clear();
        }
        for (name, found) in self.results.try_iter() {
            self.running.retain(|other| *other != name);
            self.kept.insert(name, (found, Instant::now()));
        }
    }
}
