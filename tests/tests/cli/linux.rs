//! Real Linux, which the command puts in the lab by itself where that is needed.
//!
//! Each test has its own monitor, and perhaps its own lab, so they take turns.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::{Child, Command};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use coppice_tests::{Ran, User, json, text};

static TURN: Mutex<()> = Mutex::new(());

fn lab_says_yes(user: &User, question: &str) -> bool {
    user.lab().arg(question).output().unwrap().status.success()
}

#[test]
fn run_starts_what_it_needs_passes_everything_unchanged_and_down_stops_it() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    let emulated = lab_says_yes(&user, "needed");
    let first = user.script("run", "uname; echo problem >&2; exit 3");
    assert_eq!(first.ends(3, "problem\n").stdout, "Linux\n");
    let notices = first.stderr.lines().filter(|line| line.contains("emulated"));
    assert_eq!(notices.count(), usize::from(emulated));
    assert_eq!(lab_says_yes(&user, "status"), emulated);

    let bytes: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    assert!(user.feed("run -i -- cat", &bytes).stdout == bytes);
    assert_eq!(user.feed("run -- cat", b"not asked for").stdout, b"");
    let words = ["a b", "", "$HOME", "it's \"so\"", "-n", "two\nlines"];
    let printed = user.command("run -- printf [%s]").args(words).output().unwrap();
    assert_eq!(Ran::from(printed).stdout, format!("[{}]", words.join("][")));
    let placed = user.script("run --env A=b=c --cwd /tmp --user nobody", "echo $A $PWD $(id -un)");
    assert_eq!(placed.ends(0, "").stdout, "b=c /tmp nobody\n");
    assert_eq!(user.json(r"run -- printf \377")["stdout_base64"], "/w==");
    user.try_run("run --timeout 1 -- sleep 1000").ends(124, "timed out");
    let flood = user.try_run("run -- head -c 9000000 /dev/zero");
    assert_eq!(flood.ends(0, "").stdout.len(), 9_000_000);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a"), "mounted").unwrap();
    let mount = format!("--mount {}:/in", folder.path().display());
    assert_eq!(user.run(&format!("run {mount} -- cat /in/a")), "mounted");
    assert_eq!(user.json("ls"), json!({"sandboxes": []}));

    assert_eq!(user.json("down"), json!({"stopped": true}));
    assert!(!lab_says_yes(&user, "status"));
}

#[test]
#[ignore = "takes minutes in the lab"]
fn diff_lists_exactly_the_files_that_differ() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    user.run("up --name box");
    let before = "mkdir /srv/d; cd /srv/d; for f in edited gone mode same; do echo 1 >$f; done";
    user.script("exec box", before).ends(0, "");
    user.run("checkpoint box --name old");
    let after = r"cd /srv/d; echo 2 >edited; rm gone; chmod 600 mode; echo 1 >same; : >$'odd \n\xff'
        touch /etc/passwd; printf X | dd of=/etc/debian_version conv=notrunc status=none";
    user.script("exec box", after).ends(0, "");
    user.script("exec box -d", "sleep 5; touch /srv/ran").ends(0, "");
    user.run("checkpoint box --name new");

    let expected = [
        "M /etc/debian_version",
        "M /srv/d/edited",
        "D /srv/d/gone",
        "M /srv/d/mode",
        r"A /srv/d/odd \n\xff",
    ];
    assert_eq!(user.run("diff old new").lines().collect::<Vec<_>>(), expected);
    assert_eq!(user.json("diff new new"), json!({"changes": []}));
    user.try_run("diff old nowhere").ends(1, "nowhere");
    assert_eq!(user.json("ls")["sandboxes"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "takes minutes in the lab"]
fn diff_takes_a_listing_of_any_size() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    user.run("up --name box");
    let many = "d=/srv$(printf '/%0200d' 1 2 3 4 5); mkdir -p $d; cd $d; seq 9000 | xargs touch";
    user.script("exec box", many).ends(0, "");
    user.run("checkpoint box --name old");
    user.run("exec box -- touch /var/last");
    user.run("checkpoint box --name new");
    assert_eq!(user.run("diff old new"), "A /var/last");
}

/// Echoes until its client has finished.
const SERVER: &str = "
import os, socket
server = socket.create_server(('127.0.0.1', 8000))
if os.fork():
    os._exit(0)
while True:
    with server.accept()[0] as client:
        if client.recv(1, socket.MSG_PEEK) == b'!':
            client.sendall(client.recv(1) * 1000000)
            continue
        while data := client.recv(65536):
            client.sendall(data)
        client.sendall(os.environ['LAST'].encode())
";

/// A command that would otherwise run on after a failed test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn forward_carries_whole_connections_and_resets_those_that_break() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    user.try_run("up --disk 1G").ends(1, "can only grow");
    user.run("up --name box --env LAST=b=ye");
    Ran::from(user.command("exec box -- python3 -c").arg(SERVER).output().unwrap()).ends(0, "");
    user.run("checkpoint box");
    let mut forward = Running(user.command("--json forward box 0:8000 :9").spawn().unwrap());
    let mut line = String::new();
    BufReader::new(forward.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let report: serde_json::Value = serde_json::from_str(&line).unwrap();
    let [echo, nobody] = [0, 1].map(|index| text(&report["forwards"][index]["address"]));
    assert!(echo.starts_with("127.0.0.1:"), "{echo}");
    let taken = format!("forward box {}:8000", echo.rsplit(':').next().unwrap());
    user.try_run(&taken).ends(1, "in use");

    let was_reset = |mut connection: TcpStream| {
        connection.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
    };
    assert!(was_reset(TcpStream::connect(&nobody).unwrap()));
    let mut cut = TcpStream::connect(&echo).unwrap();
    cut.write_all(b"x").and_then(|()| cut.read_exact(&mut [0])).unwrap();
    user.run("rollback box");
    assert!(was_reset(cut));

    let sent: Vec<u8> = (0..=255).cycle().take(1_000_000).collect();
    let whole = TcpStream::connect(&echo).unwrap();
    let mut heard = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&whole).write_all(&sent).and_then(|()| whole.shutdown(Shutdown::Write)));
        (&whole).read_to_end(&mut heard).unwrap();
    });
    assert!(heard == [&sent[..], b"b=ye"].concat());

    // The guest closes first, and the peer speaks again before it has read the reply.
    let mut late = TcpStream::connect(&echo).unwrap();
    let mut heard = vec![0; 990_000];
    late.write_all(b"!").and_then(|()| late.read_exact(&mut heard)).unwrap();
    for _ in 0..2 {
        thread::sleep(Duration::from_secs(1));
        let _ = late.write_all(b"more");
    }
    assert_eq!(late.read_to_end(&mut heard).unwrap(), 10_000);

    user.run("rm box");
    let _last = TcpStream::connect(&echo).unwrap();
    let mut notices = String::new();
    forward.0.stderr.take().unwrap().read_to_string(&mut notices).unwrap();
    assert_eq!(forward.0.wait().unwrap().code(), Some(1));
    assert!(notices.contains("listens on port 9") && notices.contains("no sandbox"), "{notices}");
}

#[test]
fn code_goes_in_the_best_fork_is_adopted_and_a_patch_comes_out() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    let folder = tempfile::tempdir().unwrap();
    let on_host = |script: &str| {
        let ran = Command::new("bash").args(["-ec", script]).current_dir(&folder).output();
        Ran::from(ran.unwrap()).ends(0, "").stdout.trim().to_owned()
    };
    let here = folder.path().display();
    on_host("mkdir repo; cd repo; echo '*.o' >.gitignore; echo old >a; touch gone b.o secret");
    user.run("up --name box --cwd /work --label team=a --ttl 1h");
    user.run(&format!("cp --gitignore --exclude secret {here}/repo box:new/repo"));
    let listed = user.run("files ls box:/work/new/repo");
    let names: Vec<_> = listed.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    assert_eq!(names, ["NAME", ".gitignore", "a", "gone"]);

    user.run("checkpoint box --name start");
    user.run("fork box --name try");
    let edit = "echo new >new/repo/a; exit 1";
    user.script("exec try --atomic --ok-exit-codes 1", edit).ends(1, "");
    user.run("files rm try:new/repo/gone");
    user.run("adopt box try");
    assert_eq!(user.run("diff start box --path new"), "M /work/new/repo/a\nD /work/new/repo/gone");
    let patch = user.try_run("diff box --path new/repo --patch").stdout;
    fs::write(folder.path().join("patch"), patch).unwrap();
    on_host("cp -r repo patched; cd patched; git apply ../patch");
    user.run(&format!("cp --mirror --gitignore --exclude secret box:new/repo/. {here}/repo"));
    assert_eq!(on_host("diff -r repo patched; cat repo/a; ls repo"), "new\na\nb.o\nsecret");

    let server = "echo up; sleep 1; echo failed >&2; exit 3";
    user.script("exec box -d --name web --wait-port 80", server).ends(125, "exited with 3");
    assert_eq!(user.try_run("logs box web").ends(0, "failed\n").stdout, "up\n");
    user.run("rollback box");
    assert_eq!(user.try_run("logs box web").ends(0, "[undone] failed").stdout, "[undone] up\n");
    user.script("exec box -d --name slow", "echo a; sleep 3; echo b").ends(0, "");
    assert_eq!(user.run("logs box slow --follow"), "a\nb");
    user.try_run("exec box -d -- absent").ends(125, "command not found");

    user.run("update box --ttl 2d --label stage=done");
    let found = &user.json("ls --label team=a --label stage")["sandboxes"];
    assert_eq!(found.as_array().unwrap().len(), 1);
    assert!(found[0]["expires_in_ms"].as_u64() > Some(86_400_000));
}
