//! Services, and the programs that ship beside init.

use std::fs;

use coppice_tests::{Value, Vmm, folders, json, scaled_ms, text};

use crate::support::{Guest, monitor, sandbox};

#[test]
fn a_service_stays_warm_and_starts_again_after_a_death_that_its_call_reports() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.install("counter", include_str!("guest/service.c"));
    let argv = ["/proc/1/exe", "service", "counter"];
    let ask = |input: &str| sandbox.exec(json!({"argv": argv, "stdin": input}));
    assert_eq!(sandbox.exec(json!({"argv": argv})).success(), "1");
    let hung = sandbox.exec(json!({"argv": argv, "stdin": "hang", "timeout_ms": scaled_ms(500)}));
    assert_eq!((hung.timed_out, &*hung.stdout), (true, "2 hang"));
    assert_eq!(ask("next").success(), "3 next");
    assert_eq!(vmm.get(&format!("{}/processes", sandbox.path())), json!({"processes": []}));

    let died = ask("abort");
    assert_eq!((died.exit_code, &*died.stdout, &*died.stderr), (134, "4 abort", "last words"));
    ask("start");
    sandbox
        .run("echo 8M >/sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep -x counter)/cgroup)/memory.max");
    let died = ask("hog");
    assert_eq!((died.exit_code, &*died.stdout, died.out_of_memory), (137, "2 hog", true));
    assert_eq!(ask("again").success(), "1 again");
    let missing = sandbox.exec(json!({"argv": ["/proc/1/exe", "service", "no-such"]}));
    assert!(missing.exit_code == 127 && missing.stderr.contains("no-such"), "{missing:?}");
}

/// An entry of an initramfs.
fn cpio_entry(name: &str, mode: usize, contents: &str) -> Vec<u8> {
    let fields = [0, mode, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let mut bytes =
        format!("070701{}{name}\0", fields.map(|n| format!("{n:08x}")).concat()).into_bytes();
    for part in [contents, ""] {
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes.extend(part.bytes());
    }
    bytes
}

#[test]
fn the_initramfss_own_folder_stays_reachable_and_read_only() {
    let image = fs::read(folders::home().unwrap().join("images/default.json")).unwrap();
    let mut image: Value = serde_json::from_slice(&image).unwrap();
    let builder = Vmm::linux();
    let initrd = builder.folder().join("initrd");
    let golden = builder.folder().join("golden");
    let parts = [
        fs::read(text(&image["initrd"])).unwrap(),
        cpio_entry("coppice", 0o40755, ""),
        cpio_entry("coppice/tool", 0o100755, "#!/bin/sh\necho shipped\n"),
    ];
    fs::write(&initrd, parts.concat()).unwrap();
    image["initrd"] = json!(initrd);
    image["warm"] = json!([]);
    image["memory_mib"] = json!(128);
    let images = builder.folder().join("images");
    let builder = builder.image("default", image).path_flag("--images", images);
    let vmm = builder.path_flag("--golden", golden).start();
    let seen = vmm.create().run("/run/coppice/tool; touch /run/coppice/tool 2>&1; true");
    assert!(seen.starts_with("shipped\n") && seen.contains("Read-only"), "{seen}");
}
