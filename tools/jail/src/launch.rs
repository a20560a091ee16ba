//! The monitor's process: who it is, what it inherits, and how it starts.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{Gid, Resource, Rlimit, Uid, getpid, getsid, setrlimit, setsid};
use rustix::thread::{self, UnshareFlags};
use rustix::time::{ClockId, clock_gettime};

use crate::flags::Flags;

pub struct Launch<'a> {
    pub command: Command,
    flags: &'a Flags,
    /// Of its cgroup, which the monitor cannot see from the jail.
    memory_limit: Option<u64>,
}

impl<'a> Launch<'a> {
    /// `program` is its path in the jail.
    pub fn new(flags: &'a Flags, program: &Path) -> Result<Self> {
        // They stay open until then, since one of them is our lock on the jail.
        // SAFETY: it takes no pointer, and closes nothing until `exec`.
        if unsafe { libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC.cast_signed()) } != 0 {
            return Err(io::Error::last_os_error()).context("cannot close inherited descriptors");
        }
        let mut command = Command::new(program);
        command.env_clear().args(["--id", &flags.id]);
        // As a flag, its password would show in `ps`.
        command.envs(
            std::env::vars_os()
                .filter(|(name, _)| name == "COPPICE_PROXY" || name == "COPPICE_NO_PROXY"),
        );
        command.args(["--start-time-us", &microseconds(ClockId::Monotonic)]);
        if flags.daemonize {
            let null = || File::options().read(true).write(true).open("/dev/null");
            let null = || null().context("cannot open /dev/null");
            command.stdin(null()?).stdout(null()?).stderr(null()?);
        }
        // With no images it runs one guest, as Firecracker does, whose limit may have no room to spare.
        let memory_limit =
            coppice_confine::cgroup::memory_limit().filter(|_| flags.images.is_some());
        Ok(Self { command, flags, memory_limit })
    }

    /// Does the last things that take root, and becomes the tenant.
    pub fn give_up_root(&self) -> Result<()> {
        let (uid, gid) = self.flags.owner()?;
        let no_file = self.flags.no_file();
        limit(Resource::Nofile, no_file)
            .with_context(|| format!("cannot set the limit no-file={no_file}"))?;
        if self.flags.new_pid_ns {
            // SAFETY: the table of descriptors is not among what is unshared.
            unsafe { thread::unshare_unsafe(UnshareFlags::NEWPID) }
                .context("cannot make a PID namespace")?;
        }
        // These act on one thread, and there is no other.
        let user = Uid::from_raw(uid);
        let group = Gid::from_raw(gid);
        thread::set_thread_groups(&[])
            .and_then(|()| thread::set_thread_res_gid(group, group, group))
            .and_then(|()| thread::set_thread_res_uid(user, user, user))
            .and_then(|()| thread::set_no_new_privs(true))
            .with_context(|| format!("cannot become user {uid} of group {gid}"))
    }

    /// Becomes the monitor, or returns once a child has. Its id, as the host sees it, goes in the
    /// files.
    pub fn start(mut self, pid_files: [File; 2]) -> Result<()> {
        let Flags { daemonize, new_pid_ns, .. } = *self.flags;
        let fsize = self.flags.fsize();
        let forks = daemonize || new_pid_ns;
        let record = |pid: u32| {
            let written = pid_files.iter().try_for_each(|mut file| write!(file, "{pid}"));
            written.context("cannot write the pid file")
        };
        let spent = microseconds(ClockId::ProcessCPUTime);
        let (own, parents) = if forks { ("0", &*spent) } else { (&*spent, "0") };
        self.command.args(["--start-time-cpu-us", own, "--parent-cpu-time-us", parents]);
        self.fit_budgets_to_limits();
        self.command.args(&self.flags.monitor_flags);

        // A session's leader that returns would have its terminal hang up on the monitor.
        let new_session = daemonize || forks && getsid(None) == Ok(getpid());
        let prepare = move || {
            if new_session {
                setsid()?;
            }
            // Not before, or it would apply to the pid files.
            Ok(fsize.map_or(Ok(()), |bytes| limit(Resource::Fsize, bytes))?)
        };
        // SAFETY: it only makes system calls.
        unsafe { self.command.pre_exec(prepare) };

        const FAILED: &str = "cannot run --exec-file, which must be statically linked, in the jail";
        if !forks {
            record(std::process::id())?;
            return Err(self.command.exec()).context(FAILED);
        }
        let mut monitor = self.command.spawn().context(FAILED)?;
        record(monitor.id()).inspect_err(|_| drop(monitor.kill()))
    }

    /// A limit below the host's memory takes its place in the budgets' defaults. The one on a file's size
    /// does too, since the monitor keeps pages in files in memory, each as long as its budget.
    fn fit_budgets_to_limits(&mut self) {
        let host = rustix::system::sysinfo();
        let host_bytes = host.totalram * u64::from(host.mem_unit);
        let fsize = self.flags.fsize();
        let memory = fsize.into_iter().chain(self.memory_limit).min();
        for (flag, limit, tenths) in [("--max-memory-mib", memory, 8), ("--max-disk-mib", fsize, 4)]
        {
            let Some(bytes) = limit.filter(|&bytes| bytes < host_bytes) else { continue };
            let mut given = self.flags.monitor_flags.iter();
            if !given.any(|given| given.as_encoded_bytes().starts_with(flag.as_bytes())) {
                self.command.args([flag, &((bytes / 10 * tenths) >> 20).to_string()]);
            }
        }
    }
}

fn limit(resource: Resource, value: u64) -> rustix::io::Result<()> {
    setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })
}

fn microseconds(clock: ClockId) -> String {
    let now = clock_gettime(clock);
    (now.tv_sec * 1_000_000 + now.tv_nsec / 1000).to_string()
}
