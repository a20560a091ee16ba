//! Users' processes that have left the cgroups which init made, as a container's do.
//!
//! The monitor skips a snapshot of a guest with nothing running, so these must not be missed. To find
//! them would cost every call a walk of all processes. Such a process is in the root cgroup or in a new
//! one, and inotify tells of both, so a call that makes neither dirties one page to be sure of it.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{self, ioctl_fionread};

use crate::cgroup::try_counter;

pub struct Strays {
    /// The root cgroup's count of all others.
    stat: OwnedFd,
    events: OwnedFd,
    /// Whether something has ever been moved to the root.
    in_root: bool,
    /// Whether there were cgroups that init did not make, at the last count.
    in_others: bool,
    /// The `cgroup.freeze` of each that init has frozen.
    frozen: Vec<PathBuf>,
}

impl Strays {
    pub fn watch() -> io::Result<Self> {
        let stat = "/sys/fs/cgroup/cgroup.stat";
        let stat = open(stat, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        inotify::add_watch(&events, "/sys/fs/cgroup/cgroup.procs", WatchFlags::MODIFY)?;
        inotify::add_watch(&events, "/sys/fs/cgroup", WatchFlags::CREATE)?;
        inotify::add_watch(&events, "/sys/fs/cgroup/calls", WatchFlags::CREATE)?;
        Ok(Self { stat, events, in_root: false, in_others: false, frozen: Vec::new() })
    }

    /// Whether there may be any, given how many cgroups init has.
    pub fn may_exist(&mut self, own_cgroups: u64) -> bool {
        if self.in_others || ioctl_fionread(&self.events) != Ok(0) {
            let mut buffer = [MaybeUninit::uninit(); 512];
            let mut events = inotify::Reader::new(&self.events, &mut buffer);
            while let Ok(event) = events.next() {
                self.in_root |= !event.events().contains(ReadFlags::CREATE);
            }
            self.in_others = try_counter(&self.stat, "nr_descendants") != Some(own_cgroups);
        }
        self.in_root || self.in_others
    }

    /// Freezes the cgroups beside that of the calls, such as Docker's, unless a user has.
    pub fn freeze(&mut self, own_cgroups: u64) {
        if !self.may_exist(own_cgroups) {
            return;
        }
        let entries = fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name() != "calls") {
            let switch = entry.path().join("cgroup.freeze");
            if fs::read(&switch).is_ok_and(|state| state == b"0\n")
                && fs::write(&switch, "1").is_ok()
            {
                self.frozen.push(switch);
            }
        }
    }

    pub fn thaw(&mut self) {
        for switch in self.frozen.drain(..) {
            // This fails only if a call has removed the cgroup.
            let _ = fs::write(switch, "0");
        }
    }
}
