//! What a monitor gives up: most system calls, and most of the host.

mod lists;
mod threads;

use std::path::{Path, PathBuf};

use crate::error::{Error, failed};
use crate::paths::{Paths, Rights};
pub use threads::Role;

const DEVICES: [&str; 3] = ["/dev/kvm", "/dev/net/tun", "/dev/userfaultfd"];

/// What a process may still do once it is confined. `docs/security.md` has the whole of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Confinement {
    /// Whether each thread is held to the system calls of its [`Role`]. Any other
    /// ends the process with status 148. On by default.
    pub seccomp: bool,
    /// Files and folders that may be read. If this and `writable` are empty, any may be read and
    /// written, as far as their owners and modes allow.
    pub readable: Vec<PathBuf>,
    /// Files and folders that may be read and written.
    pub writable: Vec<PathBuf>,
}

impl Default for Confinement {
    fn default() -> Self {
        Self { seccomp: true, readable: Vec::new(), writable: Vec::new() }
    }
}

impl Confinement {
    /// Confines the calling thread, and every thread that descends from it from now on. Call it
    /// before starting any, and only in a program that does nothing but serve a tenant.
    ///
    /// With `seccomp`, this takes the signal `SIGSYS`.
    pub fn apply(&self) -> Result<(), Error> {
        rustix::thread::set_no_new_privs(true).map_err(failed("give up gaining privileges"))?;
        self.restrict_paths()?;
        if self.seccomp {
            threads::install_filters()?;
        }
        Ok(())
    }

    /// Clients name paths at run time, so all stay open unless some are given.
    fn restrict_paths(&self) -> Result<(), Error> {
        let narrowed = !self.readable.is_empty() || !self.writable.is_empty();
        let implied = if narrowed { &DEVICES[..] } else { &["/"] };
        let implied = implied.iter().map(Path::new).filter(|path| path.exists());
        let writable = self.writable.iter().map(PathBuf::as_path).chain(implied);
        let mut paths = Paths::default();
        paths.grants.extend(self.readable.iter().map(|path| (path.clone(), Rights::Read)));
        paths.grants.extend(writable.map(|path| (path.into(), Rights::Write)));
        if !paths.apply()? && narrowed {
            return Err(failed("limit which paths are opened")("this kernel has no Landlock"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, abort};

    use super::*;

    const ROLE: &str = "COPPICE_TEST_ROLE";

    /// Runs itself again in a process that it can confine.
    #[test]
    fn a_panic_in_any_role_is_reported_as_itself_and_not_as_a_forbidden_call() {
        let roles = [Role::Vcpu, Role::Device, Role::Control];
        if let Ok(index) = std::env::var(ROLE) {
            Confinement::default().apply().unwrap();
            // Tests unwind, where the monitor aborts.
            let panics = || {
                std::panic::catch_unwind(|| panic!("the cause"))
                    .or_else(|_| -> Result<(), Error> { abort() })
            };
            roles[index.parse::<usize>().unwrap()]
                .spawn("faulty", panics)
                .unwrap()
                .join()
                .unwrap()
                .unwrap();
        }
        for (index, role) in roles.iter().enumerate() {
            let mut again = Command::new(std::env::current_exe().unwrap());
            again.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
            let output =
                again.env(ROLE, index.to_string()).env("RUST_BACKTRACE", "full").output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{role:?}: {stderr}");
            assert!(stderr.contains("the cause") && stderr.contains("stack backtrace"), "{stderr}");
        }
    }
}
