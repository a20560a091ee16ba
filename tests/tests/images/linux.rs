//! Images in real Linux. Each test has its own monitor, and perhaps its own lab, so they take turns.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process};

use crate::layers::{ACL, CAPABILITY};
use crate::registry::Registry;
use crate::support::*;

pub static TURN: Mutex<()> = Mutex::new(());

/// Busybox as `cat` and under these names only, and a user.
fn system(applets: &str) -> Layer {
    let layer = Layer::new()
        .file("etc/passwd", "root:x:0:0::/root:\napp:x:1000:1000::/home/app:\n")
        .with_mode("bin/cat", 0o755, program("busybox"));
    applets.split(' ').fold(layer, |layer, name| layer.hard_link(&format!("bin/{name}"), "bin/cat"))
}

/// The Python of the default image, in a place where no other image has it.
fn python(user: &User) -> Layer {
    let debian = Disk(text(&user.description("default")["rootfs"]).into());
    let folder = tempfile::tempdir().unwrap();
    let put = |from: &str, to: &str| {
        let to = folder.path().join(to);
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        let link = debian.ask(&format!("stat {from}"));
        let target = link.split_once("link dest: \"").and_then(|(_, rest)| rest.split('"').next());
        let real = target
            .map_or(from.into(), |name| format!("{}/{name}", from.rsplit_once('/').unwrap().0));
        debian.ask(&format!("dump -p {real} \"{}\"", to.display()));
        real
    };
    let version = put("/usr/bin/python3", "opt/snake/bin/python3").replace("/usr/bin/", "");
    put("/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2", "lib64/ld-linux-x86-64.so.2");
    for name in ["libc.so.6", "libm.so.6", "libz.so.1", "libexpat.so.1"] {
        put(&format!("/usr/lib/x86_64-linux-gnu/{name}"), &format!("lib/{name}"));
    }
    let library = folder.path().join("opt/snake/lib");
    fs::create_dir(&library).unwrap();
    debian.ask(&format!("rdump /usr/lib/{version} \"{}\"", library.display()));
    Layer::of_folder(folder.path(), "--owner=0 --group=0 --mode=a+rX")
}

fn cell(user: &User, code: &str) -> String {
    let mut client = Client::connect(user.home.join("api.sock")).unwrap();
    let reply = client.post("/v1/sandboxes/box/code", &json!({"code": code})).unwrap();
    assert_eq!(reply["exit_code"], 0, "{reply:#}");
    text(&reply["value"])
}

#[test]
fn an_image_with_no_shell_runs_as_its_user_with_its_settings_and_the_wasm_tier() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    let upper = Layer::new()
        .pax(&[("SCHILY.xattr.security.capability", CAPABILITY)])
        .with_mode("able/cat", 0o755, program("busybox"))
        .pax(&[("SCHILY.xattr.system.posix_acl_access", ACL)])
        .with_mode("shared", 0o640, "by its ACL")
        .with_mode("private", 0o600, "by a capability")
        .file("large", "16 bytes of text".repeat(1 << 20))
        .file("run/server/pid", "1");
    let settings =
        json!({"Env": ["PATH=/bin", "GREETING=a b"], "WorkingDir": "/srv/app", "User": "app"});
    let layout = Layout::of(&[system("dd dmesg env id pwd stat"), upper], settings);
    user.try_import(layout.path(), "--name test-shell-less --memory 128M --disk 40G").ends(0, "");
    user.run("up --image test-shell-less --name box");

    user.try_run("exec box -- sh").ends(127, "not found");
    assert_eq!(user.run("exec box -- id -un"), "app");
    assert_eq!(user.run("exec box -- pwd"), "/srv/app");
    assert_eq!(user.run("exec box -- stat -c %F /run/server"), "directory");
    let env = user.run("exec box -- env");
    assert!(
        ["GREETING=a b", "PATH=/bin", "HOME=/home/app"]
            .iter()
            .all(|line| env.lines().any(|found| found == *line)),
        "{env}"
    );
    assert_eq!(user.run("exec box -- cat /shared"), "by its ACL");
    user.try_run("exec box -- cat /private").ends(1, "denied");
    assert_eq!(user.run("exec box -- /able/cat /private"), "by a capability");
    let answer =
        Ran::from(user.feed("tool box json", br#"{"query": ".a[1]", "json": {"a": [1, 2]}}"#));
    assert_eq!(answer.ends(0, "").stdout.trim(), "2");

    user.run("checkpoint box");
    user.run("exec box -- dd if=/large of=/dev/null bs=64k");
    let rollback: Value = user.run("rollback box --json").parse().unwrap();
    assert!(number(&rollback["pages"]) < 1000, "reading 16 MiB is not free: {rollback}");

    let blocks: u64 = user.run("exec box -- stat -f -c %b /").parse().unwrap();
    assert_eq!((blocks * 4096) >> 30, 39);
    user.run("exec box --user root -- dd if=/bin/cat of=/tmp/copy conv=fsync");
    let log = user.run("exec box --user root -- dmesg");
    assert!(!log.contains("EXT4-fs error") && !log.contains("EXT4-fs warning"), "{log}");
    user.run("rm box");
    user.run("image rm test-shell-less");
}

#[test]
#[ignore = "takes minutes in the lab"]
fn an_image_pushed_to_a_registry_is_pulled_built_and_run_with_its_own_python() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    let registry = Registry::start();
    let layout = Layout::empty();
    let layers = [system("cp httpd rm sh sleep wget"), python(&user)];
    let settings =
        json!({"Env": ["PATH=/opt/snake/bin:/bin", "PYTHONPATH=/packages"], "User": "app"});
    let image = layout.image(&layers, &config(&layers, settings));
    layout.push(&image, &registry.host, "team/test-snake", "latest");
    user.run(&format!("image pull {}/team/test-snake --memory 128M --disk 1G", registry.host));

    let sources = user.home.join("some: sources");
    fs::create_dir(&sources).unwrap();
    fs::write(sources.join("mine.py"), "ANSWER = 42\n").unwrap();
    let build = format!("--json image build test-built --from {}/team/test-snake", registry.host);
    let built = user.try_with(
        &format!("{build} --workdir /work -e WHO=builder"),
        &[
            &format!("--copy={}:/packages", sources.display()),
            "--run=echo set up by $WHO; cat /packages/mine.py >index.html; sleep 1000 >log 2>&1 &",
            r#"--run=["rm", "/bin/cp"]"#,
            "--start=httpd -f -p 8000",
            "--warm=until wget -O /tmp/fetched 127.0.0.1:8000; do sleep 1; done",
            "--warm-code=import mine",
        ],
    );
    let result: Value = serde_json::from_str(&built.ends(0, "set up by builder\n").stdout).unwrap();
    assert_eq!((&result["name"], &result["disk_mib"]), (&json!("test-built"), &json!(1024)));
    let disk = user.disk("test-built");
    assert_eq!(disk.text("/work/index.html"), "ANSWER = 42\n");
    assert!(disk.ask("stats -h").lines().any(|line| line.ends_with("  clean")));

    // The new image needs nothing of the old.
    assert_eq!(user.json("image rm test-snake")["kept"], json!([]));
    assert_eq!(user.files().len(), 2);
    user.run("up --image test-built --name box");
    assert_eq!(user.run("exec box -- wget -qO- 127.0.0.1:8000"), "ANSWER = 42");
    user.try_run("exec box -- cp").ends(127, "not found");
    let facts =
        "import os, sys; mine.ANSWER, sys.prefix, os.getcwd(), os.getuid(), os.environ['WHO']";
    assert_eq!(cell(&user, facts), "(42, '/opt/snake', '/work', 1000, 'builder')");
    user.run("rm box");
    user.run("image rm test-built");
}

#[test]
#[ignore = "takes minutes in the lab"]
fn a_build_that_fails_or_is_interrupted_leaves_nothing() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    let layout = Layout::of(&[system("sh sleep")], Value::Null);
    user.try_import(layout.path(), "--name small --memory 128M --disk 128M").ends(0, "");
    let before = user.files();
    let failed = user
        .try_with("image build new --from small", &["--run=echo why >&2; exit 3", "--run=echo on"]);
    failed.ends(1, "why\n").ends(1, "step 1 of 2 failed").ends(1, "status 3");

    let mut build = user.command("image build new --from small");
    let mut build = build.arg("--run=echo started; sleep 100000").spawn().unwrap();
    let mut lines = BufReader::new(build.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "started"));
    kill_process(Pid::from_child(&build), Signal::TERM).unwrap();
    assert!(!build.wait().unwrap().success());
    wait_until("its sandbox to go", || user.json("ls")["sandboxes"] == json!([]));
    assert_eq!((&user.files(), &user.json("tree")["snapshots"]), (&before, &json!([])));

    // Someone may have made a sandbox of it during the warm-up.
    let failed = user.try_with("image build new --from small", &["--run=:", "--warm=exit 4"]);
    failed.ends(1, "exit code 4");
    assert_eq!(user.files().iter().filter(|path| path.starts_with("disks/")).count(), 2);
    user.run("image prune");
    assert_eq!(user.files(), before);

    let old = user.description("small");
    let mut build = user.command("image build small --from small");
    let mut build = build.arg("--warm=sleep 100000").spawn().unwrap();
    wait_until("the warm-up to begin", || user.description("small") != old);
    build.kill().and_then(|()| build.wait()).unwrap();
    assert_eq!(user.description("small.previous"), old);
}

#[test]
fn a_file_watcher_a_server_on_ipv6_loopback_and_a_container_run_in_the_default_image() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    user.run("up --name box");
    let watched = r#"
import ctypes, os, socket
libc = ctypes.CDLL(None)
watcher, IN_CREATE = libc.inotify_init(), 0x100
assert libc.inotify_add_watch(watcher, b"/srv", IN_CREATE) > 0
server = socket.create_server(("::1", 8000), family=socket.AF_INET6)"#;
    cell(&user, &format!("{watched}\nwatcher"));
    user.script("exec box", "echo >/srv/new; echo hello >/dev/tcp/::1/8000").ends(0, "");
    let seen = "os.read(watcher, 99)[16:].rstrip(b'\\0'), server.accept()[0].recv(99)";
    assert_eq!(cell(&user, seen), r"(b'new', b'hello\n')");

    let bundle = Layer::new().with_mode("runc", 0o755, program("runc"));
    let bundle = bundle.with_mode("rootfs/bin/sh", 0o755, program("busybox"));
    let folder = user.home.join("bundle");
    fs::create_dir(&folder).unwrap();
    filter(Command::new("tar").arg("-xC").arg(&folder), &[bundle.0, vec![0; 1024]].concat());
    user.try_with("cp", &[folder.to_str().unwrap(), "box:/srv"]).ends(0, "");
    let script = r#"cd /srv/bundle; ./runc spec; sed -i 's/"terminal": true/"terminal": false/' config.json
        echo 'read name </proc/sys/kernel/hostname; echo $$ $name /bin/*' | ./runc run inner"#;
    assert_eq!(user.script("exec box", script).ends(0, "").stdout, "1 runc /bin/sh\n");
    user.run("rm box");
}

#[test]
fn a_reference_is_pulled_once_and_the_images_user_owns_the_working_folder() {
    let _turn = TURN.lock();
    let user = User::with_linux();
    let registry = Registry::start();
    let layout = Layout::empty();
    let layers = [system("pwd touch")];
    let settings = json!({"Env": ["PATH=/bin"], "User": "app"});
    let config = layout.blob(CONFIG, config(&layers, settings).to_string());
    let blobs = [layout.blob(TAR, layers[0].0.clone())];
    let image = layout.document(MANIFEST, json!({"config": config, "layers": blobs}));
    layout.push(&image, &registry.host, "test-referred", "v1");

    let up = format!("up --image {}/test-referred:v1 --memory 128M", registry.host);
    user.run(&format!("{up} --name box --cwd /work/new"));
    user.run("exec box -- touch mine");
    assert_eq!(user.run("exec box -- pwd"), "/work/new");
    drop(registry);
    assert_eq!(user.json(&up)["image"], "test-referred-v1");
    user.try_run(&format!("{up} --cwd work")).ends(1, "absolute path");
}
