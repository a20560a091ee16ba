//! The machine that Firecracker's routes put together, piece by piece, before it starts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use coppice_api::bad_request;
use coppice_vmm::{
    BootSource, CpuTemplate, DriveConfig, ErrorKind, InterfaceConfig, MachineConfig, Sandbox,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::devices::{self, Limiter, check_id, describe_limit, limit};
use super::{Result, only};

/// For a client that gives none: reboot on a panic, and probe for nothing that is not there.
const BOOT_ARGS: &str =
    "reboot=k panic=1 pci=off nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    vcpu_count: Option<u32>,
    mem_size_mib: Option<u64>,
    smt: Option<bool>,
    track_dirty_pages: Option<bool>,
    cpu_template: Option<String>,
    huge_pages: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Boot {
    kernel_image_path: PathBuf,
    initrd_path: Option<PathBuf>,
    boot_args: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drive {
    drive_id: String,
    path_on_host: Option<PathBuf>,
    is_root_device: Option<bool>,
    is_read_only: Option<bool>,
    copy_on_write: Option<bool>,
    partuuid: Option<String>,
    cache_type: Option<String>,
    io_engine: Option<String>,
    rate_limiter: Option<Limiter>,
    socket: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vsock {
    guest_cid: u32,
    uds_path: PathBuf,
    /// Firecracker ignores it too.
    #[serde(rename = "vsock_id")]
    _vsock_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entropy {
    rate_limiter: Option<Limiter>,
}

#[derive(Clone)]
struct Root {
    drive_id: String,
    partuuid: Option<String>,
}

/// A change that is refused leaves it as it was.
#[derive(Default)]
pub struct Draft {
    /// Of the static CPU template, if it has one.
    template_name: Option<String>,
    machine: MachineConfig,
    /// Only reported back: dirty pages are always tracked.
    track_dirty_pages: bool,
    source: Option<BootSource>,
    root: Option<Root>,
    vsock_path: Option<PathBuf>,
    /// The TAP of each network interface.
    pub taps: BTreeMap<String, String>,
    /// Every writable drive is copy-on-write, unless it says otherwise.
    pub cow_drives: bool,
    touched: bool,
}

impl Draft {
    pub fn describe_machine(&self, started: Option<&MachineConfig>) -> Value {
        let MachineConfig { vcpus, memory_mib, smt, .. } = started.unwrap_or(&self.machine);
        let mut described = json!({
            "vcpu_count": vcpus,
            "mem_size_mib": memory_mib,
            "smt": smt,
            "track_dirty_pages": self.track_dirty_pages,
            "huge_pages": "None",
        });
        if let Some(name) = &self.template_name {
            described["cpu_template"] = json!(name);
        }
        described
    }

    /// The answer to `GET /vm/config`.
    pub fn describe(&self, started: Option<&Sandbox>) -> Result<Value> {
        let (machine, vsock_path, taps) = match started {
            Some(sandbox) => (sandbox.machine()?, sandbox.vsock_path(), sandbox.taps()),
            None => (self.machine.clone(), self.vsock_path.as_deref(), &self.taps),
        };
        let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
        let drive = |drive: &DriveConfig| {
            let root = self.root.as_ref().filter(|root| root.drive_id == drive.id);
            json!({
                "drive_id": drive.id,
                "partuuid": root.and_then(|root| root.partuuid.as_ref()),
                "is_root_device": root.is_some(),
                "cache_type": if drive.flush { "Writeback" } else { "Unsafe" },
                "is_read_only": (!drive.vhost_user).then_some(drive.read_only),
                "path_on_host": (!drive.vhost_user).then(|| text(&drive.path)),
                "rate_limiter": describe_limit(drive.limit),
                "io_engine": "Sync",
                "socket": drive.vhost_user.then(|| text(&drive.path)),
            })
        };
        let source = self.source.clone().unwrap_or_default();
        Ok(json!({
            "machine-config": self.describe_machine(Some(&machine)),
            "cpu-config": machine.cpu_template,
            "mmds-config": machine.mmds.as_ref().map(super::mmds::describe),
        "logger": null,
        "metrics": null,
        "pmem": [],
        "memory-hotplug": null,
            "boot-source": {
                "kernel_image_path": text(&source.kernel),
                "initrd_path": source.initrd.as_deref().map(text),
                "boot_args": self.source.as_ref().map(|source| &source.command_line),
            },
            "drives": machine.drives.iter().map(drive).collect::<Value>(),
            "network-interfaces": devices::describe_interfaces(&machine, |id| taps.get(id)),
            "vsock": machine.vsock_cid.map(|cid| json!({"guest_cid": cid, "uds_path": vsock_path.map(text)})),
            "entropy": machine.rng.then(|| json!({"rate_limiter": describe_limit(machine.rng_limit)})),
            "balloon": machine.balloon.map(devices::describe_balloon),
        }))
    }

    pub fn machine(&self) -> &MachineConfig {
        &self.machine
    }

    pub fn put_machine(&mut self, machine: Machine) -> Result<()> {
        required("vcpu_count", machine.vcpu_count)?;
        required("mem_size_mib", machine.mem_size_mib)?;
        self.patch_machine(Machine {
            smt: machine.smt.or(Some(false)),
            track_dirty_pages: machine.track_dirty_pages.or(Some(false)),
            ..machine
        })
    }

    pub fn patch_machine(&mut self, patch: Machine) -> Result<()> {
        only("cpu_template", patch.cpu_template.as_ref(), &["None", "T2", "T2A"])?;
        only("huge_pages", patch.huge_pages.as_ref(), &["None"])?;
        let was_named = self.template_name.is_some();
        self.change(|machine| {
            if let Some(template) = patch.cpu_template.as_deref().and_then(CpuTemplate::named) {
                machine.cpu_template = Some(template);
            } else if patch.cpu_template.is_some() && was_named {
                machine.cpu_template = None;
            }
            machine.smt = patch.smt.unwrap_or(machine.smt);
            machine.vcpus = patch.vcpu_count.unwrap_or(machine.vcpus);
            machine.memory_mib = patch.mem_size_mib.unwrap_or(machine.memory_mib);
        })?;
        if let Some(name) = patch.cpu_template {
            self.template_name = (name != "None").then_some(name);
        }
        self.track_dirty_pages = patch.track_dirty_pages.unwrap_or(self.track_dirty_pages);
        Ok(())
    }

    pub fn put_boot_source(&mut self, boot: Boot) -> Result<()> {
        let source = BootSource {
            kernel: boot.kernel_image_path,
            initrd: boot.initrd_path,
            command_line: boot.boot_args.unwrap_or_else(|| BOOT_ARGS.into()),
        };
        source.check()?;
        self.source = Some(source);
        self.touched = true;
        Ok(())
    }

    pub fn put_drive(&mut self, id: &str, drive: Drive) -> Result<()> {
        check_id("drive_id", &drive.drive_id, id)?;
        if drive.socket.is_some() && (drive.path_on_host.is_some() || drive.is_read_only.is_some())
        {
            return Err(bad_request(
                "a drive with a vhost-user socket takes no path_on_host or is_read_only",
            ));
        }
        only("io_engine", drive.io_engine.as_ref(), &["Sync"])?;
        only("cache_type", drive.cache_type.as_ref(), &["Unsafe", "Writeback"])?;
        let is_uuid = |text: &String| text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        if let Some(text) = drive.partuuid.as_ref().filter(|text| !is_uuid(text)) {
            return Err(bad_request(format_args!("the partuuid {text:?} is not a UUID")));
        }
        let is_root = drive.is_root_device == Some(true);
        let other_root = self.root.clone().filter(|root| root.drive_id != id);
        if let Some(root) = other_root.as_ref().filter(|_| is_root) {
            return Err(bad_request(format_args!(
                "the drive {:?} is the root device already",
                root.drive_id
            )));
        }

        let mut config = DriveConfig::default();
        config.id = drive.drive_id;
        config.vhost_user = drive.socket.is_some();
        config.path = required("path_on_host", drive.path_on_host.or(drive.socket))?;
        config.read_only = drive.is_read_only == Some(true);
        config.copy_on_write = drive.copy_on_write.unwrap_or(self.cow_drives && !config.vhost_user);
        config.limit = limit(drive.rate_limiter);
        config.flush = drive.cache_type.as_deref() == Some("Writeback");
        self.change(|machine| match machine.drives.iter_mut().find(|old| old.id == id) {
            Some(old) => *old = config,
            None => machine.drives.push(config),
        })?;
        self.root =
            is_root.then(|| Root { drive_id: id.into(), partuuid: drive.partuuid }).or(other_root);
        Ok(())
    }

    pub fn put_interface(&mut self, config: InterfaceConfig, tap: String) -> Result<()> {
        let id = config.id.clone();
        if let Some((other, _)) =
            self.taps.iter().find(|&(other, name)| *other != id && *name == tap)
        {
            return Err(bad_request(format_args!(
                "the interface {other:?} has the TAP {tap:?} already"
            )));
        }
        coppice_vmm::check_tap(&tap)?;
        self.change(|machine| match machine.interfaces.iter_mut().find(|old| old.id == id) {
            Some(old) => *old = config,
            None => machine.interfaces.push(config),
        })?;
        self.taps.insert(id, tap);
        Ok(())
    }

    pub fn put_vsock(&mut self, vsock: Vsock) -> Result<()> {
        self.change(|machine| machine.vsock_cid = Some(vsock.guest_cid))?;
        self.vsock_path = Some(vsock.uds_path);
        Ok(())
    }

    pub fn put_entropy(&mut self, entropy: Entropy) -> Result<()> {
        self.change(|machine| {
            (machine.rng, machine.rng_limit) = (true, limit(entropy.rate_limiter))
        })
    }

    /// Fails if a snapshot, which brings its own machine, would override something.
    pub fn check_untouched(&self) -> Result<()> {
        if self.touched {
            return Err(ErrorKind::WrongState.because(
                "a snapshot cannot be loaded once a machine to boot has been configured",
            ));
        }
        Ok(())
    }

    /// What to boot, with the root drive first and named on the command line.
    pub fn finish(&self) -> Result<(MachineConfig, BootSource, Option<PathBuf>)> {
        let source = self.source.clone();
        let mut source = source.ok_or_else(|| {
            ErrorKind::WrongState.because("there is no kernel to start: PUT /boot-source first")
        })?;
        let mut machine = self.machine.clone();
        if let Some(Root { drive_id, partuuid }) = &self.root {
            machine.drives.sort_by_key(|drive| drive.id != *drive_id);
            let device =
                partuuid.as_ref().map_or("/dev/vda".into(), |uuid| format!("PARTUUID={uuid}"));
            let mode = if machine.drives[0].read_only { "ro" } else { "rw" };
            // What follows " -- " is for init.
            let end = source.command_line.find(" -- ").unwrap_or(source.command_line.len());
            source.command_line.insert_str(end, &format!(" root={device} {mode}"));
        }
        Ok((machine, source, self.vsock_path.clone()))
    }

    pub fn change(&mut self, change: impl FnOnce(&mut MachineConfig)) -> Result<()> {
        let mut machine = self.machine.clone();
        change(&mut machine);
        machine.check()?;
        self.machine = machine;
        self.touched = true;
        Ok(())
    }
}

fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| bad_request(format_args!("the field {field} is missing")))
}
