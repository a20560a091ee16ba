//! A jail of a test's own.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output as Ran, Stdio};

use tempfile::TempDir;

pub use coppice_tests::*;

/// Tenants. No account needs to have these ids.
pub const FIRST: u32 = 61_001;
pub const SECOND: u32 = 61_002;

pub fn jailer() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tools/jailer").canonicalize().unwrap()
}

/// A monitor outside any jail, which has built the golden snapshot of a probe with a drive.
pub fn host_with(warm: Value) -> Vmm {
    let builder = Vmm::probe();
    let image = json!({"kernel": binary("coppice-probe"), "rootfs": "../link to drive",
        "memory_mib": 64, "warm": warm});
    let builder = builder.image("default", image);
    let drive = builder.folder().join("drive.img");
    fs::write(&drive, [0; 64 << 10]).unwrap();
    // So that nothing but the mount keeps a tenant from writing it.
    fs::set_permissions(&drive, std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
    std::os::unix::fs::symlink(drive, builder.folder().join("link to drive")).unwrap();
    let vmm = builder.start();
    vmm.create().delete();
    vmm
}

pub fn host() -> Vmm {
    host_with(json!([]))
}

/// Cleaned up on drop.
pub struct Jail {
    pub id: String,
    pub exec_file: PathBuf,
    pub base: PathBuf,
    /// The jailer, or what runs it.
    pub program: Vec<PathBuf>,
    pub monitor_flags: Vec<String>,
    /// The jailer that was started last, which may have become the monitor.
    pub child: Option<Child>,
    flags: Vec<PathBuf>,
    folder: TempDir,
}

impl Jail {
    pub fn of(tenant: u32) -> Self {
        assert!(rustix::process::geteuid().is_root(), "the jailer's tests need root");
        let folder = TempDir::with_prefix("jail-").unwrap();
        let scale = scaled(1.0).as_secs().max(1);
        let this = Self {
            id: format!("t-{tenant}"),
            exec_file: binary("coppice-vmm"),
            base: folder.path().join("base"),
            program: vec![jailer()],
            monitor_flags: vec![format!("--time-scale={scale}")],
            child: None,
            flags: Vec::new(),
            folder,
        };
        this.flag("--uid", tenant.to_string()).flag("--gid", (tenant + 100).to_string())
    }

    pub fn switch(mut self, name: impl AsRef<OsStr>) -> Self {
        self.flags.push(name.as_ref().into());
        self
    }

    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.switch(name).switch(value)
    }

    /// With the images and golden snapshots of a monitor from [`host`].
    pub fn sharing(self, host: &Vmm) -> Self {
        self.flag("--images", host.folder().join("images"))
            .flag("--golden", host.folder().join("golden"))
    }

    /// Has a shell do something first, in a mount namespace of its own. `$BASE` is the base.
    pub fn after(mut self, script: &str) -> Self {
        let script = format!("{script} && exec \"$@\"");
        let shell = ["unshare", "--mount", "sh", "-c", &script, "sh"].map(PathBuf::from);
        self.program.splice(..0, shell);
        self
    }

    /// A temporary folder, outside the jail.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn root(&self) -> PathBuf {
        self.base.join(self.exec_file.file_name().unwrap()).join(&self.id).join("root")
    }

    fn naming(&self, program: &[PathBuf]) -> Command {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args(["--id", &self.id]).env("BASE", &self.base);
        command.arg("--exec-file").arg(&self.exec_file).arg("--chroot-base-dir").arg(&self.base);
        command.stdin(Stdio::null());
        command
    }

    pub fn command(&self) -> Command {
        let mut command = self.naming(&self.program);
        command.args(&self.flags).arg("--").args(&self.monitor_flags);
        let log = File::create(self.folder().join("log")).unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        command
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder().join("log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn start(self) -> Self {
        let command = self.command();
        self.start_with(command)
    }

    /// Returns once the monitor answers, and a jailer that does not become it has returned.
    #[track_caller]
    pub fn start_with(mut self, mut command: Command) -> Self {
        let forks = command.get_args().any(|flag| flag == "--daemonize" || flag == "--new-pid-ns");
        self.child = Some(command.spawn().unwrap());
        if forks {
            assert!(self.child.as_mut().unwrap().wait().unwrap().success(), "{}", self.log());
        }
        eventually(|| {
            let ended = self.child.as_mut().unwrap().try_wait().unwrap();
            assert!(forks || ended.is_none(), "{ended:?}: {}", self.log());
            self.try_request("GET", "/", Value::Null).map_err(|error| error.to_string())
        });
        self
    }

    #[track_caller]
    pub fn assert_refused(&self, cause: &str) {
        let mut child = self.command().spawn().unwrap();
        let start = std::time::Instant::now();
        wait_until("the jailer to refuse", || {
            if start.elapsed() > scaled(10.0) {
                child.kill().unwrap();
            }
            child.try_wait().unwrap().is_some()
        });
        assert_eq!(child.wait().unwrap().code(), Some(1), "{cause}: {}", self.log());
        assert!(self.log().contains(cause), "{cause:?} is not named: {}", self.log());
    }

    pub fn clean_up(&self) -> Ran {
        self.naming(&[jailer()]).arg("--cleanup").output().unwrap()
    }

    pub fn pid_file(&self) -> PathBuf {
        self.root().join(self.exec_file.file_name().unwrap()).with_added_extension("pid")
    }

    pub fn pid(&self) -> u32 {
        fs::read_to_string(self.pid_file()).unwrap().parse().unwrap()
    }

    /// A path in the monitor's folder of `/proc`.
    pub fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid()).into()
    }

    /// The words of the line of one of those files that starts with `label`.
    pub fn proc_line(&self, name: &str, label: &str) -> String {
        let text = fs::read_to_string(self.proc(name)).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(label)).expect(label);
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn try_request(&self, method: &str, path: &str, body: Value) -> Result<Value, Error> {
        let mut client = Client::connect(self.root().join("run/firecracker.socket"))?;
        client.set_timeout(Some(scaled(120.0)))?;
        client.request(method, path, Some(&body).filter(|body| !body.is_null()))
    }

    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Value) -> Value {
        match self.try_request(method, path, body) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {path}: {error}\n{}", self.log()),
        }
    }

    /// Returns the new sandbox's id.
    #[track_caller]
    pub fn create(&self, body: Value) -> String {
        text(&self.request("POST", "/v1/sandboxes", body)["id"])
    }

    pub fn try_act(&self, sandbox: &str, action: &str, body: Value) -> Result<Value, Error> {
        self.try_request("POST", &format!("/v1/sandboxes/{sandbox}/{action}"), body)
    }

    #[track_caller]
    pub fn act(&self, sandbox: &str, action: &str, body: Value) -> Value {
        self.request("POST", &format!("/v1/sandboxes/{sandbox}/{action}"), body)
    }

    #[track_caller]
    pub fn run(&self, sandbox: &str, command: &str) -> String {
        Output::from(self.act(sandbox, "exec", json!({"command": command}))).success()
    }

    /// Checkpoints, rolls back and forks a probe from [`host`], and checks the results.
    #[track_caller]
    pub fn exercise(&self) {
        let sandbox = self.create(json!({}));
        self.run(&sandbox, "dirty 50 1 1; write 3 1");
        self.act(&sandbox, "checkpoint", json!({}));
        self.run(&sandbox, "dirty 50 1 2; write 3 2");
        self.act(&sandbox, "rollback", json!({}));
        let child = text(&self.act(&sandbox, "fork", json!({"count": 1}))["sandboxes"][0]);
        assert!(self.run(&child, "state").starts_with("1 "));
        assert_eq!(self.run(&child, "read 3"), "1");
    }

    /// The KiB resident in its guests' mappings of golden memory and of their image, and how many of
    /// them are in no other process. A page that a guest has written counts as both.
    pub fn guest_memory(&self) -> (u64, u64) {
        let mut resident = 0;
        let mut private = 0;
        let mut guest = false;
        let workers = descendants_named(self.pid(), WORKER).into_iter();
        let smaps = workers.map(|pid| fs::read_to_string(format!("/proc/{pid}/smaps")));
        for line in smaps.flatten().collect::<String>().lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            let kib = || words[1].parse::<u64>().unwrap();
            match words[0] {
                // The monitor reads the file through another mapping, which is read-only.
                first if !first.ends_with(':') => {
                    let is_ram = words[1] == "rw-p" && line.ends_with(".memory");
                    guest = is_ram || line.ends_with("root.ext4");
                }
                "Rss:" if guest => resident += kib(),
                "Private_Clean:" | "Private_Dirty:" if guest => private += kib(),
                _ => {}
            }
        }
        (resident, private)
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        // It refuses those jails that were refused a start.
        self.clean_up();
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Prints the percentage of each one's resident guest memory that the other maps too, and returns
/// the lower. Each has one running sandbox, and no other process maps their golden snapshot.
#[track_caller]
pub fn percent_shared(guest: &str, jails: &[Jail; 2]) -> f64 {
    let [first, second] = jails.each_ref().map(|jail| {
        let (resident, private) = jail.guest_memory();
        let shared = 100.0 * (resident - private) as f64 / resident as f64;
        println!("{guest}, {}: {shared:.1}% of {resident} KiB of guest memory is shared", jail.id);
        assert!(resident > 1 << 10);
        shared
    });
    first.min(second)
}

/// Asks the monitor of a jail in the foreground to end, and leaves the jail's files.
pub fn stop(mut jail: Jail) -> Jail {
    let mut monitor = jail.child.take().unwrap();
    let pid = rustix::process::Pid::from_child(&monitor);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert!(monitor.wait().unwrap().success(), "{}", jail.log());
    jail
}
