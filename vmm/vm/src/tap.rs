//! A TAP device of the host, as the link of a guest's network interface.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use coppice_devices::{Link, Offloads};
use libc::{c_char, c_int, c_short, c_uint, c_ulong};

use coppice_api::{ErrorKind, Result};

const CLONE_DEVICE: &str = "/dev/net/tun";
/// The size of the virtio header in front of each frame.
const HEADER: c_int = 12;

pub struct Tap(File);

/// Fails if the TAP cannot be opened now.
pub fn check_tap(name: &str) -> Result<()> {
    Tap::open(name).map(drop)
}

impl Tap {
    /// Attaches to a TAP in this process's network namespace. With `CAP_NET_ADMIN`, one that does
    /// not exist is made, and lasts until this is dropped.
    pub fn open(name: &str) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("cannot open the TAP {name:?}: {why}"))
        };
        // The kernel would take a '%' as a place for a number of its own choosing.
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(['\0', '%']) {
            return Err(refuse(&"its name must have 1 to 15 bytes, and no '%' or NUL"));
        }
        let mut options = OpenOptions::new();
        let file = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open(CLONE_DEVICE);
        let tap = Self(file.map_err(|error| {
            ErrorKind::blame(&error).because(refuse(&format_args!("{CLONE_DEVICE}: {error}")))
        })?);
        tap.attach(name).map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => refuse(&"another sandbox or process has it open"),
            Some(libc::EPERM) => refuse(&"it does not exist, or belongs to another user"),
            Some(libc::EINVAL) => refuse(&"that is not the name of a TAP with a single queue"),
            _ => refuse(&error),
        })?;
        Ok(tap)
    }

    fn attach(&self, name: &str) -> io::Result<()> {
        // SAFETY: all zeros are a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
            *to = c_char::from_ne_bytes([from]);
        }
        request.ifr_ifru.ifru_flags =
            (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as c_short;
        // SAFETY: the call reads and writes one `ifreq`.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        // SAFETY: the call reads one `int`.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETVNETHDRSZ, &HEADER) })
    }
}

/// One that is attached already.
impl From<OwnedFd> for Tap {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Link for Tap {
    fn set_offloads(&self, Offloads { checksum, tcp4, tcp6 }: Offloads) -> io::Result<()> {
        let flags = (c_uint::from(checksum) * libc::TUN_F_CSUM)
            | (c_uint::from(tcp4) * libc::TUN_F_TSO4)
            | (c_uint::from(tcp6) * libc::TUN_F_TSO6);
        // SAFETY: the call takes a number, and touches no memory of ours.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETOFFLOAD, c_ulong::from(flags)) })
    }
}

fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
