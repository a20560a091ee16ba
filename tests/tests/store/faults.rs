//! System calls of the store that fail once, halfway through a change.

use std::fs;

use crate::support::*;

/// Each history reads all of it a dozen times.
const MEMORY_MIB: u64 = 4;

/// The filter would take an injected fault for a forbidden call.
fn unfiltered() -> Builder {
    with_store().switch("--no-seccomp")
}

/// Persists, merges, suspends and deletes while each thread's `nth` `call` fails, and then crashes.
/// A request that failed may have taken effect or not. Returns whether any call was the `nth`.
fn history_survives(call: &str, nth: u32) -> bool {
    // The golden snapshot is made beforehand, or the fault would land there.
    let vmm = unfiltered().start();
    vmm.create_with(json!({"memory_mib": MEMORY_MIB})).delete();
    let setup = vmm.stop();
    let store = setup.folder().join("store");
    let trace = setup.folder().join("trace");
    let flags = [
        format!("--output={}", trace.display()),
        format!("--trace={call}"),
        format!("--inject={call}:error=EIO:when={nth}"),
    ];
    let vmm = setup.under(&["strace", "-Df", &flags[0], &flags[1], &flags[2]]).start();
    let worked = |result: Result<Value, Error>| {
        result.map_err(|error| assert_refused::<()>(Err(error), "internal", "os error 5")).is_ok()
    };

    let sandbox = vmm.create_with(json!({"name": "box", "memory_mib": MEMORY_MIB}));
    // The first call after a write marks the record, and is refused if that fails.
    let begin_change = || worked(sandbox.try_post("exec", json!({"command": "echo"})));
    // Each snapshot, and whether it must be there after the crash, if that was promised.
    let mut promises = [1, 2, 3, 4].map(|value| {
        begin_change();
        change(&sandbox, 10, value);
        let saved = Saved::unnamed(&sandbox);
        let promise = worked(saved.persist(&vmm)).then_some(true);
        (saved, promise)
    });
    for (saved, promise) in promises[..3].iter_mut().rev() {
        *promise = worked(vmm.try_request("DELETE", &saved.route(), Value::Null)).then_some(false);
    }
    // The second replaces a record, and frees the layer that this held.
    let suspensions = [5, 6].map(|value| {
        begin_change();
        change(&sandbox, 10, value);
        (contents(&sandbox), worked(sandbox.try_post("suspend", json!({}))))
    });

    let vmm = vmm.stop().under(&[]).start();
    assert!(!vmm.log().contains(store.to_str().unwrap()), "a file is damaged or missing");
    for (saved, promise) in &promises {
        let is_there = vmm.try_request("GET", &saved.route(), Value::Null).is_ok();
        assert_eq!(is_there, promise.unwrap_or(is_there), "{}", saved.id);
        if is_there {
            saved.check(&vmm);
        }
    }
    let promised = suspensions.iter().rposition(|(_, worked)| *worked);
    if promised.is_some() || !vmm.sandboxes().is_empty() {
        let is_older = reports_loss(&vmm.sandbox("box"));
        let found = contents(&vmm.sandbox("box"));
        assert!(is_older || found == suspensions[1].0);
        if let Some(promised) = promised {
            assert!(suspensions[promised..].iter().any(|(held, _)| *held == found));
        }
        vmm.sandbox("box").delete();
    }
    for snapshot in vmm.snapshots().iter().filter(|snapshot| snapshot["durable"] == true) {
        vmm.delete(&format!("/v1/snapshots/{}", text(&snapshot["id"])));
    }
    wait_until("what the fault left to go", || files(&store.join("layers")).is_empty());
    fs::read_to_string(trace).unwrap().contains("(INJECTED)")
}

/// Fails each such call in turn, from the first that a monitor can start without.
fn sweep(call: &str, first: u32) {
    let (step, least) = rounds((1, 5), (9, 1));
    let histories = (first..).step_by(step).take_while(|&nth| {
        println!("{call} number {nth} fails");
        history_survives(call, nth)
    });
    assert!(histories.count() >= least, "the store hardly uses {call}");
}

#[test]
fn no_failed_sync_loses_what_was_acknowledged() {
    sweep("fsync", 3);
}

#[test]
fn no_failed_rename_loses_what_was_acknowledged() {
    sweep("/^rename", 1);
}

#[test]
fn no_failed_removal_loses_what_was_acknowledged() {
    sweep("/^unlink", 2);
}

#[test]
fn a_merge_that_fails_after_its_rename_loses_nothing_to_the_next() {
    let vmm = unfiltered().start();
    let sandbox = vmm.create();
    let [first, second, kept] = [1, 2, 3].map(|value| Saved::persisted(&sandbox, 10, value));
    let layers = [&first, &second].map(|saved| saved.layer(&vmm));
    sandbox.delete();
    let setup = vmm.stop();

    // The first time that each thread syncs the folder of layers, that fails.
    let only = format!("--trace-path={}", layers[0].parent().unwrap().display());
    let fault = "--inject=fsync:error=EIO:when=1";
    let vmm = setup.under(&["strace", "-Df", "--output=/dev/null", &only, fault]).start();
    vmm.delete(&second.route());
    wait_until("the merge to fail", || vmm.log().contains("cannot merge"));
    // Its own sync may be the first of another thread.
    let _ = vmm.try_request("DELETE", &first.route(), Value::Null);
    wait_until("the older layer to go", || !layers[0].exists());
    kept.check(&vmm.stop().under(&[]).start());
    assert!(!layers[1].exists());
}
