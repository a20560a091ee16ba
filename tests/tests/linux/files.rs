//! Init's listing of the root, from which two snapshots are compared.

use std::collections::BTreeSet;

use coppice_tests::{Sandbox, json};

use crate::support::{monitor, sandbox};

fn list(sandbox: &Sandbox) -> BTreeSet<String> {
    let listing = sandbox.exec(json!({"argv": ["/proc/1/exe", "files", "list"]})).success();
    listing.split_terminator('\0').map(Into::into).collect()
}

#[test]
fn the_listings_of_two_forks_differ_in_just_what_they_changed() {
    let vmm = monitor();
    let forks = sandbox(&vmm).fork(2);
    forks[0].run("printf abc >'/root/a b'; echo same >/root/same; touch /run/elsewhere");
    forks[1].run("printf xyz >'/root/a b'; echo same >/root/same; rm /usr/bin/yes");
    let (first, second) = (list(&forks[0]), list(&forks[1]));
    let only_first: Vec<_> = first.difference(&second).collect();
    let [written, removed] = only_first[..] else { panic!("{only_first:?}") };
    let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(*written, format!("100644 0 0 3 h{abc} /root/a b"));
    assert!(removed.contains(" t") && removed.ends_with(" /usr/bin/yes"), "{removed}");
    assert_eq!(second.difference(&first).count(), 1);
    assert!(first.contains("41777 0 0 0 - /tmp"));
}
