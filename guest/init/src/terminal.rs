//! A call's pseudo-terminal.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use coppice_protocol::Size;
use rustix::io::{Result, fcntl_dupfd_cloexec, ioctl_fionbio};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::pipes::{Input, Medium, Output};

/// Holds the call's side open too, so that output does not end if a program closes and reopens it.
pub struct Terminal(OwnedFd);

impl Terminal {
    pub fn open(size: Size) -> Result<(Self, Input, Output)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = openpt(flags)?;
        unlockpt(&ours)?;
        let terminal = Self(ioctl_tiocgptpeer(&ours, flags)?);
        terminal.resize(size)?;
        let mut modes = tcgetattr(&terminal.0)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&terminal.0, OptionalActions::Now, &modes)?;
        ioctl_fionbio(&ours, true)?;
        let input = Input::over(fcntl_dupfd_cloexec(&ours, 0)?, Medium::Terminal);
        Ok((terminal, input, Output::over(ours, Medium::Terminal)))
    }

    pub fn theirs(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn resize(&self, Size { rows, cols }: Size) -> Result<()> {
        tcsetwinsize(&self.0, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })
    }
}
