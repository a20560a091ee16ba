//! A worker ends at each moment of each request in turn. The sandbox says so once if that has cost
//! it anything, and never otherwise.

use coppice_api::{ErrorKind, Result};
use coppice_vmm::{Call, Image, NetworkPolicy, Options, Sandbox, Tags};

use crate::host::{Host, read, run};

/// What a sandbox holds at its checkpoint, and after that. Its fork holds a third value.
const SAVED: u8 = 1;
const LATEST: u8 = 2;
const FORKS: u8 = 3;

/// Nothing captures it for the store, which would move what it falls back to.
fn ephemeral() -> Options {
    let mut options = Options::default();
    options.ephemeral = true;
    options
}

/// `request` is given the sandbox and its suspended fork, and is to leave the first with `wanted`.
#[track_caller]
fn check_every_moment(wanted: u8, request: impl Fn(&Sandbox, &Sandbox) -> Result<()>) {
    let host = Host::new();
    let tenant = host.open();
    for moment in 0.. {
        let sandbox = tenant.create(&Image::named("default"), ephemeral()).unwrap();
        run(&sandbox, &format!("write 0 {SAVED}"));
        sandbox.checkpoint(Tags::default()).unwrap();
        let fork = sandbox.fork(1).unwrap().sandboxes.remove(0);
        run(&fork, &format!("write 0 {FORKS}"));
        fork.suspend().unwrap();
        run(&sandbox, &format!("write 0 {LATEST}"));

        let faults = &host.hypervisor.faults;
        let Some(answer) = faults.end_worker(moment, || request(&sandbox, &fork)) else {
            assert!(moment > 1, "the request never came to its worker");
            return;
        };
        match answer {
            Ok(()) => assert_eq!(read(&sandbox)[0], wanted, "at moment {moment}"),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::StateLost, "at moment {moment}: {error}");
                assert_eq!(read(&sandbox)[0], SAVED, "at moment {moment}");
            }
        }
    }
}

#[test]
fn a_rollback_or_an_adoption_that_succeeds_leaves_no_loss_to_report() {
    check_every_moment(SAVED, |sandbox, _| sandbox.rollback(None).map(drop));
    check_every_moment(FORKS, |sandbox, fork| sandbox.adopt(fork).map(drop));
}

#[test]
fn a_capture_has_the_latest_work_or_reports_its_loss() {
    check_every_moment(LATEST, |sandbox, _| sandbox.checkpoint(Tags::default()).map(drop));
    check_every_moment(LATEST, |sandbox, _| sandbox.fork(1).map(drop));
    check_every_moment(LATEST, |sandbox, _| sandbox.suspend());
}

#[test]
fn a_call_that_cannot_start_reports_the_loss() {
    check_every_moment(9, |sandbox, _| sandbox.exec(&Call::shell("write 0 9")).map(drop));
}

#[test]
fn a_message_to_the_vm_reports_the_loss() {
    check_every_moment(LATEST, |sandbox, _| sandbox.set_paused(false));
    check_every_moment(LATEST, |sandbox, _| sandbox.send_ctrl_alt_del());
}

#[test]
fn a_change_of_network_holds_and_leaves_the_loss_for_the_next_request() {
    check_every_moment(LATEST, |sandbox, _| {
        sandbox.set_network(NetworkPolicy::default()).unwrap();
        sandbox.exec(&Call::shell("read")).map(drop)
    });
}
