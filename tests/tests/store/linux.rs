//! Real Linux. The command and the registry run here, and the monitor in the lab if it needs one.

use std::fs;
use std::process::Command;

use crate::registry::Registry;
use crate::support::*;

/// Holds random data in memory only. For each client two threads read it at once, one on each
/// vCPU, so that they fault on the same pages.
const HOLDER: &str = r#"
import hashlib, os, socket, threading

data = os.urandom(8 << 20)
server = socket.create_server(("127.0.0.1", 7000))
if os.fork():
    os._exit(0)

def read(cpu):
    os.sched_setaffinity(0, [cpu])
    together.wait()
    digests.add(hashlib.md5(data).hexdigest())

while True:
    with server.accept()[0] as client:
        digests, together = set(), threading.Barrier(2)
        threads = [threading.Thread(target=read, args=[cpu]) for cpu in (0, 1)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        client.sendall(f"{os.getpid()} {digests}\n".encode())
"#;
const ASK: &str = "cat </dev/tcp/127.0.0.1/7000; dd if=/root/note iflag=direct status=none";

/// Kills the one process that has this user's store open.
fn kill_monitor(user: &User) {
    let script = r#"
        for descriptor in /proc/[0-9]*/fd/*; do
            [ "$descriptor" -ef "$0" ] && pid=${descriptor#/proc/} && break
        done
        kill -KILL "${pid%%/*}" || exit
        flock "$0" true"#;
    let emulated = user.lab().arg("needed").status().unwrap().success();
    let mut shell = if emulated { user.lab() } else { Command::new("env") };
    shell.args(emulated.then_some("run")).args(["--", "sh", "-c", script]);
    Ran::from(shell.arg(user.home.join("store/lock")).output().unwrap()).ends(0, "");
}

#[test]
#[ignore = "takes minutes in the lab"]
fn a_process_lives_on_through_sigkill_an_export_and_a_registry() {
    let user = User::with_linux();
    let registry = Registry::start();
    let docker = user.home.clone();
    let user = user.with("DOCKER_CONFIG", docker);
    user.run("up --name box --cpus 2 --memory 256M");
    let start = "echo $RANDOM >/root/note; setsid -w python3 -S - >/dev/null 2>&1";
    user.script("exec box", &format!("{start} <<'END'{HOLDER}END")).ends(0, "");
    let held = user.script("exec box", ASK).ends(0, "").stdout.clone();
    assert_eq!(held.split_whitespace().count(), 3, "{held}");
    let resumes = || assert_eq!(user.script("run --from saved", ASK).ends(0, "").stdout, held);
    user.run("checkpoint box --name saved --persist");

    kill_monitor(&user);
    resumes();

    let file = user.home.join("saved.tar");
    let reference = format!("{}/box", registry.host);
    Ran::from(user.command("export saved").arg(&file).output().unwrap()).ends(0, "");
    user.run(&format!("push saved {reference} --no-base"));
    for (verb, source) in [("import", file.to_str().unwrap()), ("pull", &reference)] {
        kill_monitor(&user);
        fs::remove_dir_all(user.home.join("store")).unwrap();
        Ran::from(user.command(verb).arg(source).output().unwrap()).ends(0, "");
        resumes();
    }
}
