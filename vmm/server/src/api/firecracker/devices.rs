//! The routes of network interfaces, the balloon and rate limiters, and changes to drives.

use std::path::PathBuf;

use coppice_api::bad_request;
use coppice_vmm::{
    BalloonConfig, Bucket, ErrorKind, InterfaceConfig, Limited, MachineConfig, RateLimit,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Firecracker, Result};
use crate::http::{Request, Response};

/// The balloon's statistics, in the order of their virtio tags.
const STATISTICS: &str = "swap_in swap_out major_faults minor_faults free_memory total_memory \
    available_memory disk_caches hugetlb_allocations hugetlb_failures oom_kill alloc_stall \
    async_scan direct_scan async_reclaim direct_reclaim";
const PAGES_PER_MIB: u64 = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limiter {
    bandwidth: Option<Tokens>,
    ops: Option<Tokens>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tokens {
    size: u64,
    one_time_burst: Option<u64>,
    refill_time: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Interface {
    iface_id: String,
    host_dev_name: String,
    guest_mac: Option<String>,
    mtu: Option<u16>,
    rx_rate_limiter: Option<Limiter>,
    tx_rate_limiter: Option<Limiter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InterfacePatch {
    iface_id: String,
    rx_rate_limiter: Option<Limiter>,
    tx_rate_limiter: Option<Limiter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DrivePatch {
    drive_id: String,
    path_on_host: Option<PathBuf>,
    rate_limiter: Option<Limiter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Balloon {
    amount_mib: u32,
    deflate_on_oom: bool,
    stats_polling_interval_s: Option<u16>,
    free_page_reporting: Option<bool>,
    free_page_hinting: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BalloonPatch {
    amount_mib: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatisticsPatch {
    stats_polling_interval_s: u16,
}

impl Firecracker {
    pub(super) fn devices(&self, request: &Request, path: &[&str]) -> Result {
        match (request.method.as_str(), path) {
            ("PUT", ["network-interfaces", id]) => self.put_interface(id, request.json()?),
            ("PATCH", ["network-interfaces", id]) => {
                let InterfacePatch { iface_id, rx_rate_limiter, tx_rate_limiter } =
                    request.json()?;
                check_id("iface_id", &iface_id, id)?;
                self.patch_limit(Limited::Receive(iface_id.clone()), rx_rate_limiter)?;
                self.patch_limit(Limited::Transmit(iface_id), tx_rate_limiter)
            }
            ("PATCH", ["drives", id]) => {
                let DrivePatch { drive_id, path_on_host, rate_limiter } = request.json()?;
                check_id("drive_id", &drive_id, id)?;
                if let Some(path) = path_on_host {
                    self.started()?.replace_drive(id, &path)?;
                }
                self.patch_limit(Limited::Drive(drive_id), rate_limiter)
            }
            ("PUT", ["balloon"]) => self.put_balloon(request.json()?),
            ("GET", ["balloon"]) => return Response::json(&describe_balloon(self.balloon()?)),
            ("GET", ["balloon", "statistics"]) => return self.statistics(),
            ("PATCH", ["balloon"]) => {
                let BalloonPatch { amount_mib } = request.json()?;
                let mut balloon = self.balloon()?;
                balloon.target_mib = amount_mib;
                self.started()?.set_balloon(balloon)
            }
            ("PATCH", ["balloon", "statistics"]) => {
                let patch = request.json::<StatisticsPatch>()?;
                let mut balloon = self.balloon()?;
                balloon.statistics_interval_s = patch.stats_polling_interval_s;
                self.started()?.set_balloon(balloon)
            }
            (_, ["balloon", "hinting", _]) => Err(no_hinting()),
            _ => Err(request.no_route()),
        }
        .map(|()| Response::empty())
    }

    fn put_interface(&self, id: &str, interface: Interface) -> Result<()> {
        check_id("iface_id", &interface.iface_id, id)?;
        let config = InterfaceConfig {
            id: interface.iface_id,
            mtu: interface.mtu,
            mac: interface.guest_mac.as_deref().map(parse_mac).transpose()?,
            receive_limit: limit(interface.rx_rate_limiter),
            transmit_limit: limit(interface.tx_rate_limiter),
            ..InterfaceConfig::default()
        };
        self.draft()?.put_interface(config, interface.host_dev_name)
    }

    fn patch_limit(&self, limited: Limited, patch: Option<Limiter>) -> Result<()> {
        let sandbox = self.started()?;
        let old = *sandbox.machine()?.limit(&limited)?;
        patch.map_or(Ok(()), |patch| sandbox.set_rate_limit(limited, patch.over(old)))
    }

    fn put_balloon(&self, balloon: Balloon) -> Result<()> {
        if balloon.free_page_hinting == Some(true) {
            return Err(no_hinting());
        }
        let mut config = BalloonConfig::default();
        config.target_mib = balloon.amount_mib;
        config.deflate_on_oom = balloon.deflate_on_oom;
        config.statistics_interval_s = balloon.stats_polling_interval_s.unwrap_or(0);
        config.free_page_reporting = balloon.free_page_reporting == Some(true);
        self.draft()?.change(|machine| machine.balloon = Some(config))
    }

    fn balloon(&self) -> Result<BalloonConfig> {
        let balloon = match self.started() {
            Ok(sandbox) => sandbox.machine()?.balloon,
            Err(_) => self.draft.lock().machine().balloon,
        };
        balloon.ok_or_else(|| ErrorKind::NotFound.because("the machine has no balloon device"))
    }

    fn statistics(&self) -> Result {
        let balloon = self.balloon()?;
        let report = self.started()?.balloon_report()?;
        if balloon.statistics_interval_s == 0 {
            return Err(bad_request(
                "the balloon has no statistics: boot with stats_polling_interval_s",
            ));
        }
        let mut answer = json!({
            "target_mib": balloon.target_mib,
            "target_pages": u64::from(balloon.target_mib) * PAGES_PER_MIB,
            "actual_mib": u64::from(report.pages) / PAGES_PER_MIB,
            "actual_pages": report.pages,
        });
        for (name, value) in STATISTICS.split_whitespace().zip(report.statistics) {
            value.into_iter().for_each(|value| answer[name] = value.into());
        }
        Response::json(&answer)
    }
}

impl Limiter {
    /// A bucket that is left out stays as it was.
    fn over(self, mut limit: RateLimit) -> RateLimit {
        for (old, new) in [(&mut limit.bandwidth, self.bandwidth), (&mut limit.ops, self.ops)] {
            if let Some(Tokens { size, one_time_burst, refill_time }) = new {
                let mut bucket = Bucket::default();
                bucket.size = size;
                bucket.refill_ms = refill_time;
                bucket.one_time_burst = one_time_burst.unwrap_or(0);
                *old = (size > 0 && refill_time > 0).then_some(bucket);
            }
        }
        limit
    }
}

pub fn limit(limiter: Option<Limiter>) -> RateLimit {
    limiter.map(|limiter| limiter.over(RateLimit::default())).unwrap_or_default()
}

pub fn check_id(field: &str, in_body: &str, in_path: &str) -> Result<()> {
    if in_body != in_path {
        return Err(bad_request(format_args!(
            "the {field} {in_body:?} is not the path's {in_path:?}"
        )));
    }
    Ok(())
}

fn parse_mac(text: &str) -> Result<[u8; 6]> {
    let is_byte = |part: &str| part.len() == 2 && part.bytes().all(|c| c.is_ascii_hexdigit());
    let byte = |part| u8::from_str_radix(part, 16).ok().filter(|_| is_byte(part));
    let bytes = text.split(':').map(byte).collect::<Option<Vec<_>>>();
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| {
        bad_request(format_args!("the guest_mac {text:?} is not an address like 06:00:ac:10:00:02"))
    })
}

fn no_hinting() -> coppice_vmm::Error {
    bad_request("free_page_hinting is not supported; Coppice has free_page_reporting")
}

pub fn describe_limit(limit: RateLimit) -> Value {
    let describe = |bucket: Bucket| {
        let burst = Some(bucket.one_time_burst).filter(|&burst| burst > 0);
        json!({"size": bucket.size, "one_time_burst": burst, "refill_time": bucket.refill_ms})
    };
    if limit == RateLimit::default() {
        return Value::Null;
    }
    json!({"bandwidth": limit.bandwidth.map(describe), "ops": limit.ops.map(describe)})
}

pub fn describe_balloon(balloon: BalloonConfig) -> Value {
    json!({
        "amount_mib": balloon.target_mib,
        "deflate_on_oom": balloon.deflate_on_oom,
        "stats_polling_interval_s": balloon.statistics_interval_s,
        "free_page_reporting": balloon.free_page_reporting,
    })
}

pub fn describe_interfaces<'a>(
    machine: &MachineConfig,
    tap: impl Fn(&str) -> Option<&'a String>,
) -> Value {
    let describe = |interface: &InterfaceConfig| {
        json!({
            "iface_id": interface.id,
            "host_dev_name": tap(&interface.id),
            "guest_mac": interface.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")),
            "mtu": interface.mtu,
            "rx_rate_limiter": describe_limit(interface.receive_limit),
            "tx_rate_limiter": describe_limit(interface.transmit_limit),
        })
    };
    machine.interfaces.iter().map(describe).collect()
}
