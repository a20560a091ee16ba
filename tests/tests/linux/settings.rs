//! What a sandbox is given at its creation: an environment, and a disk.

use coppice_tests::{Sandbox, Vmm, assert_refused, json, number, scaled, wait_until};

use crate::support::{Guest, monitor, sandbox, sandbox_with};

fn secrets(sandbox: &Sandbox) -> [String; 3] {
    let cell = |language, code| {
        let reply = sandbox.post("code", json!({"language": language, "code": code}));
        coppice_tests::text(&reply["stdout"]).trim().to_owned()
    };
    [
        sandbox.run("echo ${SECRET-none}").trim().into(),
        cell("python", "import os; print(os.environ.get('SECRET', 'none'))"),
        cell("node", "console.log(process.env.SECRET ?? 'none')"),
    ]
}

#[test]
fn an_environment_reaches_calls_cells_and_forks_and_stays_with_its_sandbox() {
    let vmm = monitor();
    let sandbox = sandbox_with(&vmm, json!({"env": {"SECRET": "a=é", "UNSET": null}}));
    sandbox.rollback();
    assert_eq!(secrets(&sandbox), ["a=é"; 3]);
    let own =
        sandbox.exec(json!({"command": "echo $SECRET ${UNSET-none}", "env": {"SECRET": "b"}}));
    assert_eq!(own.success().trim(), "b none");
    assert_eq!(sandbox.fork(1)[0].run("echo $SECRET").trim(), "a=é");
    let stranger = vmm.create_with(json!({"snapshot": sandbox.checkpoint().id}));
    assert_eq!(secrets(&stranger), ["none"; 3]);
}

#[test]
fn files_are_read_and_written_with_the_rights_of_the_user_who_is_named() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let mut client = vmm.connect();
    let as_user = |path| format!("{}&user=user", sandbox.file(path));
    client.put_bytes(&as_user("notes"), b"mine").unwrap();
    assert_eq!(
        sandbox.run("stat -c %U /home/user/notes; chmod 400 /home/user/notes").trim(),
        "user"
    );
    assert_refused(client.put_bytes(&as_user("notes"), b""), "bad_request", "permission denied");
    assert_refused(client.get_bytes(&as_user("/etc/shadow")), "bad_request", "permission denied");
    assert_eq!(client.get_bytes(&as_user("notes")).unwrap(), b"mine");
}

#[test]
fn the_root_file_system_fills_the_disk_that_the_image_asks_for() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    assert_eq!(number(&sandbox.info()["disk_mib"]), 8192);
    let mib: u64 = sandbox.run("df -m --output=size / | tail -n 1").trim().parse().unwrap();
    assert!((7900..8192).contains(&mib), "{mib} MiB");
    sandbox.assert_quiet_kernel();
}

#[test]
#[ignore = "writes 5 GiB"]
fn five_gibibytes_are_written_beyond_memory_and_rolled_back() {
    // In the lab, the monitor's own folder is in memory.
    let store = tempfile::tempdir_in(coppice_tests::folders::home().unwrap()).unwrap();
    let vmm =
        Vmm::linux().path_flag("--store", store.path()).flag("--max-memory-mib", 2048).start();
    let sandbox = sandbox(&vmm);
    sandbox.run("echo before >/root/mark; sync");
    let before = sandbox.checkpoint();
    // Every block says where it belongs, and some of them are read back from the device.
    let code = "
import mmap, os
buffer, file = mmap.mmap(-1, 1 << 20), os.open('/root/big', os.O_CREAT | os.O_RDWR | os.O_DIRECT)
buffer.write(os.urandom(1 << 20))
for mib in range(5120):
    buffer[:8] = mib.to_bytes(8, 'big')
    assert os.write(file, buffer) == 1 << 20
rest = buffer[8:]
for mib in range(0, 5120, 37):
    os.preadv(file, [buffer], mib << 20)
    assert buffer[:] == mib.to_bytes(8, 'big') + rest
os.remove('/root/mark')
os.fstat(file).st_size >> 30";
    let mut client = vmm.connect();
    client.set_timeout(Some(scaled(300.0))).unwrap();
    let reply = client.post(&format!("{}/code", sandbox.path()), &json!({"code": code})).unwrap();
    assert_eq!(reply["value"], "5", "{reply}");
    let gib = |series| vmm.metric(series) / f64::from(1 << 30);
    let all = gib("coppice_disk_bytes");
    let spilled = gib("coppice_spilled_bytes");
    println!("{all:.2} GiB written, of which {spilled:.2} spilled");
    assert!(all >= 5.0 && all - spilled <= 0.25);

    sandbox.rollback_to(&before.id);
    let after = sandbox.run("echo 3 >/proc/sys/vm/drop_caches; ls /root; cat /root/mark");
    assert_eq!(after.split_whitespace().collect::<Vec<_>>(), ["mark", "before"]);
    wait_until("the blocks to be freed", || gib("coppice_disk_bytes") < 0.01);
    sandbox.verify();
    sandbox.assert_quiet_kernel();
}
