//! Booting Linux, and moving data through its devices, against another monitor doing the same.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use super::linux::quote;
use super::{alternate, alternate_after};
use crate::bench::{Bench, settle, time};
use crate::image::Image;
use crate::monitor::expect;
use crate::report::{Baseline, Measured, Sample};
use crate::rival::{Booted, Device, Vmm};

const ROUNDS: u64 = 15;
const MIB: usize = 1 << 20;
/// MiB in each direction.
const HALF: usize = 128;
const PORT: u16 = 7000;

/// A guest that moves data whenever it is told to, and then says how much came back.
struct Mover {
    guest: Booted,
    _folder: TempDir,
}

#[derive(Clone, Copy)]
enum Way {
    Block,
    Vsock,
    Net,
}

impl Mover {
    /// The two guests of a row have each their own `side`, 0 or 1.
    fn start(bench: &Bench, vmm: Vmm<'_>, way: Way, side: u8) -> Result<Self> {
        let folder = bench.folder()?;
        let path = folder.path().join("device");
        let tap = format!("bench{side}");
        let [host, guest_address] = &[1, 2].map(|n| format!("10.77.{side}.{n}"));
        let (device, target) = match way {
            Way::Block => {
                File::create(&path)?.write_all_at(&[0], (HALF * MIB - 1) as u64)?;
                (Device::Drive(&path), "/dev/vdb")
            }
            Way::Vsock => {
                let listener = UnixListener::bind(folder.path().join(format!("device_{PORT}")))?;
                thread::spawn(move || serve(listener.accept()?.0));
                (Device::Vsock(&path), "vsock")
            }
            Way::Net => {
                ip(&["tuntap", "add", &tap, "mode", "tap"])?;
                ip(&["address", "add", &format!("{host}/24"), "dev", &tap])?;
                ip(&["link", "set", &tap, "up"])?;
                let listener = TcpListener::bind((host.as_str(), PORT))?;
                thread::spawn(move || serve(listener.accept()?.0));
                (Device::Tap { name: &tap, guest_address }, host.as_str())
            }
        };
        let mut guest = vmm.boot(bench, &Image::read()?, Some(device))?;
        guest.console.ask("stty -echo; PS2=")?;
        let half = HALF.to_string();
        let port = PORT.to_string();
        let mover = ["/usr/bin/python3", "-c", include_str!("mover.py"), target, &port, &half];
        expect("the mover", &guest.console.ask(&quote(&mover))?, "ready")?;
        Ok(Self { guest, _folder: folder })
    }

    fn time(&mut self, round: u64) -> Result<f64> {
        settle();
        let (micros, answer) = time(|| self.guest.console.ask(&round.to_string()))?;
        expect("the mover", &answer, &format!("{} {round}", HALF * MIB)).map(|()| micros)
    }
}

/// Takes what the guest sends, and then sends its last MiB back as many times.
fn serve(mut stream: impl Read + Write) -> std::io::Result<()> {
    let mut chunk = vec![0; MIB];
    loop {
        (0..HALF).try_for_each(|_| stream.read_exact(&mut chunk))?;
        (0..HALF).try_for_each(|_| stream.write_all(&chunk))?;
    }
}

fn ip(arguments: &[&str]) -> Result<()> {
    let status = Command::new("ip").args(arguments).status().context("cannot run ip")?;
    ensure!(status.success(), "`ip {}` failed", arguments.join(" "));
    Ok(())
}

/// Moves this thread, and all that it starts from now on, to an empty network.
fn leave_the_hosts_network() -> Result<()> {
    let user = geteuid();
    let group = getegid();
    let privilege = if user.is_root() { UnshareFlags::empty() } else { UnshareFlags::NEWUSER };
    // SAFETY: only unsharing the table of descriptors is unsound.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET | privilege) }
        .context("cannot make a network namespace: run this row as root")?;
    if !user.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {} 1", user.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("0 {} 1", group.as_raw()))?;
    }
    Ok(())
}

/// In the lab a round takes many seconds, so there are few.
fn run(baseline: Baseline, round: impl FnMut(u64) -> Result<(Sample, f64)>) -> Result<Measured> {
    if crate::bench::in_lab() {
        alternate_after(0, baseline, 3, round)
    } else {
        alternate(baseline, ROUNDS, round)
    }
}

fn compare(baseline: Baseline, mut ours: Mover, mut theirs: Mover) -> Result<Measured> {
    run(baseline, |round| {
        Ok((Sample { value: ours.time(round + 1)?, pages: None }, theirs.time(round + 1)?))
    })
}

fn against_rival(bench: &Bench, way: Way) -> Result<Measured> {
    let (rival, baseline) = Vmm::rival(bench);
    compare(
        baseline,
        Mover::start(bench, Vmm::Coppice, way, 0)?,
        Mover::start(bench, rival, way, 1)?,
    )
}

pub fn boot(bench: &Bench) -> Result<Measured> {
    let image = Image::read()?;
    let (rival, baseline) = Vmm::rival(bench);
    let boot = |vmm: Vmm<'_>| {
        settle();
        time(|| vmm.boot(bench, &image, None)).map(|(micros, _guest)| micros)
    };
    run(baseline, |_| Ok((Sample { value: boot(Vmm::Coppice)?, pages: None }, boot(rival)?)))
}

pub fn block(bench: &Bench) -> Result<Measured> {
    against_rival(bench, Way::Block)
}

pub fn vsock(bench: &Bench) -> Result<Measured> {
    if bench.firecracker.is_some() {
        return against_rival(bench, Way::Vsock);
    }
    let [ours, theirs] =
        [Way::Vsock, Way::Block].map(|way| Mover::start(bench, Vmm::Coppice, way, 0));
    compare(Baseline::new("our block_io"), ours?, theirs?)
}

pub fn net(bench: &Bench) -> Result<Measured> {
    leave_the_hosts_network()?;
    against_rival(bench, Way::Net)
}
