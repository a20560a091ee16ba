//! Every virtio device, driven by hand from the probe: malformed queues, frames, limits, balloon.

use std::net::UdpSocket;

use crate::support::*;

pub const NET: u64 = 1;
pub const BLOCK: u64 = 2;
const RNG: u64 = 4;
const BALLOON: u64 = 5;
const VSOCK: u64 = 19;
/// The balloon's features that bring a queue: statistics and reporting.
const BALLOON_QUEUES: u64 = 1 << 1 | 1 << 5;
const NEXT: u64 = 1;
const WRITE: u64 = 2;
const INDIRECT: u64 = 4;
/// Free RAM, which starts out as zeros.
const BUFFER: u64 = 4 * MIB;
/// Registers: why the device has interrupted, and the word that ends with a link's status.
pub const INTERRUPTS: u64 = 0x60;
const LINK: u64 = 0x104;

fn add_interface(vmm: &Vmm) {
    let body =
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:02"});
    vmm.put("/network-interfaces/eth0", body);
}

fn add_balloon(vmm: &Vmm) {
    let body = json!({
        "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1,
        "free_page_reporting": true,
    });
    vmm.put("/balloon", body);
}

fn add_drive(vmm: &Vmm, limiter: Value) {
    let body = json!({
        "drive_id": "d", "path_on_host": "drive.img", "copy_on_write": true, "rate_limiter": limiter,
    });
    vmm.put("/drives/d", body);
}

fn broadcast(payload: &[u8]) {
    let socket = UdpSocket::bind((HOST_ADDRESS, 0)).unwrap();
    socket.set_broadcast(true).unwrap();
    socket.send_to(payload, "192.0.2.255:9").unwrap();
}

fn frames_from_guest(tap: &str) -> u64 {
    let links: Value = ip(&format!("-json -statistics link show {tap}")).parse().unwrap();
    number(&links[0]["stats64"]["rx"]["packets"])
}

fn link_is_up(sandbox: &Sandbox) -> bool {
    ask(sandbox, &format!("register {NET} {LINK}")) >> 16 == 1
}

fn post(sandbox: &Sandbox, queue: u64, address: u64, len: u64, flags: u64) {
    sandbox.run(&format!("describe {queue} 0 {address} {len} {flags} 0; offer {queue} 0 1"));
}

#[track_caller]
fn await_used(sandbox: &Sandbox, queue: u64, count: u64) {
    wait_until("the requests", || ask(sandbox, &format!("used {queue}")) == count);
}

fn ops(size: u64, refill_time: u64) -> Value {
    json!({"ops": {"size": size, "refill_time": refill_time}})
}

#[test]
fn a_malformed_queue_fails_any_device_and_never_the_monitor() {
    with_taps(&["tap0"], || {
        let vmm = with_drive().start();
        configure_default(&vmm);
        add_drive(&vmm, Value::Null);
        add_interface(&vmm);
        add_balloon(&vmm);
        let sandbox = start_default(&vmm);
        // From the guest to the host, and of no known type, so that it gets an answer.
        let packet = BUFFER + 4096;
        sandbox.run(&format!("poke {packet} 3; poke {} 2", packet + 8));
        sandbox.checkpoint();
        let before = vmm.usage();

        // Each is a descriptor's address, length, flags and successor, then a head and a count.
        let faults = [
            (format!("{BUFFER} 8 {} 0", WRITE | NEXT), "0 1", "loops"),
            (format!("{BUFFER} 8 {} 99", WRITE | NEXT), "0 1", "leads nowhere"),
            (format!("{BUFFER} 8 {WRITE} 0"), "99 1", "leads nowhere"),
            (format!("{BUFFER} 7 {INDIRECT} 0"), "0 1", "leads nowhere"),
            (format!("{} 16 {INDIRECT} 0", 1_u64 << 60), "0 1", "leads nowhere"),
            (format!("{} 8 {WRITE} 0", 1_u64 << 60), "0 1", "outside guest RAM"),
            (format!("{} 8 {WRITE} 0", u64::MAX - 3), "0 1", "outside guest RAM"),
            (format!("{BUFFER} {} {WRITE} 0", u32::MAX), "0 1", "outside guest RAM"),
            (format!("{BUFFER} 64 {WRITE} 0"), "0 99", "virtqueue"),
        ];
        let devices = [
            (BLOCK, "drive", 1, 0),
            (RNG, "rng", 1, 0),
            (NET, "network interface", 2, 0),
            (VSOCK, "vsock", 2, 0),
            (BALLOON, "balloon", 4, BALLOON_QUEUES),
        ];
        for (id, name, queues, features) in devices {
            for (queue, (descriptor, offer, cause)) in
                (0..queues).flat_map(|queue| faults.iter().map(move |fault| (queue, fault)))
            {
                // A receive queue is looked at only when there is something to receive.
                let mut line = format!(
                    "attach {id} {queues} {features}; describe {queue} 0 {descriptor}; offer {queue} {offer}"
                );
                if (id, queue) == (VSOCK, 0) {
                    line += &format!("; describe 1 0 {packet} 44 0 0; offer 1 0 1");
                }
                vmm.serial_write(&format!("{line}\n"));
                let reason = eventually(|| {
                    broadcast(b"knock");
                    sandbox.info()["stop_reason"].as_str().map(String::from).ok_or(line.clone())
                });
                assert!(reason.contains(name) && reason.contains(cause), "{line}: {reason}");
                sandbox.rollback();
            }
        }
        assert_eq!(ask(&sandbox, "read 5"), original_sector(5));
        assert!(vmm.usage().resident_bytes < before.resident_bytes + 16 * MIB);
        sandbox.verify();
    });
}

#[test]
fn frames_cross_a_tap_both_ways_after_a_rollback_a_suspension_and_a_load() {
    with_taps(&["tap0"], || {
        let vmm = Vmm::probe().start();
        configure_default(&vmm);
        add_interface(&vmm);
        let sandbox = start_default(&vmm);
        sandbox.run(&format!("attach {NET} 2 0"));
        sandbox.checkpoint();
        let exchange = |sandbox: &Sandbox, word: u64| {
            let received = ask(sandbox, "used 0");
            let sent = frames_from_guest("tap0");
            post(sandbox, 0, BUFFER, 2048, WRITE);
            // The headers take 54 bytes, so this puts the word on a boundary.
            broadcast(&[&[0, 0][..], &word.to_le_bytes()].concat());
            await_used(sandbox, 0, received + 1);
            assert_eq!(ask(sandbox, &format!("peek {}", BUFFER + 56)), word);
            post(sandbox, 1, BUFFER + 4096, 72, 0);
            wait_until("the frame", || frames_from_guest("tap0") == sent + 1);
        };
        exchange(&sandbox, 11);
        sandbox.verify();

        // The guest has no buffer for this frame, which must not reach the next timeline.
        broadcast(&[0xee; 10]);
        sandbox.rollback();
        assert_eq!(ask(&sandbox, &format!("peek {}", BUFFER + 56)), 0);
        exchange(&sandbox, 22);
        sandbox.suspend();
        exchange(&sandbox, 33);

        set_state(&vmm, "Paused");
        vmm.put("/snapshot/create", json!({"snapshot_path": "state", "mem_file_path": "memory"}));
        sandbox.delete();
        let loader = Vmm::probe().start();
        let [state, memory] = ["state", "memory"].map(|name| vmm.folder().join(name));
        loader.put(
            "/snapshot/load",
            json!({"snapshot_path": state, "mem_file_path": memory, "resume_vm": true}),
        );
        exchange(&loader.sandbox("default"), 44);
        assert_eq!(loader.get("/vm/config")["network-interfaces"][0]["host_dev_name"], "tap0");
    });
}

#[test]
fn a_frame_is_sent_once_whether_a_checkpoint_or_a_rollback_follows_it() {
    with_taps(&["tap0"], || {
        let vmm = Vmm::probe().start();
        configure_default(&vmm);
        add_interface(&vmm);
        let sandbox = start_default(&vmm);
        sandbox.run(&format!("attach {NET} 2 0"));
        for round in 1..=rounds(100, 20) {
            post(&sandbox, 1, BUFFER, 72, 0);
            sandbox.checkpoint();
            post(&sandbox, 1, BUFFER, 72, 0);
            sandbox.rollback();
            assert_eq!(frames_from_guest("tap0"), 2 * round);
        }
    });
}

#[test]
fn each_fork_has_its_own_tap_or_is_told_that_its_link_is_down() {
    with_taps(&["tap0", "tap1"], || {
        let vmm = Vmm::probe().start();
        configure_default(&vmm);
        add_interface(&vmm);
        let parent = start_default(&vmm);
        parent.run(&format!("attach {NET} 2 0"));
        for (taps, cause) in [
            (json!([{"eth0": "tap1"}, {"eth0": "tap0"}]), "has it open"),
            (json!([{"eth9": "tap1"}]), "no network interface"),
            (json!([{"eth0": "a-name-that-is-too-long"}]), "15 bytes"),
        ] {
            assert_400(parent.try_post("fork", json!({"taps": taps})), cause);
        }
        let children = parent.fork_with(json!({"taps": [{"eth0": "tap1"}, null]}));
        let family = [&parent, &children[0], &children[1]];
        assert_eq!(family.map(link_is_up), [true, true, false]);
        let told = family.map(|sandbox| ask(sandbox, &format!("register {NET} {INTERRUPTS}")));
        assert_eq!(told, [0, 0, 2]);
        children.iter().for_each(|child| post(child, 1, BUFFER, 72, 0));
        wait_until("one frame", || ["tap0", "tap1"].map(frames_from_guest) == [0, 1]);

        children[0].delete();
        assert!(link_is_up(&parent.fork_with(json!({"taps": [{"eth0": "tap1"}]}))[0]));
    });
}

#[test]
fn an_interfaces_limits_hold_frames_back_each_way_until_they_are_lifted() {
    with_taps(&["tap0"], || {
        let vmm = Vmm::probe().start();
        configure_default(&vmm);
        add_interface(&vmm);
        let sandbox = start_default(&vmm);
        let limit = |size| {
            let bytes = json!({"bandwidth": {"size": 100 * size, "refill_time": 1_u64 << 40}});
            let body = json!({"iface_id": "eth0", "rx_rate_limiter": ops(size, 1 << 40), "tx_rate_limiter": bytes});
            vmm.request("PATCH", "/network-interfaces/eth0", body);
        };
        limit(2);
        sandbox.run(&format!("attach {NET} 2 0"));
        for _ in 0..5 {
            post(&sandbox, 0, BUFFER, 2048, WRITE);
            post(&sandbox, 1, BUFFER + 4096, 12 + 100, 0);
            broadcast(b"frame");
        }
        await_used(&sandbox, 0, 2);
        linger();
        assert_eq!((ask(&sandbox, "used 0"), frames_from_guest("tap0")), (2, 2));
        limit(0);
        assert_eq!((ask(&sandbox, "used 0"), frames_from_guest("tap0")), (5, 5));
    });
}

#[test]
fn requests_that_a_limit_holds_back_survive_checkpoint_rollback_and_fork() {
    let vmm = with_drive().start();
    configure_default(&vmm);
    add_drive(&vmm, json!({"ops": {"size": 2, "one_time_burst": 1, "refill_time": 1_u64 << 40}}));
    let sandbox = start_default(&vmm);
    let data = BUFFER + 4096;
    sandbox.run(&format!(
        "attach {BLOCK} 1 0; describe 0 0 {BUFFER} 16 {NEXT} 1; describe 0 1 {data} 513 {WRITE} 0; offer 0 0 8"
    ));
    assert_eq!(ask(&sandbox, "used 0"), 3);
    let held = sandbox.checkpoint().id;
    sandbox.rollback();
    assert_eq!(ask(&sandbox, "used 0"), 3, "a rollback gives no tokens back");
    assert_eq!(ask(&sandbox.fork(1)[0], "used 0"), 6);

    vmm.request("PATCH", "/drives/d", json!({"drive_id": "d", "rate_limiter": ops(1, 10)}));
    await_used(&sandbox, 0, 8);
    sandbox.rollback_to(&held);
    await_used(&sandbox, 0, 8);
    sandbox.suspend();
    sandbox.rollback_to(&held);
    await_used(&sandbox, 0, 8);
    assert_eq!(ask(&sandbox, &format!("peek {data}")), original_sector(0));
    sandbox.verify();
}

#[test]
fn limited_entropy_comes_in_time_and_its_limit_is_reported() {
    let vmm = Vmm::probe().start();
    configure_default(&vmm);
    vmm.put("/entropy", json!({"rate_limiter": ops(1, 5)}));
    let sandbox = start_default(&vmm);
    assert_eq!(sandbox.run("random; random; random; random").lines().count(), 4);
    assert_eq!(vmm.get("/vm/config")["entropy"]["rate_limiter"]["ops"]["refill_time"], 5);
}

#[test]
fn discarded_pages_go_back_to_the_host_and_a_rollback_brings_them_back_exactly() {
    let vmm = Vmm::probe().start();
    configure_default(&vmm);
    add_balloon(&vmm);
    let sandbox = start_default(&vmm);
    sandbox.run(&format!("fill; attach {BALLOON} 4 {BALLOON_QUEUES}"));
    let freed = |held: fn(Usage) -> u64| {
        let before = held(vmm.usage());
        post(&sandbox, 3, 8 * MIB, 16 * MIB, WRITE);
        before.saturating_sub(held(vmm.usage()))
    };
    assert!(freed(|usage| usage.memfd_bytes) >= 15 * MIB);
    sandbox.checkpoint();

    // The filled pages are the VM's own copies, and clean, so only the discard can dirty them.
    let filled = (ask(&sandbox, "fill; sum"), sandbox.checkpoint().id);
    assert!(freed(|usage| usage.anonymous_bytes) >= 15 * MIB);
    sandbox.verify();
    let emptied = (ask(&sandbox, "sum"), sandbox.checkpoint().id);
    assert_ne!(filled.0, emptied.0);
    for (sum, snapshot) in [&filled, &emptied, &filled] {
        sandbox.rollback_to(snapshot);
        assert_eq!(ask(&sandbox, "sum"), *sum);
    }

    // A list of two pages, of which one is outside RAM.
    let word =
        ask(&sandbox, &format!("poke {BUFFER} {}; peek {}", 0xf_ffff << 32 | 2048_u64, 8 * MIB));
    post(&sandbox, 0, BUFFER, 8, 0);
    assert_ne!(ask(&sandbox, &format!("peek {}", 8 * MIB)), word);
    sandbox.verify();
    sandbox.rollback();
    assert_eq!(ask(&sandbox, "sum"), filled.0);
}

#[test]
fn the_balloons_target_and_statistics_follow_the_guest_through_a_rollback() {
    let vmm = Vmm::probe().start();
    configure_default(&vmm);
    assert_400(vmm.try_request("GET", "/balloon", Value::Null), "no balloon");
    add_balloon(&vmm);
    let sandbox = start_default(&vmm);
    // The statistic with the tag 4, free memory, is 77.
    sandbox.run(&format!("attach {BALLOON} 4 {BALLOON_QUEUES}; poke {BUFFER} {}", 77 << 16 | 4));
    post(&sandbox, 2, BUFFER, 10, 0);
    sandbox.checkpoint();
    assert_eq!(vmm.get("/balloon/statistics")["free_memory"], 77);
    await_used(&sandbox, 2, 1);

    let target = || {
        (
            ask(&sandbox, &format!("register {BALLOON} 0x100")),
            number(&vmm.get("/balloon")["amount_mib"]),
        )
    };
    let patch = |path, body| vmm.try_request("PATCH", path, body);
    patch("/balloon", json!({"amount_mib": 8})).unwrap();
    assert_400(patch("/balloon", json!({"amount_mib": 33})), "does not fit");
    assert_400(patch("/balloon/statistics", json!({"stats_polling_interval_s": 0})), "from boot");
    assert_eq!(target(), (8 * PAGES_PER_MIB, 8));
    sandbox.rollback();
    assert_eq!(target(), (0, 0));
    await_used(&sandbox, 2, 1);

    patch("/balloon", json!({"amount_mib": 4})).unwrap();
    sandbox.suspend();
    assert_eq!(vmm.get("/balloon")["amount_mib"], 4);
}
