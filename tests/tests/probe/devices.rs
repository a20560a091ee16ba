//! Devices across restores, and guests that end.

use std::collections::HashSet;

use crate::support::*;

#[test]
fn rollback_crosses_a_drivers_start_and_a_devices_reset_in_both_directions() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let unstarted = (sandbox.checkpoint().id, original_sector(0));
    sandbox.run("write 0 1; random");
    let started = (sandbox.checkpoint().id, 1);
    sandbox.run("write 0 2; unplug");
    let reset = (sandbox.checkpoint().id, 2);
    let nodes = [unstarted, started, reset];
    for (from, _) in &nodes {
        for (to, sector) in &nodes {
            sandbox.rollback_to(from);
            sandbox.rollback_to(to);
            assert_eq!(ask(&sandbox, "random; read 0"), *sector);
            sandbox.verify();
        }
    }
}

#[test]
fn a_guest_that_crashed_rebooted_or_powered_off_can_be_rolled_back() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 100 1 1");
    let state = sandbox.run("state");
    sandbox.checkpoint();
    for ending in ["crash", "reset", "poweroff"] {
        let output = sandbox.exec(json!({"command": format!("dirty 100 1 2; {ending}")}));
        assert!(output.guest_failure.is_some() && output.exit_code == 255, "{output:?}");
        let info = sandbox.info();
        assert!(info["state"] == "stopped" && info["stop_reason"].is_string(), "{info}");
        assert_refused(
            sandbox.try_post("exec", json!({"command": "state"})),
            "wrong_state",
            "stopped",
        );

        sandbox.rollback();
        assert_eq!(sandbox.run("state"), state, "after {ending}");
        sandbox.verify();
    }
}

#[test]
fn serial_output_that_nobody_reads_neither_blocks_the_guest_nor_grows() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    assert_eq!(sandbox.run("flood 70000; flood 3"), "ok\nok");
    let console = sandbox.console();
    assert!((32 << 10..=64 << 10).contains(&console.len()), "{} bytes", console.len());
    assert!(console.ends_with("\nabc\n"));
}

#[test]
fn a_stdout_that_nobody_reads_does_not_block_the_default_guest() {
    let vmm = Vmm::probe().unread_stdout().start();
    configure_default(&vmm);
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    let sandbox = vmm.sandbox("default");
    assert_eq!(sandbox.run("flood 200000"), "ok");
    sandbox.checkpoint();
    assert_eq!(sandbox.run("echo alive"), "alive");
}

#[test]
fn every_restore_brings_a_new_seed_generation_id_and_random_bytes() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("random");
    sandbox.checkpoint();
    let mut seen = HashSet::new();
    let restores = rounds(200, 20);
    for _ in 0..restores {
        sandbox.rollback();
        seen.extend(sandbox.run("seed; generation; random").lines().map(String::from));
    }
    assert_eq!(seen.len(), 3 * restores);
}
