//! What several topics need.

use std::fs;
use std::path::{Path, PathBuf};

pub use coppice_tests::*;

pub const MIB: u64 = 1 << 20;
/// Pages in a layer that is read whole, and in one that is paged in.
pub const SMALL: u64 = 100;
pub const LARGE: u64 = 3000;
/// The most bytes that a page takes in a layer after a [`change`], which makes an eighth of it random.
pub const STORED_PAGE: u64 = 1024;
pub const FAULTS: &str = r#"coppice_lazy_pages_total{cause="fault"}"#;
pub const PREFETCHES: &str = r#"coppice_lazy_pages_total{cause="prefetch"}"#;

/// A monitor with no store, whose default image is the probe with the drive `drive.img`.
///
/// Its RAM is small, since [`contents`] takes a fault for each page.
pub fn with_drive() -> Builder {
    let builder = Vmm::probe();
    let rootfs = builder.folder().join("drive.img");
    write_drive(&rootfs, 1);
    let kernel = binary("coppice-probe");
    builder.image("default", json!({"kernel": kernel, "rootfs": rootfs, "memory_mib": 16}))
}

/// A drive of 64 MiB, nearly all a hole.
pub fn write_drive(path: &Path, seed: u64) {
    let mut rng = Rng(seed);
    fs::write(path, (0..8192).map(|_| rng.below(256) as u8).collect::<Vec<_>>()).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_len(64 * MIB).unwrap();
}

/// [`with_drive`], and a store in the folder `store`.
pub fn with_store() -> Builder {
    add_store(with_drive())
}

pub fn add_store(builder: Builder) -> Builder {
    let store = builder.folder().join("store");
    builder.path_flag("--store", store)
}

/// A digest of every word of RAM, a register, and a sector each of the overlay and the base image.
#[track_caller]
pub fn contents(sandbox: &Sandbox) -> String {
    sandbox.run("sum; vector; read 0; read 9")
}

/// Changes each of the things that [`contents`] covers.
#[track_caller]
pub fn change(sandbox: &Sandbox, pages: u64, value: u64) {
    sandbox.run(&format!("dirty {pages} {value} {value}; vector {value}; write 0 {value}"));
}

/// Makes a sandbox's first request after a crash. Returns whether it says that it has lost something.
#[track_caller]
pub fn reports_loss(sandbox: &Sandbox) -> bool {
    let reply = sandbox.try_post("exec", json!({"command": "echo"}));
    reply.map_err(|error| assert_eq!(error.code(), Some("state_lost"), "{error}")).is_err()
}

/// A snapshot, and what the guest held when it was taken.
#[derive(Clone, Debug)]
pub struct Saved {
    pub id: String,
    pub contents: String,
}

impl Saved {
    /// Takes a named checkpoint.
    #[track_caller]
    pub fn new(sandbox: &Sandbox, name: &str) -> Self {
        Self { contents: contents(sandbox), id: sandbox.checkpoint_with(json!({"name": name})).id }
    }

    /// Takes a checkpoint that has no name, and so is only in memory.
    #[track_caller]
    pub fn unnamed(sandbox: &Sandbox) -> Self {
        Self { contents: contents(sandbox), id: sandbox.checkpoint().id }
    }

    /// Makes a [`change`], and a durable snapshot of it that is named after `value`.
    #[track_caller]
    pub fn persisted(sandbox: &Sandbox, pages: u64, value: u64) -> Self {
        change(sandbox, pages, value);
        let saved = Self::new(sandbox, &format!("saved-{value}"));
        assert_eq!(sandbox.vmm.get(&saved.route())["durable"], true);
        saved
    }

    pub fn route(&self) -> String {
        format!("/v1/snapshots/{}", self.id)
    }

    pub fn persist(&self, vmm: &Vmm) -> Result<Value, Error> {
        vmm.try_request("POST", &format!("{}/persist", self.route()), json!({}))
    }

    pub fn try_open<'a>(&self, vmm: &'a Vmm) -> Result<Sandbox<'a>, Error> {
        vmm.try_create(json!({"snapshot": self.id}))
    }

    #[track_caller]
    pub fn open<'a>(&self, vmm: &'a Vmm) -> Sandbox<'a> {
        self.try_open(vmm).unwrap()
    }

    /// Asserts that a sandbox of it holds what the guest did.
    #[track_caller]
    pub fn check(&self, vmm: &Vmm) {
        let sandbox = self.open(vmm);
        assert_eq!(contents(&sandbox), self.contents, "in {}", self.id);
        sandbox.delete();
    }

    /// The file of its own layer, in the store of [`with_store`].
    #[track_caller]
    pub fn layer(&self, vmm: &Vmm) -> PathBuf {
        let listing = vmm.get(&format!("{}/layers", self.route()));
        let top = listing["layers"].as_array().unwrap().last().unwrap();
        vmm.folder().join("store/layers").join(text(&top["id"]))
    }
}

/// What a folder holds, sorted. One that is missing holds nothing.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// Puts a new file in the place of one that may be read-only.
pub fn replace(path: &Path, bytes: &[u8]) {
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
}

pub fn flipped(bytes: &[u8], position: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[position] ^= 1 << (position % 8);
    bytes
}

#[track_caller]
pub fn assert_names<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let error = result.expect_err("the request should have been refused");
    assert!(
        error.code().is_some() && error.to_string().contains(cause),
        "no {cause:?} in {error:?}"
    );
}

/// A user of `vmm`, with no cache or credentials but their own.
pub fn user_of(vmm: &Vmm) -> User {
    let user = User::of(vmm);
    let home = user.home.clone();
    user.with("COPPICE_CACHE", home.join("cache")).with("DOCKER_CONFIG", home)
}

/// Boots the probe as `default`, through Firecracker's routes.
pub fn boot_default(vmm: &Vmm) -> Sandbox<'_> {
    vmm.put(
        "/machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 32, "track_dirty_pages": true}),
    );
    vmm.put("/boot-source", json!({"kernel_image_path": binary("coppice-probe")}));
    vmm.put("/vsock", json!({"guest_cid": 3, "uds_path": "vsock.sock"}));
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    wait_until("the probe to boot", || vmm.serial().contains("probe ready"));
    vmm.sandbox("default")
}

/// Saves `default` as `memory`, and as the file `state` beside it. `kind` is `Full` or `Diff`.
#[track_caller]
pub fn save_default(vmm: &Vmm, kind: &str, memory: &Path) {
    let state = memory.with_file_name("state");
    vmm.request("PATCH", "/vm", json!({"state": "Paused"}));
    let body = json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory});
    vmm.put("/snapshot/create", body);
    vmm.request("PATCH", "/vm", json!({"state": "Resumed"}));
}

/// Loads the file `state` beside `path`, with memory from a `File` or a `Uffd` handler there.
pub fn load_default<'a>(vmm: &'a Vmm, backend: &str, path: &Path) -> Result<Sandbox<'a>, Error> {
    let body = json!({
        "snapshot_path": path.with_file_name("state"),
        "mem_backend": {"backend_type": backend, "backend_path": path},
        "track_dirty_pages": true,
        "resume_vm": true,
    });
    vmm.try_request("PUT", "/snapshot/load", body).map(|_| vmm.sandbox("default"))
}
