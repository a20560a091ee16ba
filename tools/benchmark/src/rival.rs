//! Booting the default image under each monitor that the boot and I/O rows compare.
//!
//! Every guest has the same kernel, disk and arguments, and a bare shell for init.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use coppice_client::VmmProcess;
use serde_json::json;

use crate::bench::Bench;
use crate::console::Console;
use crate::image::{Image, PROMPT};
use crate::reload::text;
use crate::report::Baseline;

const QEMU: &str = "qemu-system-x86_64";

#[derive(Clone, Copy, PartialEq)]
pub enum Vmm<'a> {
    Coppice,
    Firecracker(&'a Path),
    Qemu,
}

/// A device beyond the root disk.
#[derive(Clone, Copy)]
pub enum Device<'a> {
    Drive(&'a Path),
    Vsock(&'a Path),
    Tap { name: &'a str, guest_address: &'a str },
}

/// A guest at its shell's prompt. It ends when this is dropped.
pub struct Booted {
    pub console: Console,
    _process: Option<VmmProcess>,
    qemu: Option<Child>,
}

impl Drop for Booted {
    fn drop(&mut self) {
        if let Some(qemu) = &mut self.qemu {
            let _ = qemu.kill().and_then(|()| qemu.wait());
        }
    }
}

impl<'a> Vmm<'a> {
    pub fn rival(bench: &'a Bench) -> (Self, Baseline) {
        match &bench.firecracker {
            Some(path) => (Self::Firecracker(path), Baseline::new("Firecracker")),
            None => (Self::Qemu, Baseline::new("QEMU microvm")),
        }
    }

    pub fn boot(self, bench: &Bench, image: &Image, device: Option<Device<'_>>) -> Result<Booted> {
        let mut arguments =
            format!("console=ttyS0 loglevel=1 reboot=k panic=1 pci=off init=/bin/sh PS1={PROMPT}");
        if let Some(Device::Tap { guest_address, .. }) = device {
            arguments += &format!(" ip={guest_address}:::255.255.255.0::eth0:off");
        }
        let mut booted = match self {
            Self::Coppice => by_api(
                bench,
                &mut Command::new(bench.program("coppice-vmm")),
                image,
                &arguments,
                device,
            ),
            // Its log shares stdout with the console.
            Self::Firecracker(path) => by_api(
                bench,
                Command::new(path).args(["--level", "Error"]),
                image,
                &arguments,
                device,
            ),
            Self::Qemu => qemu(image, &arguments, device),
        }?;
        booted.console.answer()?;
        Ok(booted)
    }
}

fn by_api(
    bench: &Bench,
    command: &mut Command,
    image: &Image,
    arguments: &str,
    device: Option<Device<'_>>,
) -> Result<Booted> {
    let drive = |id: &str, path: &Path| {
        let is_root = id == "root";
        let body = json!({
            "drive_id": id, "path_on_host": text(path)?, "is_root_device": is_root, "is_read_only": is_root,
        });
        anyhow::Ok(body)
    };
    let (mut process, mut client) = bench.spawn(command, true)?;
    client.put(
        "/machine-config",
        &json!({"vcpu_count": image.vcpus, "mem_size_mib": image.memory_mib}),
    )?;
    client
        .put("/boot-source", &json!({"kernel_image_path": image.kernel, "boot_args": arguments}))?;
    client.put("/drives/root", &drive("root", &image.rootfs)?)?;
    let part = match device {
        Some(Device::Drive(path)) => Some(("/drives/data", drive("data", path)?)),
        Some(Device::Vsock(path)) => {
            Some(("/vsock", json!({"guest_cid": 3, "uds_path": text(path)?})))
        }
        Some(Device::Tap { name, .. }) => {
            Some(("/network-interfaces/eth0", json!({"iface_id": "eth0", "host_dev_name": name})))
        }
        None => None,
    };
    for (route, body) in
        part.into_iter().chain([("/actions", json!({"action_type": "InstanceStart"}))])
    {
        client.put(route, &body)?;
    }
    Ok(Booted { console: Console::new(&mut process, PROMPT)?, _process: Some(process), qemu: None })
}

fn qemu(image: &Image, arguments: &str, device: Option<Device<'_>>) -> Result<Booted> {
    let drive = |id: &str, path: &Path, mode: &str| {
        let file = text(path)?.replace(',', ",,");
        let backend = format!("id={id},if=none,format=raw,{mode},file={file}");
        anyhow::Ok([
            "-drive".into(),
            backend,
            "-device".into(),
            format!("virtio-blk-device,drive={id}"),
        ])
    };
    let mut command = Command::new(QEMU);
    command.args(["-machine", "microvm", "-accel", "kvm", "-cpu", "host", "-no-reboot"]);
    command.args(["-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio"]);
    command.args(["-smp", &image.vcpus.to_string(), "-m", &image.memory_mib.to_string()]);
    command.arg("-kernel").arg(&image.kernel);
    command.args(["-append", &format!("{arguments} root=/dev/vda ro")]);
    command.args(drive("root", &image.rootfs, "readonly=on")?);
    match device {
        Some(Device::Drive(path)) => command.args(drive("data", path, "cache=unsafe")?),
        Some(Device::Tap { name, .. }) => command
            .args(["-netdev", &format!("tap,id=eth0,ifname={name},script=no,downscript=no")])
            .args(["-device", "virtio-net-device,netdev=eth0"]),
        Some(Device::Vsock(_)) => anyhow::bail!("QEMU has no vsock on a Unix socket"),
        None => &mut command,
    };
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut qemu =
        spawned.with_context(|| format!("cannot run {QEMU}: install it, or pass --firecracker"))?;
    let console = Console::on(qemu.stdin.take(), qemu.stdout.take(), PROMPT)?;
    Ok(Booted { console, _process: None, qemu: Some(qemu) })
}
