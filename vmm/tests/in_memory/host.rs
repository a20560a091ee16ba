//! A folder with an image and a store, and the tenants that use it in turn.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_vmm::{Call, Config, Image, Options, Sandbox, Tenant};
use tempfile::TempDir;

use crate::guest::Contents;
use crate::vm::InMemory;

pub struct Host {
    pub config: Config,
    pub hypervisor: Arc<InMemory>,
    folder: TempDir,
}

impl Host {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let image = r#"{"kernel": "kernel", "memory_mib": 64}"#;
        fs::write(folder.path().join("default.json"), image).unwrap();
        fs::write(folder.path().join("kernel"), "never read").unwrap();
        let mut config = Config::default();
        config.images = folder.path().into();
        config.golden = folder.path().join("golden");
        config.store = Some(folder.path().join("store"));
        config.lazy_loading = false;
        config.time_scale = 1;
        Self { config, hypervisor: Arc::default(), folder }
    }

    /// The same image and golden snapshot, with an empty store.
    pub fn empty_store(&mut self) {
        self.config.store = Some(TempDir::new_in(&self.folder).unwrap().keep());
        self.hypervisor = Arc::default();
    }

    /// The names in one of the store's folders.
    pub fn stored(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.config.store.as_ref().unwrap().join(folder)).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// The last tenant's threads may hold the store for a moment after it is dropped.
    pub fn open(&self) -> Tenant {
        eventually(|| Tenant::with_hypervisor(self.config.clone(), self.hypervisor.clone()))
    }
}

pub fn create(tenant: &Tenant) -> coppice_api::Result<Sandbox> {
    tenant.create(&Image::named("default"), Options::default())
}

pub fn run(sandbox: &Sandbox, command: &str) -> Vec<u8> {
    let outcome = sandbox.exec(&Call::shell(command)).unwrap();
    assert!(outcome.success(), "{outcome:?}");
    outcome.stdout
}

pub fn read(sandbox: &Sandbox) -> Contents {
    run(sandbox, "read").try_into().unwrap()
}

pub fn metric(tenant: &Tenant, series: &str) -> u64 {
    let text = tenant.metrics();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

pub fn eventually<T, E: std::fmt::Debug>(mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "{error:?}"),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
