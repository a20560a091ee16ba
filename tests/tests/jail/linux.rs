//! Real guests, in jails.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::support::*;

/// A monitor that has made Linux's golden snapshot, and the folder that holds it.
pub fn host_with_linux() -> (Vmm, PathBuf) {
    // The cache's spares a boot, but root must leave no files in another user's.
    let builder = Vmm::linux();
    let cache = folders::cache().unwrap();
    let is_roots = cache.metadata().is_ok_and(|cache| cache.uid() == 0);
    let golden = if is_roots { &cache } else { builder.folder() }.join("golden");
    let host = builder.path_flag("--golden", &golden).start();
    host.create();
    (host, golden)
}

/// What a guest writes is its own, so the share falls as it works. Only pages that it has touched
/// are resident, which makes the figure lower than the share of its RAM.
#[test]
fn two_tenants_running_linux_share_their_golden_image() {
    let (host, golden) = host_with_linux();
    // The kernel maps cached pages around each fault. From a cold cache the second tenant would map
    // more of the one file than the first, and those pages would count as its own.
    let maps = fs::read_to_string(format!("/proc/{}/maps", host.pid())).unwrap();
    let memory = maps.lines().find(|line| line.ends_with(".memory")).unwrap();
    io::copy(&mut File::open(&memory[memory.find('/').unwrap()..]).unwrap(), &mut io::sink())
        .unwrap();
    let _files = host.stop();

    let images = folders::home().unwrap().join("images");
    let jails = [FIRST, SECOND].map(|tenant| {
        let jail = Jail::of(tenant).switch("--new-pid-ns").switch("--daemonize");
        jail.flag("--images", &images).flag("--golden", &golden).start()
    });
    let sandboxes = jails.each_ref().map(|jail| jail.create(json!({})));
    let after = |command: &str| {
        for (jail, sandbox) in jails.iter().zip(&sandboxes) {
            jail.run(sandbox, command);
        }
        // They give back what they have freed.
        std::thread::sleep(scaled(0.6));
        percent_shared(&format!("Linux, after `{command}`"), &jails)
    };
    assert!(after("true") >= 80.0);
    assert!(after("python3 -c 'import numpy'") >= 80.0);
}
