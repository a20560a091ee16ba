//! Files in and out, and init's listing of the root, from which two snapshots are compared.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use coppice_tests::{Rng, Sandbox, User, assert_refused, json, wait_until};

use crate::support::{Guest, monitor, sandbox};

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
    let first = list(&forks[0]);
    let second = list(&forks[1]);
    let only_first: Vec<_> = first.difference(&second).collect();
    let [written, removed] = only_first[..] else { panic!("{only_first:?}") };
    let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(*written, format!("100644 0 0 3 h{abc} /root/a b"));
    assert!(removed.contains(" t") && removed.ends_with(" /usr/bin/yes"), "{removed}");
    assert_eq!(second.difference(&first).count(), 1);
    assert!(first.contains("41777 0 0 0 - /tmp"));
}

#[test]
fn files_go_in_and_out_exactly_with_no_shell_or_tar_in_the_image() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("mkdir /aside; mv /usr/bin/{sh,bash,dash,tar,cat} /aside");
    let stat = |path| sandbox.exec(json!({"argv": ["stat", "-c", "%a %U", path]})).success();
    let mut client = vmm.connect();
    let mut rng = Rng(1);
    let path = "/new/-a b+&=\n\"ü";
    // The second is too long for one piece, and keeps the first's mode.
    for (len, query) in [(0, "&mode=4750"), (3 << 19, "")] {
        let contents: Vec<_> = (0..len).map(|_| rng.below(256) as u8).collect();
        client.put_bytes(&(sandbox.file(path) + query), &contents).unwrap();
        assert!(client.get_bytes(&sandbox.file(path)).unwrap() == contents);
        assert_eq!(stat(path), "4750 root");
    }
    let archive = client.get_bytes(&(sandbox.file("/home/user") + "&format=tar")).unwrap();
    let mut reader = tar::Archive::new(&archive[..]);
    assert!(
        reader.entries().unwrap().any(|entry| *entry.unwrap().path_bytes() == *b"user/.bashrc")
    );
    client.put_bytes(&(sandbox.file("copy") + "&format=tar"), &archive).unwrap();
    sandbox.exec(json!({"argv": ["diff", "-r", "/home/user", "/root/copy/user"]})).success();

    for path in ["/etc/hosts", "/home/user/.bashrc"] {
        client.put_bytes(&sandbox.file(path), b"mine").unwrap();
        assert_eq!(client.get_text(&sandbox.file(path)).unwrap(), "mine");
    }
    assert_eq!(stat("/home/user/.bashrc"), "644 user");
}

#[test]
fn a_file_request_that_cannot_work_names_the_cause_and_changes_nothing() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let mut client = vmm.connect();
    for (route, code, cause) in [
        (sandbox.file("/nowhere"), "not_found", "/nowhere"),
        (sandbox.file("/etc"), "bad_request", "folder"),
        (sandbox.file("/dev/zero"), "bad_request", "regular"),
        (sandbox.file(""), "bad_request", "path"),
        (sandbox.file("a") + "&colour=red", "bad_request", "colour"),
    ] {
        assert_refused(client.get_bytes(&route), code, cause);
    }
    for (route, cause) in [
        (sandbox.file("/etc"), "folder"),
        (sandbox.file("a") + "&mode=rwx", "octal"),
        (sandbox.file("/tmp") + "&format=tar", "archive"),
    ] {
        assert_refused(client.put_bytes(&route, &[b'x'; 1 << 20]), "bad_request", cause);
    }

    sandbox.run("echo old >kept");
    let mut cut = UnixStream::connect(vmm.socket()).unwrap();
    write!(
        cut,
        "PUT {} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nnew\r\n",
        sandbox.file("kept")
    )
    .unwrap();
    let writing = || sandbox.attempt("pgrep -f '^/proc/1/exe files write'").exit_code == 0;
    wait_until("the upload to start", writing);
    drop(cut);
    wait_until("the upload to end", || !writing());
    assert_eq!(sandbox.run("cat kept; ls -A | grep -c coppice; true"), "old\n0");
}

#[test]
fn cp_copies_folders_each_way_with_their_modes() {
    let vmm = monitor();
    let first = sandbox(&vmm);
    let second = sandbox(&vmm);
    let user = User::of(&vmm);
    first
        .run("mkdir -p d/sub; echo hi >d/sub/f; chmod 4751 d/sub/f; chmod 700 d/sub; ln -s / d/up");
    let a = &first.id;
    let b = &second.id;
    let home = user.home.display();
    user.run(&format!("cp {a}:d {home}"));
    let mode = |path| fs::metadata(user.home.join(path)).unwrap().permissions().mode() & 0o7777;
    assert_eq!((mode("d/sub"), mode("d/sub/f")), (0o700, 0o751));
    user.run(&format!("cp {home}/d {b}:/srv/renamed"));
    user.run(&format!("cp {a}:d/. {b}:/opt"));
    let seen =
        second.run("cd /srv/renamed; stat -c %a sub sub/f /opt/sub/f; readlink up; cat sub/f");
    assert_eq!(seen, "700\n751\n4751\n/\nhi");

    // The link that the first copy left here now has a folder's name.
    first.run(&format!("rm d/up; mkdir -p d/up{home}; touch d/up{home}/escaped"));
    user.try_run(&format!("cp {a}:d {home}")).ends(1, "link");
    assert!(!user.home.join("escaped").exists());
    user.try_run(&format!("cp {a}:/nowhere {home}")).ends(1, "/nowhere");
    user.try_run(&format!("cp {home}/nothing {a}:")).ends(1, "nothing");
    user.try_run(&format!("cp {home}/d {a}:/etc/passwd/d")).ends(1, "/etc/passwd");
}

#[test]
#[ignore = "moves 1 GiB each way"]
fn a_gibibyte_goes_in_and_out_in_constant_memory() {
    const MIBS: usize = 1024;
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let before = vmm.usage().anonymous_bytes;
    let mut rng = Rng(1);
    let mut block: Vec<_> = (0..1 << 20).map(|_| rng.below(256) as u8).collect();
    // The guest's own RAM is among the monitor's.
    let check =
        || assert!(vmm.usage().anonymous_bytes < before + ((256 + 64) << 20), "{:?}", vmm.usage());
    let mut socket = UnixStream::connect(vmm.socket()).unwrap();
    let route = sandbox.file("/big");
    write!(
        socket,
        "PUT {route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        MIBS << 20
    )
    .unwrap();
    for index in 0..MIBS {
        block[..8].copy_from_slice(&index.to_le_bytes());
        socket.write_all(&block).unwrap();
    }
    check();
    let reply = io::read_to_string(socket).unwrap();
    assert!(reply.starts_with("HTTP/1.1 204"), "{reply}");

    let user = User::of(&vmm);
    user.run(&format!("cp {}:/big {}", sandbox.id, user.home.display()));
    check();
    let mut copy = fs::File::open(user.home.join("big")).unwrap();
    let mut found = block.clone();
    for index in 0..MIBS {
        block[..8].copy_from_slice(&index.to_le_bytes());
        copy.read_exact(&mut found).unwrap();
        assert!(found == block, "mebibyte {index}");
    }
}

#[test]
fn a_file_that_reports_no_size_or_a_wrong_one_is_copied_as_cat_reads_it() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let user = User::of(&vmm);
    let id = &sandbox.id;
    let home = user.home.display();
    for path in ["/proc/version", "/sys/class/net/lo/mtu"] {
        user.run(&format!("cp {id}:{path} {home}/copy"));
        let expected = sandbox.attempt(&format!("cat {path}")).stdout;
        assert_eq!(fs::read_to_string(user.home.join("copy")).unwrap(), expected);
        assert_eq!(vmm.get_text(&sandbox.file(path)), expected);
    }
    user.run(&format!("cp /proc/version {id}:ours"));
    assert_eq!(sandbox.attempt("cat ours").stdout, fs::read_to_string("/proc/version").unwrap());
}

#[test]
fn a_name_is_bytes_and_a_write_acts_as_the_shells_does() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let user = User::of(&vmm);
    let id = &sandbox.id;
    let home = user.home.display();
    for name in [b"a\xfe", b"a\xff"] {
        let file = user.home.join(OsStr::from_bytes(name));
        fs::write(&file, name).unwrap();
        let copied = user.command("cp").arg(file).arg(format!("{id}:/srv")).status();
        assert!(copied.unwrap().success());
    }
    let mut client = vmm.connect();
    assert_eq!(client.get_bytes(&(sandbox.file("/srv/a") + "%FE")).unwrap(), b"a\xfe");
    assert_eq!(sandbox.run("ls -b /srv"), "a\\376\na\\377");

    sandbox.run("echo older >a; ln a twin; ln -s target link");
    client.put_bytes(&sandbox.file("a"), b"put").unwrap();
    client.put_bytes(&sandbox.file("link"), b"through").unwrap();
    client.put_bytes(&(sandbox.file("~/k") + "&user=user"), b"home").unwrap();
    assert_eq!(sandbox.run("cat twin target /home/user/k"), "putthroughhome");
    fs::write(user.home.join("ours"), "copied").unwrap();
    fs::hard_link(user.home.join("ours"), user.home.join("twin")).unwrap();
    user.run(&format!("cp {home}/ours {id}:~/a"));
    user.run(&format!("cp {id}:target {home}/ours"));
    assert_eq!(sandbox.run("cat twin"), "copied");
    assert_eq!(fs::read_to_string(user.home.join("twin")).unwrap(), "through");
}
