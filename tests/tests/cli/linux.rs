//! Real Linux, which the command puts in the lab by itself where that is needed.
//!
//! Each test has its own monitor, and perhaps its own lab, so they take turns.

use std::sync::Mutex;

use coppice_tests::{Ran, User, json};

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
    assert_eq!(user.json("ls"), json!({"sandboxes": []}));

    assert_eq!(user.json("down"), json!({"stopped": true}));
    assert!(!lab_says_yes(&user, "status"));
}

#[test]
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
