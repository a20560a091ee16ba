//! What a machine is made of. Which devices it has is fixed at boot, for all that descends from it.

use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;

use coppice_api::{Error, ErrorKind, Result, SandboxId};
use coppice_devices::layout::MAX_VIRTIO;
use coppice_devices::{BalloonConfig, DeviceId, Limited, MmdsConfig, RateLimit};
use coppice_snapshot::Base;
use serde::{Deserialize, Serialize};

use crate::arch::CpuTemplate;
use crate::defaults::Defaults;

const MAX_VCPUS: u32 = 32;
const MEMORY_MIB: std::ops::RangeInclusive<u64> = 2..=1 << 20;
/// The least that IPv4 works with.
const MIN_MTU: u16 = 68;
const MAX_DRIVES: usize = MAX_VIRTIO - 2;
/// The most of an image that a guest reads in place. With this, 36 bits of address still do.
pub const MAX_SHARED_BYTES: u64 = 32 << 30;

/// The hardware of a machine to boot. It has up to 18 virtio devices in all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineConfig {
    /// From 1 to 32.
    pub vcpus: u32,
    /// From 2 MiB to 1 TiB.
    pub memory_mib: u64,
    /// Up to 16, in the order in which the guest finds them.
    pub drives: Vec<DriveConfig>,
    /// The guest's address, if it has a vsock device. Calls need one.
    pub vsock_cid: Option<u32>,
    /// Whether it has a virtio entropy device.
    pub rng: bool,
    /// How fast that may work.
    #[serde(default)]
    pub rng_limit: RateLimit,
    /// Its network interfaces, in the order in which the guest finds them.
    #[serde(default)]
    pub interfaces: Vec<InterfaceConfig>,
    /// Its memory balloon.
    #[serde(default)]
    pub balloon: Option<BalloonConfig>,
    /// Where its guest can read the tenant's metadata.
    #[serde(default)]
    pub mmds: Option<MmdsConfig>,
    /// Its vCPUs appear as two threads of each core, so there must be one or an even number.
    #[serde(default)]
    pub smt: bool,
    /// Masks over the host's CPU. Its snapshots need only the features that these leave.
    #[serde(default)]
    pub cpu_template: Option<CpuTemplate>,
    /// From its image. They are here so that every snapshot has them, wherever it goes.
    #[serde(default)]
    pub defaults: Defaults,
    /// How much of the file under its first drive the guest can also read in place, as memory.
    #[serde(default)]
    pub shared_image_bytes: u64,
    /// How many empty block devices follow its drives, for disks that are attached while it runs.
    #[serde(default)]
    pub spare_drives: u8,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            vcpus: 1,
            memory_mib: 128,
            drives: Vec::new(),
            vsock_cid: None,
            rng: false,
            rng_limit: RateLimit::default(),
            interfaces: Vec::new(),
            balloon: None,
            mmds: None,
            smt: false,
            cpu_template: None,
            defaults: Defaults::default(),
            shared_image_bytes: 0,
            spare_drives: 0,
        }
    }
}

/// A virtio block device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DriveConfig {
    /// Its name in errors, and its serial number in the guest.
    pub id: String,
    /// A file or block device.
    pub path: PathBuf,
    /// The guest cannot write it.
    pub read_only: bool,
    /// Writes go to an overlay in the snapshot tree, never to the file. A machine with a writable
    /// drive that lacks this cannot be checkpointed.
    pub copy_on_write: bool,
    /// The guest can ask for writes to be made durable.
    pub flush: bool,
    /// How fast it may work.
    #[serde(default)]
    pub limit: RateLimit,
    /// The path is the socket of a vhost-user backend, which decides all the rest. It shares the
    /// guest's RAM, so the machine can have no snapshot of any kind.
    #[serde(default)]
    pub vhost_user: bool,
    /// The size that the guest sees, with zeros after the file. Only an image's root disk has one.
    #[serde(default)]
    pub grown_mib: Option<u64>,
    /// What it is a writable copy of.
    #[serde(default)]
    pub volume: Option<VolumeCopy>,
}

/// A volume as it was given to one writer. That one's forks have this too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeCopy {
    /// The volume.
    pub name: String,
    /// The only sandbox from which it is saved.
    pub writer: SandboxId,
}

/// A virtio network device. Its TAP belongs to the sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InterfaceConfig {
    /// Its name on the host's side.
    pub id: String,
    /// Its address. Without one the guest makes one up.
    pub mac: Option<[u8; 6]>,
    /// The MTU that the guest is advised to use.
    pub mtu: Option<u16>,
    /// The limit on frames to the guest.
    pub receive_limit: RateLimit,
    /// The limit on frames from the guest.
    pub transmit_limit: RateLimit,
    /// It takes no TAP, and leads wherever the sandbox's network policy allows. Every image's
    /// machine has one such.
    #[serde(default)]
    pub uplink: bool,
}

impl InterfaceConfig {
    /// The interface that every image's machine has.
    pub fn uplink() -> Self {
        let mac = Some(coppice_uplink::MAC);
        let mtu = Some(coppice_uplink::MTU);
        Self { id: "uplink".into(), mac, mtu, uplink: true, ..Self::default() }
    }
}

impl DriveConfig {
    pub(crate) fn writes_through(&self) -> bool {
        !self.read_only && !self.copy_on_write
    }

    /// Its file, and the size of that.
    pub fn open_file(&self) -> Result<(File, u64)> {
        Base::open_seekable(&self.path, self.writes_through())
            .map_err(|error| Error::from(error).context(format_args!("drive {:?}", self.id)))
    }
}

impl MachineConfig {
    /// Fails if no such machine can be built. Booting checks this too.
    pub fn check(&self) -> Result<()> {
        self.check_description()?;
        self.own_drives().try_for_each(|drive| drive.open_file().map(drop))
    }

    pub(crate) fn check_description(&self) -> Result<()> {
        let refuse = |why: String| Err(ErrorKind::BadRequest.because(why));
        let Self { vcpus, memory_mib, drives, vsock_cid, interfaces, .. } = self;
        if !(1..=MAX_VCPUS).contains(vcpus) {
            return refuse(format!("a machine has 1 to {MAX_VCPUS} vCPUs, not {vcpus}"));
        }
        if self.smt && *vcpus > 1 && vcpus % 2 == 1 {
            return refuse(format!("with smt a machine has 1 vCPU or an even number, not {vcpus}"));
        }
        if !MEMORY_MIB.contains(memory_mib) {
            let (least, most) = MEMORY_MIB.into_inner();
            return refuse(format!(
                "a machine has {least} to {most} MiB of memory, not {memory_mib}"
            ));
        }
        if let Some(cid @ (0..=2 | u32::MAX)) = vsock_cid {
            return refuse(format!("the vsock CID {cid} is reserved; a guest's is 3 or more"));
        }
        if drives.len() > MAX_DRIVES {
            return refuse(format!("a machine has at most {MAX_DRIVES} drives"));
        }
        let mut ids = HashSet::new();
        for drive in drives {
            if !ids.insert(&drive.id) {
                return refuse(format!("two drives are called {:?}", drive.id));
            }
            if drive.vhost_user && (drive.copy_on_write || drive.limit != RateLimit::default()) {
                return refuse(format!(
                    "the vhost-user drive {:?} cannot be copy-on-write, or have a rate limit",
                    drive.id
                ));
            }
        }
        let has_image = drives.first().is_some_and(|drive| drive.copy_on_write);
        if self.shared_image_bytes > if has_image { MAX_SHARED_BYTES } else { 0 } {
            return refuse(format!(
                "a machine shares at most {} GiB, of a first drive that is copy-on-write",
                MAX_SHARED_BYTES >> 30
            ));
        }
        if self.virtio_devices() > MAX_VIRTIO {
            return refuse(format!("a machine has at most {MAX_VIRTIO} virtio devices"));
        }
        let mut ids = HashSet::new();
        let mut macs = HashSet::new();
        for InterfaceConfig { id, mac, mtu, .. } in interfaces {
            if !ids.insert(id) {
                return refuse(format!("two network interfaces are called {id:?}"));
            }
            if mac.is_some_and(|mac| !macs.insert(mac)) {
                return refuse(format!("the network interface {id:?} has another's MAC address"));
            }
            if mtu.is_some_and(|mtu| mtu < MIN_MTU) {
                return refuse(format!("the network interface {id:?} has an MTU under {MIN_MTU}"));
            }
        }
        if let Some(MmdsConfig { interfaces, address, .. }) = &self.mmds {
            if let Some(id) = interfaces.iter().find(|id| !ids.contains(id)) {
                return refuse(format!(
                    "there is no network interface {id:?} to serve metadata on"
                ));
            }
            if !address.is_link_local() {
                return refuse(format!("the metadata's address {address} is not link-local"));
            }
        }
        self.check_balloon()
    }

    /// One of its rate limits. Fails if it has no such device.
    pub fn limit(&mut self, limited: &Limited) -> Result<&mut RateLimit> {
        match limited {
            Limited::Drive(id) => Ok(&mut self.drive(id)?.limit),
            Limited::Receive(id) => Ok(&mut self.interface(id)?.receive_limit),
            Limited::Transmit(id) => Ok(&mut self.interface(id)?.transmit_limit),
            Limited::Entropy if self.rng => Ok(&mut self.rng_limit),
            _ => Err(missing(DeviceId::Entropy)),
        }
    }

    /// One of the drives that we serve ourselves.
    pub fn drive(&mut self, id: &str) -> Result<&mut DriveConfig> {
        match self.drives.iter_mut().find(|drive| drive.id == id) {
            Some(drive) if drive.vhost_user => Err(ErrorKind::BadRequest
                .because(format_args!("the drive {id:?} is up to its vhost-user backend"))),
            drive => drive.ok_or_else(|| missing(DeviceId::Drive(id.into()))),
        }
    }

    /// The ids of its spare drives, which they keep when they get a disk.
    pub fn spare_drive_ids(&self) -> impl Iterator<Item = String> + use<> {
        let indexes = (self.drives.len()..).take(self.spare_drives.into());
        indexes.map(|index| format!("data{index}"))
    }

    /// Makes its first spare drive a copy-on-write drive over a file.
    pub fn attach_drive(
        &mut self,
        path: PathBuf,
        volume: Option<VolumeCopy>,
    ) -> Result<&DriveConfig> {
        let id = self.spare_drive_ids().next();
        let id = id.ok_or_else(|| ErrorKind::BadRequest.because("it has no spare drive"))?;
        self.spare_drives -= 1;
        let drive = DriveConfig { id, path, copy_on_write: true, volume, ..DriveConfig::default() };
        Ok(self.drives.push_mut(drive))
    }

    fn interface(&mut self, id: &str) -> Result<&mut InterfaceConfig> {
        let interface = self.interfaces.iter_mut().find(|interface| interface.id == id);
        interface.ok_or_else(|| missing(DeviceId::Interface(id.into())))
    }

    /// The size of its root disk, if its image or its creator chose one.
    pub fn disk_mib(&self) -> Option<u64> {
        self.drives.first()?.grown_mib
    }

    /// The drives that we serve ourselves.
    pub fn own_drives(&self) -> impl Iterator<Item = &DriveConfig> {
        self.drives.iter().filter(|drive| !drive.vhost_user)
    }

    /// Each of its rate limits.
    pub fn limits(&self) -> impl Iterator<Item = (Limited, RateLimit)> {
        let drives =
            self.drives.iter().map(|drive| (Limited::Drive(drive.id.clone()), drive.limit));
        let interfaces = self.interfaces.iter().flat_map(|interface| {
            [
                (Limited::Receive(interface.id.clone()), interface.receive_limit),
                (Limited::Transmit(interface.id.clone()), interface.transmit_limit),
            ]
        });
        drives.chain(interfaces).chain(self.rng.then_some((Limited::Entropy, self.rng_limit)))
    }

    /// Whether any device has a rate limit.
    pub fn has_limits(&self) -> bool {
        self.limits().any(|(_, limit)| limit != RateLimit::default())
    }

    /// Fails if its balloon is larger than its memory.
    pub fn check_balloon(&self) -> Result<()> {
        match self.balloon.map(|balloon| u64::from(balloon.target_mib)) {
            Some(mib) if mib > self.memory_mib => Err(ErrorKind::BadRequest.because(format_args!(
                "a balloon of {mib} MiB does not fit in {} MiB of memory",
                self.memory_mib
            ))),
            _ => Ok(()),
        }
    }

    /// Whether it has this device.
    pub fn has(&self, device: &DeviceId) -> bool {
        match device {
            DeviceId::Drive(id) => self.drives.iter().any(|drive| drive.id == *id),
            DeviceId::Interface(id) => self.interfaces.iter().any(|interface| interface.id == *id),
            DeviceId::Vsock => self.vsock_cid.is_some(),
            DeviceId::Entropy => self.rng,
            DeviceId::Balloon => self.balloon.is_some(),
            _ => false,
        }
    }

    /// How many virtio devices it has.
    pub fn virtio_devices(&self) -> usize {
        let single = [self.vsock_cid.is_some(), self.rng, self.balloon.is_some()];
        let drives = self.drives.len() + usize::from(self.spare_drives);
        drives + self.interfaces.len() + single.into_iter().filter(|&has| has).count()
    }
}

fn missing(device: DeviceId) -> Error {
    ErrorKind::NotFound.because(coppice_devices::Error::Missing(device))
}
