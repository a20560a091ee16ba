//! Our devices' counters, under Firecracker's names.

use coppice_vmm::{Counters, DeviceId, MmdsCounters};
use serde_json::Value;

use super::{Table, shape};

/// A drive or an interface counts in the group of its kind, and in one of its own in `line`.
pub(super) fn add(totals: &mut Table, line: &mut Value, device: &DeviceId, counters: Counters) {
    let Counters { to_guest: rx, from_guest: tx, flushes, throttled, failures, .. } = counters;
    let (kind, id, fields): (_, _, &[_]) = match device {
        DeviceId::Drive(id) => (
            "block",
            Some(id),
            &[
                ("read_count", rx.requests),
                ("read_bytes", rx.bytes),
                ("write_count", tx.requests),
                ("write_bytes", tx.bytes),
                ("flush_count", flushes),
                ("execute_fails", rx.errors + tx.errors),
                ("rate_limiter_throttled_events", throttled),
                ("event_fails", failures),
            ],
        ),
        DeviceId::Interface(id) => (
            "net",
            Some(id),
            &[
                ("rx_count", rx.requests),
                ("rx_packets_count", rx.requests),
                ("rx_bytes_count", rx.bytes),
                ("rx_fails", rx.errors),
                ("tx_count", tx.requests),
                ("tx_packets_count", tx.requests),
                ("tx_bytes_count", tx.bytes),
                ("tx_fails", tx.errors),
                ("event_fails", failures),
            ],
        ),
        DeviceId::Vsock => (
            "vsock",
            None,
            &[
                ("rx_packets_count", rx.requests),
                ("rx_bytes_count", rx.bytes),
                ("tx_packets_count", tx.requests),
                ("tx_bytes_count", tx.bytes),
            ],
        ),
        DeviceId::Entropy => (
            "entropy",
            None,
            &[
                ("entropy_event_count", rx.requests),
                ("entropy_bytes", rx.bytes),
                ("entropy_rate_limiter_throttled", throttled),
                ("entropy_event_fails", failures),
            ],
        ),
        DeviceId::Balloon => (
            "balloon",
            None,
            &[
                ("inflate_count", tx.requests),
                ("deflate_count", rx.requests),
                ("event_fails", failures),
            ],
        ),
        _ => return,
    };
    add_to(totals, kind, fields);
    if let Some(group) = id.map(|id| format!("{kind}_{id}")) {
        add_to(totals, &group, fields);
        line[group] = shape::group_of_zeros(kind);
    }
}

pub(super) fn add_mmds(totals: &mut Table, counters: MmdsCounters) {
    let fields = [
        ("rx_accepted", counters.frames_received),
        ("rx_count", counters.frames_received),
        ("rx_no_token", counters.missing_tokens),
        ("rx_invalid_token", counters.invalid_tokens),
        ("tx_count", counters.frames_sent),
        ("tx_frames", counters.frames_sent),
        ("tx_bytes", counters.bytes_sent),
        ("connections_created", counters.connections_opened),
        ("connections_destroyed", counters.connections_closed),
    ];
    add_to(totals, "mmds", &fields);
}

fn add_to(totals: &mut Table, group: &str, fields: &[(&str, u64)]) {
    fields.iter().for_each(|(field, count)| *totals.at(group, field) += count);
}
