//! A call costs what it changed: not what it read, nor what it used and freed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;

use coppice_tests::{Sandbox, Vmm, json, scaled};

use crate::support::{Guest, monitor, sandbox};

const READ_62_MIB: &str =
    "cat $(gcc -print-prog-name=cc1) /usr/lib/*/libnode.so.* | head -c 62M | wc -c";

/// The least of three, since a guest's clearing up may race with the undo.
fn pages_to_undo(vmm: &Vmm, command: &str, stdout: &str) -> u64 {
    let sandbox = sandbox(vmm);
    let undo = |_| {
        thread::sleep(scaled(0.05));
        let output = sandbox.atomic(&format!("{command} && false"));
        assert!(output.rolled_back && output.stdout == stdout, "{output:?}");
        assert_eq!(output.stderr, "");
        output.pages
    };
    let pages = (0..3).map(undo).min().unwrap();
    sandbox.verify();
    pages
}

/// The count depends on the golden snapshot, so this takes none that was made beside other tests.
fn monitor_with_new_golden() -> Vmm {
    let builder = Vmm::linux();
    let golden = builder.folder().join("golden");
    builder.path_flag("--golden", golden).start()
}

#[test]
fn an_undo_moves_nothing_that_the_call_only_read_or_has_freed() {
    let mut vmm = monitor_with_new_golden();
    for (command, stdout, limit) in [
        ("true", "", 250),
        ("python3 -c pass", "", 900),
        (READ_62_MIB, "65011712\n", 1000),
        ("echo 'int main(void) {}' | gcc -x c -o /tmp/empty -", "", 3500),
    ] {
        let mut pages = pages_to_undo(&vmm, command, stdout);
        // The host may be busy with something else.
        for _ in 0..4 {
            if pages > limit {
                vmm = monitor_with_new_golden();
                pages = pages_to_undo(&vmm, command, stdout);
            }
        }
        println!("{pages} pages to undo {command}");
        assert!((1..=limit).contains(&pages), "{pages} pages to undo {command}");
    }
}

#[test]
fn a_checkpoint_keeps_no_freed_memory_and_a_written_file_once() {
    let vmm = monitor();
    let kept_after = |command: &str| {
        let sandbox = sandbox(&vmm);
        sandbox.run(command);
        let checkpoint = sandbox.checkpoint();
        println!("{checkpoint:?} after {command}");
        checkpoint.pages + checkpoint.blocks
    };
    assert!(kept_after("python3 -c 'b\"x\" * (64 << 20)'") <= 1500);
    for then in ["true", "sync"] {
        let kept = kept_after(&format!("yes | head -c 32M >/root/file; {then}"));
        assert!((8192..=10_000).contains(&kept), "{kept} with {then}");
    }
}

#[test]
fn the_images_files_behave_as_any_others_and_roll_back() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let listing = "cd /usr/lib/python3.*/ && cksum turtle.py tarfile.py email/*.py logging/*.py";
    let before = sandbox.run(listing);
    let script = include_str!("guest/image_files.py");
    let output = sandbox.exec(json!({"argv": ["python3", "-S", "-"], "stdin": script}));
    assert_eq!(output.success(), "all as before");
    sandbox.assert_quiet_kernel();
    sandbox.verify();
    sandbox.rollback();
    assert_eq!(sandbox.run(listing), before);
}

/// Whether any of its guest's RAM has these bytes, free or not.
fn has_in_ram(sandbox: &Sandbox, marker: &str) -> bool {
    let pid = sandbox.pid();
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let is_ram = |line: &&str| line.contains(" rw-p ") && line.contains("/golden/");
    let (start, rest) = maps.lines().find(is_ram).unwrap().split_once('-').unwrap();
    let start = u64::from_str_radix(start, 16).unwrap();
    let end = u64::from_str_radix(rest.split(' ').next().unwrap(), 16).unwrap();
    let mut chunk = vec![0; 1 << 20];
    (start..end).step_by(chunk.len()).any(|address| {
        memory.read_exact_at(&mut chunk, address).unwrap();
        // SAFETY: both ranges are ours.
        let found = unsafe {
            libc::memmem(chunk.as_ptr().cast(), chunk.len(), marker.as_ptr().cast(), marker.len())
        };
        !found.is_null()
    })
}

#[test]
fn nothing_of_an_abandoned_timeline_is_left_in_memory_even_if_the_undo_comes_after_the_reply() {
    const MARKER: &str = "of-an-abandoned-timeline";
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let command = format!(
        "yes {MARKER} | head -c 4M | tee /root/{MARKER} /dev/shm/{MARKER} | sort >/dev/null; \
         (exec -a {MARKER} sleep 9999) & false"
    );
    sandbox.attempt(&command);
    assert!(has_in_ram(&sandbox, MARKER));
    sandbox.rollback();
    let output = sandbox.exec(json!({"command": command, "atomic": true, "count_pages": false}));
    assert!(output.rolled_back && output.pages == 0, "{output:?}");
    assert_eq!(sandbox.run("ls /root /dev/shm | grep -c timeline; pgrep -c sleep; true"), "0\n0");
    assert!(!has_in_ram(&sandbox, MARKER));
}
