//! A sandbox's labels and lifetime, which its user can change at any time.

use std::time::{Duration, Instant};

use coppice_api::{Error, Labels, OnExpiry, Result, UpdateRequest, bad_request};
use coppice_store::{Settings, wall_ms};

use super::SandboxInner;
use crate::run_slots::Occupant;
use crate::tags::check_labels;

#[derive(Clone)]
pub(super) struct Terms {
    pub labels: Labels,
    pub expiry: Option<Instant>,
    pub on_expiry: OnExpiry,
}

impl Terms {
    fn due(&self) -> Option<OnExpiry> {
        self.expiry.filter(|&expiry| expiry <= Instant::now()).map(|_| self.on_expiry)
    }

    fn changed_by(mut self, request: UpdateRequest) -> Result<Self> {
        for (name, value) in request.labels.unwrap_or_default() {
            match value {
                Some(value) => self.labels.insert(name, value),
                None => self.labels.remove(&name),
            };
        }
        check_labels(&self.labels)?;
        self.expiry = match (request.ttl_ms, request.keep.unwrap_or_default()) {
            (Some(_), true) => return Err(bad_request("give ttl_ms or keep, not both")),
            (Some(ms), false) => Instant::now().checked_add(Duration::from_millis(ms)),
            (None, true) => None,
            (None, false) => self.expiry,
        };
        self.on_expiry = request.on_expiry.unwrap_or(self.on_expiry);
        Ok(self)
    }
}

impl SandboxInner {
    pub fn update(&self, request: UpdateRequest) -> Result<()> {
        let mut catalog = self.services.catalog.lock();
        let mut terms = self.terms.lock();
        // The tenant may be deleting it already.
        if terms.due() == Some(OnExpiry::Delete) {
            return Err(Error::deleted());
        }
        *terms = terms.clone().changed_by(request)?;
        catalog.set_expiry(self.id, terms.expiry);
        Ok(())
    }

    pub fn copy_terms_to(&self, settings: &mut Settings) {
        let Terms { labels, expiry, on_expiry } = self.terms.lock().clone();
        settings.labels = labels;
        settings.expires_ms = wall_ms(expiry);
        settings.on_expiry = on_expiry;
    }

    /// What is to become of it, if it has expired.
    pub fn expired(&self) -> Option<OnExpiry> {
        self.terms.lock().due()
    }

    /// Suspends one that has expired, and returns false if that must be tried again.
    pub fn suspend_for_expiry(&self) -> bool {
        let is_running = self.summary().is_some_and(|summary| summary.has_vm);
        match if is_running { self.try_evict() } else { Ok(true) } {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => tracing::warn!("{} has expired, but runs on: {error}", self.id),
        }
        let mut terms = self.terms.lock();
        if terms.due() == Some(OnExpiry::Suspend) {
            terms.expiry = None;
        }
        true
    }
}
