//! Landlock: what may be done to files, and to the host's other processes.

use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, make_bitflags,
};

use crate::error::{ErrorKind, Result, host};

/// The newest version whose rights have been thought through. An older kernel enforces fewer.
const KNOWN: ABI = ABI::V9;
const DEVICES: [&str; 3] = ["/dev/kvm", "/dev/net/tun", "/dev/userfaultfd"];

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir});
/// No path gets the rights to run a file, or to make a device, a FIFO or a symbolic link.
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    ReadFile | ReadDir | WriteFile | Truncate | IoctlDev | ResolveUnix
        | MakeReg | MakeDir | MakeSock | RemoveFile | RemoveDir | Refer
});

/// Clients name paths at run time, so all stay open unless some are given here.
pub fn restrict(readable: &[PathBuf], writable: &[PathBuf]) -> Result<()> {
    let narrowed = !readable.is_empty() || !writable.is_empty();
    let implied = if narrowed { &DEVICES[..] } else { &["/"] };
    let implied = implied.iter().map(Path::new).filter(|path| path.exists());
    let writable = writable.iter().map(PathBuf::as_path).chain(implied).map(|path| (path, WRITE));
    let grants = readable.iter().map(|path| (path.as_path(), READ)).chain(writable);

    let mut rules = Ruleset::default()
        .handle_access(AccessFs::from_all(KNOWN))
        .and_then(|rules| rules.handle_access(AccessNet::BindTcp | AccessNet::ConnectTcp))
        .and_then(|rules| rules.scope(Scope::Signal | Scope::AbstractUnixSocket))
        .and_then(Ruleset::create)
        .map_err(host("set up Landlock"))?;
    for (path, rights) in grants {
        let opened = PathFd::new(path).map_err(|error| {
            ErrorKind::BadRequest.because(format_args!("cannot allow access to a path: {error}"))
        })?;
        let rights = if path.is_dir() { rights } else { rights & AccessFs::from_file(KNOWN) };
        rules =
            rules.add_rule(PathBeneath::new(opened, rights)).map_err(host("set up Landlock"))?;
    }
    let enforced = rules.restrict_self().map_err(host("apply Landlock"))?.ruleset;
    if narrowed && enforced == RulesetStatus::NotEnforced {
        return Err(host("limit which paths are opened")("this kernel has no Landlock"));
    }
    Ok(())
}
