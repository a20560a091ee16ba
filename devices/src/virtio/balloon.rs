//! The balloon, through which the guest gives memory back: on request, or as it falls free.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::queue::{Queue, Request, field};
use crate::error::require;
use crate::{Counters, Fault, Flow};

// The features.
const STATISTICS: u32 = 1;
const DEFLATE_ON_OOM: u32 = 2;
const REPORTING: u32 = 5;

const PAGE: u64 = 4096;
const PAGES_PER_MIB: u32 = 256;
/// Linux lists 256 pages in a request.
const MAX_PAGES: usize = 2048;
/// Linux reports 32 blocks at a time, of 4 MiB at most. This bounds the work of a request.
const MAX_REPORT: usize = 256 << 20;
/// A statistic is a 16-bit tag and a 64-bit value.
const STATISTIC: usize = 10;
const MAX_STATISTICS: usize = 64;
/// Where in its configuration the driver says how many pages it has given up.
const ACTUAL: u32 = 4;

/// A balloon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BalloonConfig {
    /// How much memory the guest is asked to give up.
    pub target_mib: u32,
    /// The guest may take memory back when it runs out.
    pub deflate_on_oom: bool,
    /// How often the guest is asked for statistics. A balloon made with 0 never has any.
    pub statistics_interval_s: u16,
    /// The guest gives back large blocks of free memory unasked.
    pub free_page_reporting: bool,
}

/// What the guest has last said about its memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BalloonReport {
    /// The 4 KiB pages that it has given up.
    pub pages: u32,
    /// Its statistics, indexed by the tags of the virtio specification.
    pub statistics: [Option<u64>; 16],
}

/// Gives the host back whole pages of guest RAM, by address and length. What they then hold is
/// undefined. It says whether that worked, which it does not outside RAM.
pub type Discard = Arc<dyn Fn(u64, u64) -> bool + Send + Sync>;

pub(crate) struct Balloon {
    config: BalloonConfig,
    pub report: BalloonReport,
    discard: Discard,
    /// The features that the driver has taken.
    features: u64,
    /// When to ask for new statistics, if the driver has sent some.
    next_poll: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    config: BalloonConfig,
    pages: u32,
}

impl Balloon {
    pub fn new(config: BalloonConfig, discard: Discard) -> Self {
        Self { config, report: BalloonReport::default(), discard, features: 0, next_poll: None }
    }

    /// Takes a configuration that offers the same features.
    pub fn configure(&mut self, config: BalloonConfig) -> Result<(), Fault> {
        self.check_features(&config)?;
        if config.statistics_interval_s != self.config.statistics_interval_s {
            self.next_poll = self.next_poll.map(|_| Instant::now());
        }
        self.config = config;
        Ok(())
    }

    pub fn has_statistics(&self) -> bool {
        self.config.statistics_interval_s > 0
    }

    pub(super) fn features(&self) -> u64 {
        features(&self.config)
    }

    /// Inflate and deflate, then one for each of these features.
    pub(super) fn queues(features: u64) -> usize {
        2 + (features & (1 << STATISTICS | 1 << REPORTING)).count_ones() as usize
    }

    pub(super) fn config(&self) -> [u8; 8] {
        let target = self.config.target_mib.saturating_mul(PAGES_PER_MIB);
        (u64::from(self.report.pages) << 32 | u64::from(target)).to_le_bytes()
    }

    pub(super) fn write_config(&mut self, offset: u32, value: u32) {
        if offset == ACTUAL {
            self.report.pages = value;
        }
    }

    pub(super) fn start(&mut self, features: u64) {
        self.features = features;
    }

    pub(super) fn serve(
        &mut self,
        queues: &mut [Queue],
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        let [inflate, deflate, optional @ ..] = queues else { return Ok(()) };
        inflate.serve(|request| self.inflate(request, &mut counters.from_guest).map(|()| 0))?;
        // A page comes back by itself when the guest touches it.
        deflate.serve(|request| {
            counters.to_guest.count(request.readable() / 4 * PAGE as usize);
            Ok(0)
        })?;
        let mut optional = optional.iter_mut();
        if self.features & 1 << STATISTICS != 0
            && let Some(queue) = optional.next()
        {
            self.poll(queue)?;
        }
        let Some(reports) = optional.next() else { return Ok(()) };
        reports.serve(|request| {
            require(request.writable() <= MAX_REPORT, "a report of free pages is too large")?;
            for (address, len) in request.writable_buffers() {
                self.give_back(address, len as u64, &mut counters.from_guest);
            }
            counters.from_guest.requests += 1;
            Ok(0)
        })
    }

    fn inflate(&self, request: &Request, flow: &mut Flow) -> Result<(), Fault> {
        require(request.readable() <= 4 * MAX_PAGES, "a list of pages is too long")?;
        let mut list = vec![0; request.readable()];
        request.read(0, &mut list)?;
        let pages = list.as_chunks().0.iter().map(|&page| u64::from(u32::from_le_bytes(page)));
        let mut pages: Vec<_> = pages.collect();
        pages.sort_unstable();
        for run in pages.chunk_by(|a, b| a + 1 == *b) {
            self.give_back(run[0] * PAGE, run.len() as u64 * PAGE, flow);
        }
        flow.requests += 1;
        Ok(())
    }

    fn give_back(&self, address: u64, len: u64, flow: &mut Flow) {
        if (address | len).is_multiple_of(PAGE) && (self.discard)(address, len) {
            flow.bytes += len;
        } else {
            flow.errors += 1;
        }
    }

    /// The driver's one buffer stays in the queue, where a snapshot has it, until it is time for
    /// new statistics. Handing it back is what asks for them.
    fn poll(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        if queue.waiting()? == 0 {
            self.next_poll = None;
            return Ok(());
        }
        let request = queue.take()?;
        let mut bytes = [0; STATISTIC * MAX_STATISTICS];
        let bytes = &mut bytes[..request.readable().min(STATISTIC * MAX_STATISTICS)];
        request.read(0, bytes)?;
        for statistic in bytes.as_chunks::<STATISTIC>().0 {
            let tag = u16::from_le_bytes(field(statistic, 0));
            if let Some(value) = self.report.statistics.get_mut(usize::from(tag)) {
                *value = Some(u64::from_le_bytes(field(statistic, 2)));
            }
        }
        let now = Instant::now();
        let interval = Duration::from_secs(self.config.statistics_interval_s.into());
        if *self.next_poll.get_or_insert(now + interval) <= now {
            self.next_poll = None;
            queue.complete(0)?;
        }
        Ok(())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_poll
    }

    pub(super) fn reset(&mut self) {
        self.report = Default::default();
        self.next_poll = Default::default();
    }

    pub(super) fn save(&self) -> State {
        State { config: self.config, pages: self.report.pages }
    }

    pub(super) fn check(&self, state: &State) -> Result<(), Fault> {
        self.check_features(&state.config)
    }

    pub(super) fn restore(&mut self, state: &State) {
        self.reset();
        self.config = state.config;
        self.report.pages = state.pages;
    }

    fn check_features(&self, config: &BalloonConfig) -> Result<(), Fault> {
        require(
            features(config) == self.features(),
            "statistics, deflate_on_oom and free page reporting are on or off from boot",
        )
    }
}

fn features(config: &BalloonConfig) -> u64 {
    u64::from(config.deflate_on_oom) << DEFLATE_ON_OOM
        | u64::from(config.statistics_interval_s > 0) << STATISTICS
        | u64::from(config.free_page_reporting) << REPORTING
}
