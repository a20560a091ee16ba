//! One cgroup for each call, under a parent whose limits leave init room to answer.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_protocol::Setting;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::io::{self, Errno};
use rustix::path::Arg;
use rustix::process::Pid;

const CONTROLLERS: &str = "+cpu +memory +pids";
/// The period of a limit on CPU time, in microseconds.
const CPU_PERIOD: u64 = 100_000;
/// How long after a call its cgroup is removed, and the next one's is made. An undo comes sooner, and
/// the snapshot for the next call later, so neither the undo nor that call pays for it.
const TIDY_DELAY: Duration = Duration::from_millis(30);
/// The most cgroups that wait for that.
const MAX_SPENT: usize = 4;

/// The parent of every call's cgroup. Init stays outside it, in the root.
pub struct Cgroups {
    dir: Rc<OwnedFd>,
    usual_pids: u64,
    most_pids: u64,
    /// How many there have been.
    count: u64,
    /// An unused one, for the next call.
    spare: Option<Cgroup>,
    spent: Vec<Cgroup>,
    tidy_at: Option<Instant>,
}

impl Cgroups {
    pub fn set_up() -> Result<Self> {
        let root = open_dir(CWD, "/sys/fs/cgroup")?;
        write(&root, "cgroup.subtree_control", CONTROLLERS)
            .context("the kernel lacks the cpu, memory or pids controller")?;
        mkdirat(&root, "calls", Mode::from_raw_mode(0o755))?;
        let dir = open_dir(&root, "calls")?;
        write(&dir, "cgroup.subtree_control", CONTROLLERS)?;

        let free = rustix::system::sysinfo().freeram;
        let reserve = ((12 << 20) + free / 64).min(free / 2);
        write(&dir, "memory.max", &(free - reserve).to_string())?;

        // A fork bomb stops short of the limit on all calls, so that another can start and end it.
        let threads = kernel_setting("threads-max")?.min(kernel_setting("pid_max")?);
        write(&dir, "pids.max", &(threads * 3 / 4).to_string())?;
        // It must also stop short of filling memory, or it would thrash for minutes before it died.
        Ok(Self {
            dir: Rc::new(dir),
            usual_pids: free >> 20,
            most_pids: threads / 2,
            count: 0,
            spare: None,
            spent: Vec::new(),
            tidy_at: None,
        })
    }

    /// How many init has now, with this one. Each of the others holds its descriptor.
    pub fn in_use(&self) -> u64 {
        Rc::strong_count(&self.dir) as u64
    }

    /// When [`Self::tidy`] has work to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.tidy_at
    }

    /// Takes an empty one, to be removed.
    pub fn retire(&mut self, cgroup: Cgroup) {
        if self.spent.len() < MAX_SPENT {
            self.spent.push(cgroup);
        }
    }

    /// Gets ready for the next call, once none has been under way for a moment.
    pub fn tidy(&mut self, is_quiet: bool) {
        let now = Instant::now();
        if !is_quiet || self.spare.is_some() && self.spent.is_empty() {
            self.tidy_at = None;
        } else if *self.tidy_at.get_or_insert(now + TIDY_DELAY) <= now {
            self.tidy_at = None;
            self.spent.clear();
            // If this fails, the next call meets the cause.
            self.spare = self.spare.take().or_else(|| self.with_usual_limits().ok());
        }
    }

    pub fn for_call(&mut self, setting: &Setting) -> io::Result<Cgroup> {
        // A process may have removed it, or moved in.
        let spare =
            self.spare.take().filter(|spare| try_counter(&spare.events, "populated") == Some(0));
        let cgroup = spare.map_or_else(|| self.with_usual_limits(), Ok)?;
        let dir = &cgroup.dir;
        if let Some(processes) = setting.processes {
            write(dir, "pids.max", &u64::from(processes).min(self.most_pids).to_string())?;
        }
        if let Some(bytes) = setting.memory_bytes {
            write(dir, "memory.max", &bytes.to_string())?;
        }
        if let Some(millicpus) = setting.millicpus {
            let quota = u64::from(millicpus) * CPU_PERIOD / 1000;
            write(dir, "cpu.max", &format!("{quota} {CPU_PERIOD}"))?;
        }
        Ok(cgroup)
    }

    fn with_usual_limits(&mut self) -> io::Result<Cgroup> {
        self.count += 1;
        let mut cgroup = self.create(self.count.to_string())?;
        // Otherwise the kernel would kill a swarm's processes one by one, as fast as they fork.
        write(&cgroup.dir, "memory.oom.group", "1")?;
        // Since Linux 6.11, `pids.events` also counts what the limit of a nested cgroup refused, such
        // as a container's. That is no reason to kill the whole call.
        let fork_events = open(&cgroup.dir, "pids.events.local", OFlags::RDONLY)
            .or_else(|_| open(&cgroup.dir, "pids.events", OFlags::RDONLY))?;
        cgroup.fork_events = Some(fork_events);
        Ok(cgroup)
    }

    pub fn for_service(&self, id: u64) -> io::Result<Cgroup> {
        self.create(format!("service-{id}"))
    }

    fn create(&self, name: String) -> io::Result<Cgroup> {
        let processes = self.usual_pids.min(self.most_pids);
        mkdirat(&self.dir, &name, Mode::from_raw_mode(0o755))?;
        let opened = open_dir(&self.dir, &name).and_then(|dir| {
            write(&dir, "pids.max", &processes.to_string())?;
            Ok((open(&dir, "cgroup.events", OFlags::RDONLY)?, dir))
        });
        let (events, dir) = opened.inspect_err(|_| remove(self.dir.as_fd(), &name))?;
        Ok(Cgroup {
            parent: Rc::clone(&self.dir),
            name,
            dir,
            events,
            fork_events: None,
            frozen: false,
        })
    }
}

/// A call's cgroup, which is removed on drop if it is empty.
pub struct Cgroup {
    parent: Rc<OwnedFd>,
    name: String,
    dir: OwnedFd,
    events: OwnedFd,
    /// Counts the forks that its limit refused.
    fork_events: Option<OwnedFd>,
    frozen: bool,
}

impl Cgroup {
    pub fn dir(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }

    /// Polls as urgent when [`Self::populated`] may have changed.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    pub fn populated(&self) -> bool {
        counter(&self.events, "populated") != 0
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = open(&self.dir, "memory.events", OFlags::RDONLY);
        events.is_ok_and(|events| counter(&events, "oom_kill") != 0)
    }

    /// Polls as urgent when [`Self::ran_out_of_processes`] may have changed.
    pub fn fork_events(&self) -> Option<BorrowedFd<'_>> {
        self.fork_events.as_ref().map(AsFd::as_fd)
    }

    pub fn ran_out_of_processes(&mut self) -> bool {
        let count = self.fork_events.as_ref().and_then(|events| try_counter(events, "max"));
        if count != Some(0) {
            // There is no more to learn, and the file of a removed cgroup is always ready.
            self.fork_events = None;
        }
        count.is_some_and(|count| count > 0)
    }

    pub fn processes(&self) -> Vec<Pid> {
        let file = open(&self.dir, "cgroup.procs", OFlags::RDONLY).ok().map(fs::File::from);
        let text = file.and_then(|file| std::io::read_to_string(file).ok()).unwrap_or_default();
        text.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
    }

    /// Once this returns, no frozen process gets back from the kernel to its own code.
    pub fn set_frozen(&mut self, frozen: bool) {
        if std::mem::replace(&mut self.frozen, frozen) != frozen {
            // This fails only if a call has removed the cgroup.
            let _ = write(&self.dir, "cgroup.freeze", if frozen { "1" } else { "0" });
        }
    }

    pub fn kill(&self) {
        // This fails if a call has removed the cgroup, which was then empty.
        let _ = write(&self.dir, "cgroup.kill", "1");
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(self.parent.as_fd(), &self.name);
    }
}

/// Removes a cgroup and any that a call nested in it, as far as it can.
fn remove(parent: BorrowedFd, name: &str) {
    let Ok(name) = CString::new(name) else { return };
    // The way down, as each cgroup's name and descriptor. A call chooses the depth.
    let mut path: Vec<(CString, OwnedFd)> = Vec::new();
    let mut next = Some(name);
    while let Some(name) = next.take() {
        let above = path.last().map_or(parent, |(_, dir)| dir.as_fd());
        match unlinkat(above, &name, AtFlags::REMOVEDIR) {
            Ok(()) => next = path.pop().map(|(name, _)| name),
            Err(Errno::BUSY) => {
                let Ok(dir) = open_dir(above, &name) else {
                    return;
                };
                next = first_subdirectory(&dir);
                path.push((name, dir));
            }
            Err(_) => return,
        }
    }
}

fn first_subdirectory(dir: &OwnedFd) -> Option<CString> {
    let entries = Dir::read_from(dir).ok()?.map_while(Result::ok);
    entries
        .filter(|entry| entry.file_type() == FileType::Directory)
        .map(|entry| entry.file_name().to_owned())
        .find(|name| !matches!(name.to_bytes(), b"." | b".."))
}

/// A value from a file of `key value` lines. A cgroup that is gone counts nothing.
fn counter(file: &OwnedFd, key: &str) -> u64 {
    try_counter(file, key).unwrap_or(0)
}

pub fn try_counter(file: &OwnedFd, key: &str) -> Option<u64> {
    let mut bytes = [0; 256];
    let len = io::pread(file, &mut bytes, 0).unwrap_or(0);
    let mut lines = str::from_utf8(&bytes[..len]).unwrap_or_default().lines();
    lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn kernel_setting(name: &str) -> Result<u64> {
    let path = format!("/proc/sys/kernel/{name}");
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    Ok(text.trim().parse()?)
}

fn open(dir: impl AsFd, name: impl Arg, flags: OFlags) -> io::Result<OwnedFd> {
    openat(dir, name, flags | OFlags::CLOEXEC, Mode::empty())
}

fn open_dir(dir: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    open(dir, name, OFlags::DIRECTORY)
}

fn write(dir: &OwnedFd, name: &str, value: &str) -> io::Result<()> {
    io::write(open(dir, name, OFlags::WRONLY)?, value.as_bytes()).map(drop)
}
