//! A tenant: its monitor, and what it may ask of that.

use std::num::NonZeroU32;
use std::sync::Arc;

use coppice_api::{ErrorKind, Network, Result, SandboxInfo, bad_request};
use coppice_uplink::Policy;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::builds::Builds;
use crate::config::Allowance;
use crate::guest::Guests;
use crate::launch::Launcher;
use crate::monitor::Monitor;
use crate::volume_locks::VolumeLocks;

const USUAL_REQUESTS_PER_SECOND: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
/// Half of the connections that a monitor takes, and its visitors have the other half.
const USUAL_MAX_REQUESTS: u32 = 2000;
const USUAL_MAX_BUILDS: u32 = 4;
const USUAL_MAX_UPLOAD_MIB: u32 = 2048;

pub struct Tenant {
    pub name: String,
    pub monitor: Monitor,
    pub guests: Guests,
    pub builds: Builds,
    pub volumes: VolumeLocks,
    /// The most that its sandboxes may reach.
    pub network: Policy,
    /// For requests with one of its keys, or a token that opens all of a sandbox.
    pub own: Throttle,
    /// For the rest, which therefore cannot crowd those out.
    pub visitors: Throttle,
    /// Held while the gateway has a list of all its sandboxes or snapshots, which can be large.
    pub listing: tokio::sync::Mutex<()>,
    /// Held while one of E2B's templates is being prepared.
    pub preparing: tokio::sync::Mutex<()>,
}

pub struct Throttle {
    per_second: NonZeroU32,
    rate: DefaultDirectRateLimiter,
    most: u32,
    under_way: Arc<Semaphore>,
}

impl Tenant {
    pub fn new(name: &str, allowance: &Allowance, launcher: Arc<Launcher>) -> Self {
        let at_once = allowance.max_builds.map_or(USUAL_MAX_BUILDS, NonZeroU32::get);
        let upload_mib = allowance.max_upload_mib.map_or(USUAL_MAX_UPLOAD_MIB, NonZeroU32::get);
        let builds = Builds::new(name, launcher.clone(), at_once, upload_mib);
        let keeps_connections = !launcher.monitors.moves_sandboxes();
        let monitor = Monitor::new(launcher, name.into(), allowance.monitor_flags());
        Self {
            name: name.into(),
            guests: Guests::new(&monitor, keeps_connections),
            monitor,
            builds,
            volumes: VolumeLocks::default(),
            network: allowance.network.clone().unwrap_or_else(Policy::open),
            own: Throttle::new(allowance),
            visitors: Throttle::new(allowance),
            listing: tokio::sync::Mutex::default(),
            preparing: tokio::sync::Mutex::default(),
        }
    }

    /// What to tell the monitor when a client asks for this network.
    pub fn permit(&self, network: Network) -> Result<Network> {
        let wanted =
            Policy::try_from(network).map_err(|error| bad_request(error).context("network"))?;
        let beyond =
            |error| ErrorKind::Forbidden.because(error).context("this tenant's network is limited");
        wanted.within(&self.network).map(Into::into).map_err(beyond)
    }

    /// A fork inherits its parent's network, which may be from before the allowance was narrowed.
    pub fn check_can_fork(&self, parent: &SandboxInfo) -> Result<()> {
        self.permit(parent.network.clone()).map(drop)
    }
}

impl Throttle {
    pub fn new(allowance: &Allowance) -> Self {
        let per_second = allowance.requests_per_second.unwrap_or(USUAL_REQUESTS_PER_SECOND);
        let most = allowance.max_requests.map_or(USUAL_MAX_REQUESTS, NonZeroU32::get);
        Self {
            per_second,
            rate: RateLimiter::direct(Quota::per_second(per_second)),
            most,
            under_way: Arc::new(Semaphore::new(most as usize)),
        }
    }

    /// Counts a request, which is under way until the permit is dropped.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit> {
        let Self { per_second, most, .. } = self;
        if self.rate.check().is_err() {
            let why = format_args!("this tenant may make {per_second} requests a second");
            return Err(ErrorKind::OverBudget.because(why));
        }
        self.under_way.clone().try_acquire_owned().map_err(|_| {
            ErrorKind::OverBudget.because(format_args!("this tenant has {most} requests under way"))
        })
    }
}
