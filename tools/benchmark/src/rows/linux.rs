//! Python calls in the default image.
//!
//! Our init cannot outlive the reset of its vsock connection, so the baseline's guest has the same
//! kernel, disk and warm-up under a bare shell. That spares it our cgroup, reseeding and clock.

use anyhow::{Result, ensure};
use serde_json::json;

use super::fork::from_rest;
use super::{alternate, sample};
use crate::bench::{Bench, settle, time};
use crate::image::{self, Image, LINUX, PROMPT};
use crate::monitor::{Images, Sandbox, count, expect, string};
use crate::reload::Reload;
use crate::report::Measured;

const ROUNDS: u64 = 10;
/// The baseline's disk is read-only, and the image need not have `mount`.
const MOUNT_TMP: &str =
    "import ctypes; exit(ctypes.CDLL(None).mount(b'tmp', b'/tmp', b'tmpfs', 0, None))";
/// Prints 42 and fails, but only where it has not run before.
const CALL: [&str; 3] = ["python3", "-c", "open('/tmp/x','x').write('x'*2**20);print(6*7);exit(1)"];
/// The same in the baseline's shell, and what it answers.
const SHELL_CALL: (&str, &str) = ("c", "42\r\n1");

fn prepare(bench: &Bench) -> Result<(Images<'_>, Reload<'_>)> {
    let image = Image::read()?;
    let boot_args = format!("console=ttyS0 loglevel=1 reboot=k panic=1 init=/bin/sh PS1={PROMPT}");
    let drive = json!({
        "drive_id": "root", "path_on_host": image.rootfs, "is_root_device": true, "is_read_only": true,
    });
    let machine = [
        ("/machine-config", json!({"vcpu_count": image.vcpus, "mem_size_mib": image.memory_mib})),
        ("/boot-source", json!({"kernel_image_path": image.kernel, "boot_args": boot_args})),
        ("/drives/root", drive),
        ("/entropy", json!({})),
    ];
    let (reload, ()) = Reload::new(bench, &machine, PROMPT, |console| {
        console.ask("export PATH=/usr/bin:/usr/sbin HOME=/root; stty -echo")?;
        let mut steps = vec![quote(&["python3", "-c", MOUNT_TMP])];
        // It has no use for the interpreters that our init keeps warm, but Python's files are cached.
        let programs =
            image.warm.iter().filter(|argv| argv.first().is_some_and(|name| name != "/proc/1/exe"));
        steps.extend(programs.map(|argv| quote(argv) + " >/dev/null"));
        steps.push(quote(&["python3", "-c", "import numpy"]));
        steps.push(format!("c() {{ {}; echo $?; }}", quote(&CALL)));
        for step in steps {
            expect(&step, &console.ask(&format!("{step}; echo $?"))?, "0")?;
        }
        Ok(())
    })?;
    Ok((image::images(bench)?, reload))
}

pub fn quote(argv: &[impl AsRef<str>]) -> String {
    let word = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    argv.iter().map(|each| word(each.as_ref())).collect::<Vec<_>>().join(" ")
}

/// Returns the pages moved.
fn call(sandbox: &Sandbox, atomic: bool) -> Result<u64> {
    let reply = sandbox.post("exec", &json!({"argv": CALL, "atomic": atomic}))?;
    let is_right = string(&reply["stdout"])? == "42\n" && reply["exit_code"] == 1;
    ensure!(is_right && reply["rolled_back"] == atomic, "the call answered {reply}");
    if atomic { count(&reply["pages"]) } else { Ok(0) }
}

pub fn atomic(bench: &Bench) -> Result<Measured> {
    let (images, reload) = prepare(bench)?;
    let monitor = images.serve()?;
    let sandbox = monitor.create(LINUX)?;
    monitor.profile("exec", || {
        alternate(reload.baseline(), ROUNDS, |_| {
            // The timed call then waits for all that the guest does after a rollback.
            call(&sandbox, true)?;
            let ours = sample(time(|| call(&sandbox, true))?);
            Ok((ours, reload.time(SHELL_CALL.0, SHELL_CALL.1)?))
        })
    })
}

pub fn fork(bench: &Bench) -> Result<Measured> {
    let (images, reload) = prepare(bench)?;
    let monitor = images.serve()?;
    let parent = monitor.create(LINUX)?;
    monitor.profile("fork", || {
        alternate(reload.baseline(), ROUNDS, |_| {
            let (ours, children) = from_rest(&monitor, || {
                let children = parent.fork(&json!({"count": 1}))?;
                call(&children[0], false).map(|_| children)
            })?;
            children.into_iter().try_for_each(Sandbox::delete)?;
            // Prefaulting the next spare is not to slow the baseline.
            settle();
            monitor.await_spares()?;
            Ok((ours, reload.time(SHELL_CALL.0, SHELL_CALL.1)?))
        })
    })
}
