//! Finds, starts and stops the monitor.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coppice_api::routes::{Empty, SHUTDOWN};
use coppice_client::{Client, Endpoint, Error, folders};
use serde_json::json;

use crate::installation::{self, Installation};
use crate::output::{Output, notice, with_progress};

const SOCKET: &str = "api.sock";
const STORE: &str = "store";
const LAB_SOCKET: &str = "/run/coppice-api.sock";
const LAB_TIME_SCALE: &str = "10";
/// How long a monitor may take to start or stop, even on an emulated and busy host.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

/// The monitor that the user named, which is not ours to start.
pub fn named() -> Result<Option<Endpoint>> {
    Ok(Endpoint::from_env()?)
}

/// Connects to the monitor, if the home folder has one. One that the user named must answer.
pub fn find() -> Result<Option<Client>> {
    match named()? {
        Some(Endpoint::Socket(path)) => Ok(Some(Client::connect(path).context("COPPICE_SOCKET")?)),
        Some(gateway) => Ok(Some(Client::connect(gateway).context("COPPICE_URL")?)),
        None => greet(folders::home()?.join(SOCKET)),
    }
}

/// [`find`], which starts a monitor if the store has something for it to bring back.
pub fn find_or_restart() -> Result<Option<Client>> {
    if let Some(client) = find()? {
        return Ok(Some(client));
    }
    let store = folders::home()?.join(STORE);
    let filled = |kind| fs::read_dir(store.join(kind)).is_ok_and(|mut all| all.next().is_some());
    (filled("sandboxes") || filled("snapshots")).then(|| connect_or_start(None)).transpose()
}

/// Connects to a monitor for the sake of a sandbox or snapshot that must already exist.
pub fn connect() -> Result<Client> {
    find_or_restart()?.context("there are no sandboxes or snapshots: make one with `coppice up`")
}

/// Connects to a monitor that can use `image`, after any set-up and start that this takes.
pub fn connect_or_start(image: Option<&str>) -> Result<Client> {
    connect_or_start_with(image, &[])
}

fn connect_or_start_with(image: Option<&str>, flags: &[OsString]) -> Result<Client> {
    if named()?.is_some() {
        return connect();
    }
    let home = folders::home()?;
    let installation = Installation::find()?;
    let _lock = lock(&home)?;
    let running = greet(home.join(SOCKET))?;
    let lacks_image = image.is_some_and(|image| installation::lacks_default_for(&home, image));
    // A monitor that runs keeps the init that it came with.
    if lacks_image || running.is_none() && installation.is_newer_than(&home) {
        installation.set_up(&home)?;
    }
    let Some(client) = running else {
        return start(&home, &installation, flags);
    };
    if in_lab(&home) {
        notice("the monitor runs in the lab: this is emulated, and far slower than on hardware");
    }
    Ok(client)
}

/// Leaves a monitor running that can use the default image, for other clients.
pub fn serve(out: Output, flags: &[OsString]) -> Result<()> {
    let client = connect_or_start_with(Some("default"), flags)?;
    let socket = client.endpoint().socket().context("COPPICE_URL is set, so there is no socket")?;
    let socket = path::absolute(socket)?;
    let socket = socket.to_str().with_context(|| format!("{socket:?} is not UTF-8"))?;
    let emulated = named()?.is_none() && in_lab(&folders::home()?);
    out.result(&json!({"socket": socket, "emulated": emulated}), [socket])
}

/// Stops the monitor once it has written everything, and the lab if that is where it ran.
pub fn down(out: Output) -> Result<()> {
    let home = named()?.is_none().then(folders::home).transpose()?;
    let home = home.filter(|home| home.is_dir());
    let _lock = home.as_deref().map(lock).transpose()?;
    let tenants = home.as_deref().map(down_tenants);
    let client = find()?;
    let running = client.is_some();
    // A monitor that could not write may hold the only copy, so its lab stays.
    client.map(shut_down).transpose().context("cannot stop the monitor")?;
    if let Some(home) = home.as_ref().filter(|home| in_lab(home)) {
        installation::run(Installation::find()?.tool("lab")?.arg("down"))?;
        remove_stale(&home.join(SOCKET))?;
    } else if let Some(home) = home.filter(|_| running) {
        await_exit(&home);
    }
    if !running {
        notice("no monitor was running");
    }
    tenants.transpose()?;
    out.quiet_result(&json!({"stopped": running}))
}

/// Each tenant of a gateway has a home of its own. One that fails does not keep the others running.
fn down_tenants(home: &Path) -> Result<()> {
    let mut outcome = Ok(());
    for tenant in fs::read_dir(home.join(folders::TENANTS)).into_iter().flatten() {
        let tenant = tenant?.path();
        if tenant.join(SOCKET).symlink_metadata().is_ok() {
            let mut down = Command::new(std::env::current_exe()?);
            down.arg("down").env("COPPICE_HOME", &tenant).stdout(Stdio::null());
            outcome = outcome.and(installation::run(&mut down).context(format!("in {tenant:?}")));
        }
    }
    outcome
}

fn shut_down(mut client: Client) -> Result<()> {
    with_progress("writing every sandbox to the store", || {
        client.call(SHUTDOWN.at([]), &Empty {})
    })?;
    let start = Instant::now();
    while greet(client.endpoint())?.is_some() {
        ensure!(start.elapsed() < PATIENCE, "the monitor agreed to stop, but still answers");
        thread::sleep(POLL);
    }
    Ok(())
}

/// The store stays locked until the process has gone, which is a little after its socket has.
fn await_exit(home: &Path) {
    let start = Instant::now();
    let Ok(lock) = File::open(home.join(STORE).join("lock")) else {
        return;
    };
    while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < PATIENCE {
        thread::sleep(POLL);
    }
}

/// Connects and asks a question, since the lab's forwarder accepts even with no monitor behind it.
fn greet(endpoint: impl Into<Endpoint>) -> Result<Option<Client>> {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    let greeted = Client::connect(endpoint).and_then(|mut client| {
        client.set_timeout(Some(PATIENCE))?;
        client.get("/version")?;
        client.set_timeout(None)?;
        Ok(client)
    });
    match greeted {
        Err(Error::Connect { cause, .. } | Error::Transport { cause, .. })
            if [NotFound, ConnectionRefused, ConnectionReset, BrokenPipe, UnexpectedEof]
                .contains(&cause.kind()) =>
        {
            Ok(None)
        }
        greeted => Ok(Some(greeted?)),
    }
}

/// The lab forwards a socket by putting a link in its place.
pub fn in_lab(home: &Path) -> bool {
    fs::read_link(home.join(SOCKET)).is_ok_and(|to| to.parent().is_some_and(|f| f.ends_with("lab")))
}

/// Keeps other commands from starting or stopping this home's monitor until the file is dropped.
fn lock(home: &Path) -> Result<File> {
    let path = home.join("vmm.lock");
    let acquire = || {
        // Whoever reaches the socket controls every sandbox.
        DirBuilder::new().recursive(true).mode(0o700).create(home)?;
        let file = File::create(&path)?;
        with_progress("waiting for another command to start or stop the monitor", || file.lock())?;
        io::Result::Ok(file)
    };
    acquire().with_context(|| format!("cannot lock {}", path.display()))
}

fn start(home: &Path, installation: &Installation, flags: &[OsString]) -> Result<Client> {
    let socket = home.join(SOCKET);
    let log_path = home.join("vmm.log");
    let program = installation.monitor.display();
    ensure!(installation.monitor.is_file(), "{program} is missing: {}", installation.remedy());
    remove_stale(&socket)?;
    let mut command = if installation.lab_needed()? {
        installation.check_kvm_access()?;
        lab_command(installation, &socket)?
    } else {
        // A relative name fits in a socket's address, however long the home's path is.
        let mut command = Command::new(&installation.monitor);
        command.args(["--api-sock", SOCKET]);
        command
    };
    command.arg("--store").arg(home.join(STORE)).args(flags);
    // The last monitor's log may be the only record of why it is gone. There may be none.
    let _ = fs::rename(&log_path, home.join("vmm.log.old"));
    let log =
        File::create(&log_path).with_context(|| format!("cannot write {}", log_path.display()))?;
    command.current_dir(home).env("COPPICE_HOME", home).env("COPPICE_CACHE", folders::cache()?);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let mut child =
        detach(&mut command).spawn().with_context(|| format!("cannot run {program}"))?;

    let start = Instant::now();
    let problem = loop {
        if let Some(client) = greet(&socket)? {
            return Ok(client);
        } else if let Some(status) = child.try_wait()? {
            break format!("ended at once ({status})");
        } else if start.elapsed() > PATIENCE {
            child.kill()?;
            break "did not answer".into();
        }
        thread::sleep(POLL.max(start.elapsed() / 10));
    };
    let log = tail(&log_path).unwrap_or_default();
    bail!("the monitor {problem}: try `coppice doctor`. {} ends:\n{log}", log_path.display())
}

/// Readies the lab, which says that it is emulated, and returns what runs the monitor there.
fn lab_command(installation: &Installation, socket: &Path) -> Result<Command> {
    installation::run(installation.tool("lab")?.arg("up"))?;
    installation::run(installation.tool("lab")?.arg("forward").arg(socket).arg(LAB_SOCKET))?;
    let mut command = installation.tool("lab")?;
    command.args(["run", "--network", "--"]);
    command.args(["sh", "-c", r#"rm -f -- "$1" && exec "$0" --api-sock "$@""#]);
    command.arg(&installation.monitor).arg(LAB_SOCKET);
    if folders::from_env("COPPICE_TIME_SCALE").is_none() {
        command.env("COPPICE_TIME_SCALE", LAB_TIME_SCALE);
    }
    Ok(command)
}

/// Gives the command its own session and none of our descriptors, so that it outlives the
/// terminal and holds no caller's pipe open.
fn detach(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec the closure only makes two system calls, neither of which
    // touches memory. `close_range` closes nothing here: it marks descriptors close-on-exec, and
    // on a kernel before 5.11 it fails harmlessly.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            rustix::process::setsid()?;
            Ok(())
        })
    }
}

/// Removes a socket, or the lab's link to one, on which nothing answers.
fn remove_stale(socket: &Path) -> Result<()> {
    let Ok(found) = socket.symlink_metadata() else {
        return Ok(());
    };
    let path = socket.display();
    ensure!(found.file_type().is_socket() || found.is_symlink(), "{path} is not a socket: move it");
    fs::remove_file(socket).with_context(|| format!("cannot remove the stale {path}"))
}

fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(2048)))?;
    file.take(2048).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
