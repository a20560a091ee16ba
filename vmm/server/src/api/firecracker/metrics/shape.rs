//! The names in a line of Firecracker's metrics. Typed clients fail if one is missing.

use serde_json::{Value, json};

/// Each group, and its fields.
const GROUPS: [(&str, &str); 19] = [
    (
        "api_server",
        "process_startup_time_cpu_us process_startup_time_us sync_response_fails \
         sync_vmm_send_timeout_count",
    ),
    (
        "balloon",
        "activate_fails deflate_count event_fails free_page_report_count free_page_report_fails \
         free_page_report_freed inflate_count stats_update_fails stats_updates_count",
    ),
    (
        "block",
        "activate_fails cfg_fails event_fails execute_fails flush_count invalid_reqs_count \
         io_engine_throttled_events no_avail_buffer queue_event_count rate_limiter_event_count \
         rate_limiter_throttled_events read_agg read_bytes read_count remaining_reqs_count \
         update_count update_fails write_agg write_bytes write_count",
    ),
    ("deprecated_api", "deprecated_cmd_line_api_calls deprecated_http_api_calls"),
    (
        "entropy",
        "activate_fails entropy_bytes entropy_event_count entropy_event_fails \
         entropy_rate_limiter_throttled host_rng_fails rate_limiter_event_count",
    ),
    ("get_api_requests", "instance_info_count machine_cfg_count mmds_count vmm_version_count"),
    (
        "i8042",
        "error_count missed_read_count missed_write_count read_count reset_count write_count",
    ),
    (
        "latencies_us",
        "diff_create_snapshot full_create_snapshot load_snapshot pause_vm resume_vm \
         vmm_diff_create_snapshot vmm_full_create_snapshot vmm_load_snapshot vmm_pause_vm \
         vmm_resume_vm",
    ),
    (
        "logger",
        "log_fails metrics_fails missed_log_count missed_metrics_count rate_limited_log_count",
    ),
    (
        "mmds",
        "connections_created connections_destroyed rx_accepted rx_accepted_err \
         rx_accepted_unusual rx_bad_eth rx_count rx_invalid_token rx_no_token tx_bytes tx_count \
         tx_errors tx_frames",
    ),
    (
        "net",
        "activate_fails cfg_fails event_fails mac_address_updates no_rx_avail_buffer \
         no_tx_avail_buffer rx_bytes_count rx_count rx_event_rate_limiter_count rx_fails \
         rx_packets_count rx_queue_event_count rx_rate_limiter_throttled rx_tap_event_count \
         tap_read_fails tap_write_agg tap_write_fails tx_bytes_count tx_count tx_fails \
         tx_malformed_frames tx_packets_count tx_queue_event_count tx_rate_limiter_event_count \
         tx_rate_limiter_throttled tx_remaining_reqs_count tx_spoofed_mac_count \
         rx_partial_writes tx_partial_reads",
    ),
    (
        "patch_api_requests",
        "drive_count drive_fails machine_cfg_count machine_cfg_fails mmds_count mmds_fails \
         network_count network_fails",
    ),
    (
        "put_api_requests",
        "actions_count actions_fails boot_source_count boot_source_fails cpu_cfg_count \
         cpu_cfg_fails drive_count drive_fails logger_count logger_fails machine_cfg_count \
         machine_cfg_fails metrics_count metrics_fails mmds_count mmds_fails network_count \
         network_fails serial_count serial_fails vsock_count vsock_fails",
    ),
    ("seccomp", "num_faults"),
    ("signals", "sigbus sighup sigill sigpipe sigsegv sigxcpu sigxfsz"),
    (
        "uart",
        "error_count flush_count missed_read_count missed_write_count \
         rate_limiter_dropped_bytes read_count write_count",
    ),
    (
        "vcpu",
        "exit_io_in exit_io_in_agg exit_io_out exit_io_out_agg exit_mmio_read \
         exit_mmio_read_agg exit_mmio_write exit_mmio_write_agg failures kvmclock_ctrl_fails",
    ),
    ("vmm", "device_events panic_count"),
    (
        "vsock",
        "activate_fails cfg_fails conn_event_fails conns_added conns_killed conns_removed \
         ev_queue_event_fails killq_resync muxer_event_fails rx_bytes_count rx_packets_count \
         rx_queue_event_count rx_queue_event_fails rx_read_fails tx_bytes_count tx_flush_fails \
         tx_packets_count tx_queue_event_count tx_queue_event_fails tx_write_fails",
    ),
];

/// Every group, with nothing counted.
pub fn zeros() -> Value {
    GROUPS.iter().map(|&(group, _)| (group, group_of_zeros(group))).collect()
}

pub fn group_of_zeros(name: &str) -> Value {
    let zero = |field: &str| {
        if field.ends_with("_agg") {
            json!({"min_us": 0, "max_us": 0, "sum_us": 0})
        } else {
            json!(0)
        }
    };
    let fields =
        GROUPS.iter().filter(|(group, _)| *group == name).flat_map(|(_, all)| all.split(' '));
    fields.map(|field| (field, zero(field))).collect()
}
