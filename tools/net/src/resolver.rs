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

/// How long a request may wait for its lookups.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A name, and a type of record unless it is about addresses.
type Question = (String, Option<u16>);

pub struct Resolver {
    /// When the guest asked for what is being looked up. What was fresh then still counts, so that a
    /// request which takes several slow lookups comes to an end.
    pub asked_at: Instant,
    running: Vec<Question>,
    kept: HashMap<Question, (Found, Instant)>,
    sender: Sender<(Question, Found)>,
    results: Receiver<(Question, Found)>,
    bell: Arc<OwnedFd>,
}

impl Resolver {
    pub fn new() -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, results) = mpsc::channel();
        Ok(Self {
            asked_at: Instant::now(),
            running: Vec::new(),
            kept: HashMap::new(),
            sender,
            results,
            bell,
        })
    }

    /// Readable when there is something to [`collect`](Self::collect).
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// `None` means: ask again after the next [`collect`](Self::collect).
    pub fn get(&mut self, name: &str, kind: Option<u16>) -> Option<Found> {
        let question = (name.to_owned(), kind);
        if let Some((found, _)) =
            self.kept.get(&question).filter(|(_, since)| self.asked_at < *since + KEEP)
        {
            return Some(found.clone());
        }
        if self.running.len() == MAX_RUNNING || self.running.contains(&question) {
            return None;
        }
        let wanted = question.clone();
        let results = self.sender.clone();
        let bell = self.bell.clone();
        let started = std::thread::Builder::new().spawn(move || {
            let found = match &wanted {
                (name, None) => host::look_up(name),
                (name, Some(kind)) => host::look_up_records(name, *kind),
            };
            let _ = results.send((wanted, found));
            let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
        });
        if started.is_err() {
            return Some(Found::Failed);
        }
        self.running.push(question);
        None
    }

    pub fn collect(&mut self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        if self.kept.len() >= MAX_KEPT {
            self.kept.clear();
        }
        for (question, found) in self.results.try_iter() {
            self.running.retain(|other| *other != question);
            self.kept.insert(question, (found, Instant::now()));
        }
    }
}
