//! A jail's cgroups, in either version.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::flags::Flags;
use crate::mounts;

/// A process stays in its cgroup until the kernel has taken its VMs apart.
const REMOVE_LIMIT: Duration = Duration::from_secs(30);

/// Where a controller's hierarchy is mounted.
pub fn hierarchy_of(controller: &str, version: u8) -> Result<PathBuf> {
    let has_it = |mount: &mounts::Mount| match (version, mount.kind.as_str()) {
        (1, "cgroup") => mount.options.split(',').any(|option| option == controller),
        (2, "cgroup2") => lists(&mount.point.join("cgroup.controllers"), controller),
        _ => false,
    };
    mounts::all()?.into_iter().find(has_it).map(|mount| mount.point).with_context(|| {
        format!("no cgroup v{version} hierarchy has the controller '{controller}'; check --cgroup-version")
    })
}

/// Makes the jail's cgroups, lists them in `record`, and moves this process into them.
pub fn join(flags: &Flags, name: &Path, record: &Path) -> Result<()> {
    let parent = flags.parent_cgroup.as_deref().unwrap_or(name);
    let mut cgroups = Vec::new();
    for limit in &flags.cgroup_limits {
        let mut cgroup = hierarchy_of(&limit.controller, flags.cgroup_version)?;
        for part in &parent.join(&flags.id) {
            cgroup = descend(&cgroup, part, &limit.controller, flags.cgroup_version)?;
        }
        if !cgroups.contains(&cgroup) {
            let mut list = File::options().append(true).create(true).open(record)?;
            list.write_all(&[cgroup.as_os_str().as_bytes(), b"\n"].concat())?;
            cgroups.push(cgroup.clone());
        }
        put(&cgroup.join(&limit.file), &limit.value)?;
    }
    // With no limit of its own, a jail joins the v2 cgroup that was prepared for it, if one was.
    if cgroups.is_empty() && flags.cgroup_version == 2 {
        cgroups.extend(Some(hierarchy_of("cgroup", 2)?.join(parent)).filter(|it| it.is_dir()));
    }
    let pid = std::process::id().to_string();
    cgroups.iter().try_for_each(|cgroup| put(&cgroup.join("cgroup.procs"), &pid))
}

/// Removes the cgroups that `record` lists, and then that.
pub fn remove(record: &Path) -> Result<()> {
    let Ok(list) = fs::read(record) else { return Ok(()) };
    for line in list.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        let cgroup = Path::new(OsStr::from_bytes(line));
        let began = Instant::now();
        while let Err(error) = fs::remove_dir(cgroup)
            && error.kind() != ErrorKind::NotFound
        {
            ensure!(began.elapsed() < REMOVE_LIMIT, "cannot remove the cgroup {cgroup:?}: {error}");
            thread::sleep(Duration::from_millis(50));
        }
    }
    fs::remove_file(record).with_context(|| format!("cannot remove {record:?}"))
}

/// Makes a child of `parent` in which the controller works.
fn descend(parent: &Path, name: &OsStr, controller: &str, version: u8) -> Result<PathBuf> {
    let child = parent.join(name);
    fs::create_dir_all(&child).with_context(|| format!("cannot make the cgroup {child:?}"))?;
    let delegated = parent.join("cgroup.subtree_control");
    if version == 2 && !lists(&delegated, controller) {
        put(&delegated, &format!("+{controller}"))?;
    } else if version == 1 {
        // A new cpuset is empty, and takes no process until it has both.
        for file in ["cpuset.cpus", "cpuset.mems"] {
            if fs::read_to_string(child.join(file)).is_ok_and(|set| set.trim().is_empty()) {
                put(&child.join(file), fs::read_to_string(parent.join(file))?.trim())?;
            }
        }
    }
    Ok(child)
}

/// Whether a v2 list of controllers has this one. The files of `cgroup` itself are always there.
fn lists(file: &Path, controller: &str) -> bool {
    let list = fs::read_to_string(file).unwrap_or_default();
    controller == "cgroup" || list.split_whitespace().any(|listed| listed == controller)
}

fn put(file: &Path, value: &str) -> Result<()> {
    ensure!(file.is_file(), "there is no cgroup file '{}'", file.display());
    fs::write(file, format!("{value}\n"))
        .with_context(|| format!("cannot write '{value}' to '{}'", file.display()))
}
