//! Firecracker's `Diff` snapshots.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};

use crate::support::*;

/// Copies what is not a hole onto `base`, as Firecracker's tools do. Returns how many pages.
fn merge(diff: &Path, base: &Path) -> u64 {
    let diff = File::open(diff).unwrap();
    let base = File::options().write(true).open(base).unwrap();
    assert_eq!(diff.metadata().unwrap().len(), 32 * MIB);
    let mut end = 0;
    let mut pages = 0;
    while let Ok(start) = seek(&diff, SeekFrom::Data(end)) {
        end = seek(&diff, SeekFrom::Hole(start)).unwrap();
        let mut bytes = vec![0; (end - start) as usize];
        diff.read_exact_at(&mut bytes, start).unwrap();
        base.write_all_at(&bytes, start).unwrap();
        pages += (end - start) / 4096;
    }
    pages
}

#[track_caller]
fn assert_loads_as(memory: &Path, sandbox: &Sandbox) {
    let other = Vmm::probe().start();
    assert_eq!(load_default(&other, "File", memory).unwrap().run("sum"), sandbox.run("sum"));
}

#[test]
fn each_diff_has_what_changed_since_the_last_whatever_the_tree_did_in_between() {
    let vmm = Vmm::probe().start();
    let sandbox = boot_default(&vmm);
    let memory = vmm.folder().join("memory");
    let diff = vmm.folder().join("diff");
    let empty = sandbox.checkpoint();
    sandbox.run("dirty 2000 1 1");
    save_default(&vmm, "Full", &memory);
    let step = |least: u64, most: u64| {
        save_default(&vmm, "Diff", &diff);
        let pages = merge(&diff, &memory);
        assert!((least..most + 64).contains(&pages), "{pages} pages");
        fs::remove_file(&diff).unwrap();
        assert_loads_as(&memory, &sandbox);
    };

    sandbox.run("dirty 300 2 2");
    sandbox.checkpoint();
    sandbox.run("dirty 300 3 3");
    step(500, 600);
    let sum = sandbox.run("sum");
    let later = sandbox.checkpoint();
    step(0, 0);
    // Pages that become zero again must be in the file, and not be holes.
    sandbox.rollback_to(&empty.id);
    step(2000, 2600);
    sandbox.rollback_to(&later.id);
    assert_eq!(sandbox.run("sum"), sum);
    sandbox.verify();
    step(2000, 2600);
}

#[test]
fn a_diff_over_the_file_that_the_guest_maps_completes_it_and_harms_no_guest() {
    let source = Vmm::probe().start();
    boot_default(&source).run("fill");
    let memory = source.folder().join("memory");
    let diff = source.folder().join("diff");
    save_default(&source, "Full", &memory);

    let vmm = Vmm::probe().start();
    let witness = Vmm::probe().start();
    let sandbox = load_default(&vmm, "File", &memory).unwrap();
    let untouched = load_default(&witness, "File", &memory).unwrap();
    sandbox.run("dirty 100 1 1");
    save_default(&vmm, "Diff", &diff);
    let scratch = vmm.folder().join("scratch");
    File::create(&scratch).unwrap();
    assert!((100..164).contains(&merge(&diff, &scratch)));

    sandbox.run("dirty 100 2 2");
    save_default(&vmm, "Diff", &memory);
    assert_loads_as(&memory, &sandbox);
    assert_eq!(untouched.run("sum"), source.sandbox("default").run("sum"));
}

#[test]
fn a_memory_file_that_lacks_a_diff_is_refused() {
    let vmm = Vmm::probe().start();
    let sandbox = boot_default(&vmm);
    let [memory, first, second] = ["memory", "first", "second"].map(|it| vmm.folder().join(it));
    save_default(&vmm, "Full", &memory);
    for (value, diff) in [(1, &first), (2, &second)] {
        sandbox.run(&format!("dirty 300 {value} {value}"));
        save_default(&vmm, "Diff", diff);
    }
    let other = Vmm::probe().start();
    for incomplete in [&second, &first] {
        merge(incomplete, &memory);
        assert_names(load_default(&other, "File", &memory), "lacks some of the diffs");
    }
    merge(&second, &memory);
    assert_loads_as(&memory, &sandbox);
}
