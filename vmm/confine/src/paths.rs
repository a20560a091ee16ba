//! Landlock: what may be done to files, and to the host's other processes.

use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, make_bitflags,
};

use crate::error::{Error, failed};

/// The newest version whose rights have been thought through. An older kernel enforces fewer.
const KNOWN: ABI = ABI::V9;

/// What may be done to a path and all that is under it. Nothing lets a process run a file, or make
/// a device, a FIFO or a symbolic link.
#[derive(Clone, Copy, Debug)]
pub enum Rights {
    /// Read files whose names are known.
    ReadFiles,
    /// Read files and list folders.
    Read,
    /// Read, write, make and remove.
    Write,
}

/// All that a process may open. It can also no longer listen on TCP, signal other processes, or
/// reach their abstract sockets.
#[derive(Debug, Default)]
pub struct Paths {
    /// Each must exist.
    pub grants: Vec<(PathBuf, Rights)>,
    /// It may still make TCP connections.
    pub connects: bool,
}

impl Paths {
    /// Confines this thread, and all that descend from it. Returns whether the kernel has Landlock.
    pub fn apply(&self) -> Result<bool, Error> {
        let mut network = BitFlags::from(AccessNet::BindTcp);
        network.set(AccessNet::ConnectTcp, !self.connects);
        let mut rules = Ruleset::default()
            .handle_access(AccessFs::from_all(KNOWN))
            .and_then(|rules| rules.handle_access(network))
            .and_then(|rules| rules.scope(Scope::Signal | Scope::AbstractUnixSocket))
            .and_then(Ruleset::create)
            .map_err(failed("set up Landlock"))?;
        for (path, rights) in &self.grants {
            let opened = PathFd::new(path).map_err(failed("allow access to a path"))?;
            let mut access = rights.access();
            if !path.is_dir() {
                access &= AccessFs::from_file(KNOWN);
            }
            let rule = PathBeneath::new(opened, access);
            rules = rules.add_rule(rule).map_err(failed("set up Landlock"))?;
        }
        let status = rules.restrict_self().map_err(failed("apply Landlock"))?;
        Ok(status.ruleset != RulesetStatus::NotEnforced)
    }
}

impl Rights {
    fn access(self) -> BitFlags<AccessFs> {
        match self {
            Self::ReadFiles => AccessFs::ReadFile.into(),
            Self::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
            Self::Write => make_bitflags!(AccessFs::{
                ReadFile | ReadDir | WriteFile | Truncate | IoctlDev | ResolveUnix
                    | MakeReg | MakeDir | MakeSock | RemoveFile | RemoveDir | Refer
            }),
        }
    }
}
