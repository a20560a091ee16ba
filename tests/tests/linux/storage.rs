//! Memory and disk across a rollback.

use std::thread;

use coppice_tests::{scaled, wait_until};

use crate::support::{Guest, monitor, sandbox};

const DROP_CACHES: &str = "sync; echo 3 >/proc/sys/vm/drop_caches";

#[test]
fn rollback_reverts_pages_that_only_the_block_device_wrote() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.start_server();
    sandbox.ask("(buffer := mmap.mmap(-1, MIB)).write(b'x' * MIB)");
    sandbox.checkpoint();
    assert_eq!(
        sandbox.ask("read_direct('/usr/bin/bash', buffer) == MIB, buffer[1:4]"),
        "(True, b'ELF')"
    );
    sandbox.verify();
    sandbox.rollback();
    assert_eq!(sandbox.ask("buffer[:] == b'x' * MIB"), "True");
    sandbox.verify();
}

#[test]
fn files_are_whole_after_a_rollback_with_or_without_the_cache() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let sums = "cat /root/*/* | cksum";
    sandbox
        .run("cp -r /usr/include/netinet /root/synced; sync; cp -r /usr/include/net /root/cached");
    let expected = sandbox.run(sums);
    sandbox
        .run("while :; do cp -r /root/synced /tmp/busy; sync /tmp/busy/*; rm -r /tmp/busy; done &");
    for _ in 0..3 {
        sandbox.checkpoint();
        sandbox.run("rm -r /root/*; sync; head -c 1M /dev/urandom >/root/over; sync");
        sandbox.rollback();
        assert_eq!(sandbox.run(sums), expected);
    }
    assert_eq!(sandbox.run(&format!("{DROP_CACHES}; {sums}")), expected);
    sandbox.assert_quiet_kernel();
}

#[test]
fn writing_or_discarding_one_sector_keeps_the_rest_of_its_block() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.start_server();
    sandbox.run("printf 'a%.0s' {1..4096} >/root/block; sync");
    let read = || sandbox.attempt("dd if=/root/block iflag=direct bs=4096 status=none").stdout;
    let a = |sectors: usize| "a".repeat(512 * sectors);
    sandbox.checkpoint();

    sandbox.run("printf 'b%.0s' {1..512} | dd of=/root/block oflag=direct conv=notrunc iflag=fullblock bs=512 seek=2");
    assert_eq!(read(), a(2) + &"b".repeat(512) + &a(5));
    sandbox.rollback();
    assert_eq!(read(), a(8));

    let offset = sandbox.ask("disk_offset('/root/block') + SECTOR");
    sandbox.run(&format!("blkdiscard --force --offset {offset} --length 512 /dev/vda"));
    let block = read();
    assert_eq!((&block[..512], &block[1024..]), (&*a(1), &*a(6)));
    sandbox.rollback();
    assert_eq!(read(), a(8));
    sandbox.verify();
}

#[test]
fn writes_from_before_a_rollback_never_land_after_it() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("head -c 1M /dev/zero >/root/file; yes | head -c 1M >/run/ink; sync");
    let blank = || {
        sandbox.attempt("dd if=/root/file iflag=direct bs=1M | cmp -n 1M - /dev/zero").exit_code
            == 0
    };
    sandbox.checkpoint();
    for _ in 0..5 {
        sandbox.run(
            "while :; do dd if=/run/ink of=/root/file oflag=direct conv=notrunc bs=4k; done &",
        );
        wait_until("the writes to begin", || !blank());
        sandbox.rollback();
        assert!(blank());
    }
}

#[test]
fn reading_and_idling_do_not_bloat_a_snapshot() {
    const HELD: u64 = 8192;
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.start_server();
    sandbox.ask(&format!("len(data := b'x' * 4096 * {HELD})"));
    assert!(sandbox.checkpoint().pages >= HELD);
    // After a restore, reads have to fault their pages in again.
    sandbox.suspend();
    assert_eq!(sandbox.ask("data.find(b'y')"), "-1");
    let read = sandbox.checkpoint().pages;
    assert!(read < HELD / 4, "reading stored {read} pages");
    thread::sleep(scaled(0.2));
    let idle = sandbox.checkpoint().pages;
    assert!(idle < HELD / 8, "idling stored {idle} pages");
}
