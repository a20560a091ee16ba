//! Queues and connections across a restore.

use coppice_tests::{assert_refused, json};

use crate::support::{Connection, Guest, finish, monitor, sandbox, served_sandbox};

#[test]
fn no_disk_request_hangs_across_a_restore() {
    let vmm = monitor();
    let sandbox = served_sandbox(&vmm, 1);
    sandbox.ask("start_disk_traffic()");
    for _ in 0..20 {
        sandbox.checkpoint();
        sandbox.rollback();
        assert_eq!(Connection::open(&vmm).ask("progress()"), "[]");
    }
}

#[test]
fn a_rollback_crosses_a_device_reset_in_both_directions() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let driver = "/sys/bus/virtio/drivers/virtio_rng";
    let device = sandbox.run(&format!("basename {driver}/virtio[0-9]*"));
    let works = || sandbox.attempt("head -c 256 /dev/hwrng | wc -c").success() == "256";
    let bound = sandbox.checkpoint().id;
    sandbox.run(&format!("echo {device} >{driver}/unbind"));
    let reset = sandbox.checkpoint().id;

    sandbox.rollback_to(&bound);
    assert!(works());
    sandbox.rollback_to(&reset);
    assert!(!works());
    sandbox.run(&format!("echo {device} >{driver}/bind"));
    assert!(works());
    sandbox.verify();
    sandbox.assert_quiet_kernel();
}

#[test]
fn a_checkpoint_in_the_middle_of_a_calls_traffic_harms_neither_it_nor_later_calls() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let input: String = (0..400_000).map(|line| format!("{line}\n")).collect();
    // It cannot end before the checkpoints have been taken.
    let command = "cat; until [[ -e /run/saved ]]; do sleep 0.1; done";
    let call = sandbox.start(command, json!({"stdin": input}));
    let nodes: Vec<_> = (0..8).map(|_| sandbox.checkpoint().id).collect();
    sandbox.run("touch /run/saved");
    assert!(finish(call).stdout == input);

    for node in nodes {
        let mut doomed = sandbox.start("yes stale", json!({}));
        sandbox.rollback_to(&node);
        assert_refused(doomed.receive(), "interrupted_by_rollback", "rollback");
        let output = sandbox.exec(json!({"argv": ["cat"], "stdin": node}));
        assert_eq!((output.success(), output.stderr), (node, String::new()));
    }
}

#[test]
fn each_restore_ends_a_users_connection_and_the_first_new_one_works() {
    let vmm = monitor();
    let sandbox = served_sandbox(&vmm, 1);
    let mut guest = Connection::open(&vmm);
    sandbox.checkpoint();
    for round in 0..6 {
        assert_eq!(guest.ask(&format!("{round} * 2")), (round * 2).to_string());
        if round == 3 {
            sandbox.checkpoint();
        }
        sandbox.rollback();
        guest.assert_ends();
        guest = Connection::open(&vmm);
    }
    // The guest's ends have closed too: two listeners and this connection are all that is left.
    coppice_tests::wait_until("the server's old connections to end", || {
        guest.ask("threading.active_count()") == "3"
    });
}
