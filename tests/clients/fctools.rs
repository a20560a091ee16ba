//! The `fctools` crate, as published, takes the probe through its whole life.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_client::Client;
use fctools::extension::metrics::Metrics;
use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::*;
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::PrepareVmFromSnapshotOptions;
use fctools::vm::{Vm, VmState};
use fctools::vmm::arguments::jailer::JailerArguments;
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments, VmmLogLevel};
use fctools::vmm::executor::VmmExecutor;
use fctools::vmm::executor::jailed::{FlatVirtualPathResolver, JailedVmmExecutor};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::id::VmmId;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, ResourceType};
use serde_json::json;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(120);
const NOBODY: VmmOwnershipModel = VmmOwnershipModel::Downgraded { uid: 65534, gid: 65534 };

type Resources = ResourceSystem<DirectProcessSpawner, TokioRuntime>;
type AnyVm<E> = Vm<E, DirectProcessSpawner, TokioRuntime>;

struct Scenario<'a> {
    /// For the test's own files.
    folder: &'a Path,
    /// Where the monitor's files are, as it sees them.
    inside: &'a Path,
    owner: VmmOwnershipModel,
    init_method: InitMethod,
    last_stop: VmShutdownMethod,
}

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn arguments(inside: &Path, name: &str) -> VmmArguments {
    let socket = VmmApiSocket::Enabled(inside.join(format!("{name}.sock")));
    VmmArguments::new(socket)
        .log_level(VmmLogLevel::Info)
        .show_log_level()
        .api_max_payload_bytes(9999)
}

/// Ends the monitor if an assertion fails.
struct Running<E: VmmExecutor>(AnyVm<E>, PathBuf);

impl<E: VmmExecutor> Running<E> {
    async fn start(vm: AnyVm<E>, socket: PathBuf) -> Self {
        let socket = vm.resolve_effective_path(socket);
        let mut running = Self(vm, socket);
        running.0.start(PATIENCE).await.unwrap();
        running
    }

    fn ask_guest(&self, command: &str) -> String {
        let mut client = Client::connect(&self.1).unwrap();
        let body = json!({"command": command});
        let reply = client.request("POST", "/v1/sandboxes/default/exec", Some(&body)).unwrap();
        assert_eq!(reply["exit_code"], 0, "{reply}");
        reply["stdout"].as_str().unwrap().into()
    }

    async fn stop(&mut self, method: VmShutdownMethod) {
        let graceful = matches!(method, VmShutdownMethod::WriteToSerial(_));
        let action = VmShutdownAction { method, timeout: Some(PATIENCE), graceful };
        assert_eq!(self.0.shutdown([action]).await.unwrap().is_fully_graceful(), graceful);
    }
}

impl<E: VmmExecutor> Drop for Running<E> {
    fn drop(&mut self) {
        if let Ok(mut client) = Client::connect(&self.1) {
            let _ = client.request("POST", "/v1/shutdown", None);
        }
    }
}

impl Scenario<'_> {
    fn machine(&self, resources: &mut Resources) -> VmConfigurationData {
        let kernel = self.folder.join("kernel");
        let drive = self.folder.join("drive.img");
        fs::copy(in_checkout("target/release/coppice-probe"), &kernel).unwrap();
        fs::write(&drive, [0; 4096]).unwrap();
        let mut add = |path: PathBuf, kind| resources.create_resource(path, kind).unwrap();
        let copied = ResourceType::Moved(MovedResourceType::Copied);
        let created = ResourceType::Created(CreatedResourceType::File);
        VmConfigurationData {
            boot_source: BootSource {
                kernel_image: add(kernel, copied),
                boot_args: None,
                initrd: None,
            },
            drives: vec![Drive {
                drive_id: "root".into(),
                is_root_device: true,
                cache_type: Some(DriveCacheType::Unsafe),
                partuuid: None,
                is_read_only: Some(false),
                block: Some(add(drive, copied)),
                rate_limiter: None,
                io_engine: Some(DriveIoEngine::Sync),
                socket: None,
            }],
            machine_configuration: MachineConfiguration {
                vcpu_count: 1,
                mem_size_mib: 32,
                smt: Some(false),
                track_dirty_pages: Some(true),
                huge_pages: Some(HugePages::None),
            },
            vsock_device: Some(VsockDevice {
                guest_cid: 3,
                uds: add(self.inside.join("vsock.sock"), ResourceType::Produced),
            }),
            logger_system: Some(LoggerSystem {
                logs: Some(add(self.inside.join("log"), created)),
                level: Some(VmmLogLevel::Debug),
                show_level: None,
                show_log_origin: Some(true),
                module: None,
            }),
            metrics_system: Some(MetricsSystem {
                metrics: add(self.inside.join("metrics"), created),
            }),
            entropy_device: Some(EntropyDevice { rate_limiter: None }),
            pmem_devices: Vec::new(),
            network_interfaces: Vec::new(),
            cpu_template: None,
            balloon_device: None,
            memory_hotplug_configuration: None,
            mmds_configuration: None,
        }
    }

    async fn live<E: VmmExecutor>(self, executor: impl Fn(&str) -> E) {
        let mut resources = Resources::new(DirectProcessSpawner, TokioRuntime, self.owner);
        let data = self.machine(&mut resources);
        let configuration = VmConfiguration::New { init_method: self.init_method, data };
        let monitor = in_checkout("target/release/coppice-vmm");
        let jailer = in_checkout("tools/jailer");
        let installation = VmmInstallation::new(monitor, jailer, PathBuf::new());
        let vm =
            Vm::prepare(executor("first"), resources, installation, configuration).await.unwrap();
        let mut first = Running::start(vm, self.inside.join("first.sock")).await;

        assert_eq!(first.0.get_machine_configuration().await.unwrap().mem_size_mib, 32);
        assert!(first.0.get_firecracker_version().await.unwrap().starts_with("1."));
        first.ask_guest("dirty 500 1 7; write 1 42");
        let expected = first.ask_guest("sum; read 1");
        first.0.pause().await.unwrap();
        assert!(first.0.get_info().await.unwrap().is_paused);
        let mut produced = |name| {
            let resources = first.0.get_resource_system_mut();
            resources.create_resource(self.inside.join(name), ResourceType::Produced).unwrap()
        };
        let snapshot = produced("state");
        let mem_file = produced("memory");
        let request =
            CreateSnapshot { snapshot_type: Some(SnapshotType::Full), snapshot, mem_file };
        let snapshot = first.0.create_snapshot(request).await.unwrap();
        first.0.resume().await.unwrap();
        first.ask_guest("dirty 500 2 8");

        first.0.flush_metrics().await.unwrap();
        let lines = fs::read_to_string(first.0.resolve_effective_path(self.inside.join("metrics")))
            .unwrap();
        let metrics: Metrics = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
        assert!(metrics.latencies_us.full_create_snapshot > 0);
        assert_eq!(metrics.block.write_bytes, 512);
        first.stop(VmShutdownMethod::Kill).await;
        fs::remove_file(first.0.resolve_effective_path(self.inside.join("vsock.sock"))).unwrap();

        let options = PrepareVmFromSnapshotOptions {
            executor: executor("second"),
            process_spawner: DirectProcessSpawner,
            runtime: TokioRuntime,
            moved_resource_type: MovedResourceType::Copied,
            ownership_model: self.owner,
            track_dirty_pages: Some(false),
            resume_vm: Some(true),
            network_overrides: Vec::new(),
        };
        let vm = snapshot.prepare_vm(&mut first.0, options).await.unwrap();
        let mut second = Running::start(vm, self.inside.join("second.sock")).await;
        assert_eq!(second.0.get_state(), VmState::Running);
        assert_eq!(second.ask_guest("sum; read 1"), expected);
        second.stop(self.last_stop).await;
        second.0.cleanup().await.unwrap();
    }

    fn run<E: VmmExecutor>(self, executor: impl Fn(&str) -> E) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(self.live(executor));
    }
}

fn reboot() -> VmShutdownMethod {
    VmShutdownMethod::WriteToSerial(b"reset\n".into())
}

fn directly(init_method: impl Fn(&Path) -> InitMethod) {
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    let owner = VmmOwnershipModel::Shared;
    Scenario {
        folder,
        inside: folder,
        owner,
        init_method: init_method(folder),
        last_stop: reboot(),
    }
    .run(|name| UnrestrictedVmmExecutor::new(arguments(folder, name)));
}

fn jailed(last_stop: VmShutdownMethod, extend: impl Fn(JailerArguments) -> JailerArguments) {
    let folder = TempDir::new_in("/var/tmp").unwrap();
    let folder = folder.path();
    let inside = Path::new("/");
    Scenario { folder, inside, owner: NOBODY, init_method: InitMethod::ViaApiCalls, last_stop }
        .run(|name| {
            let jail = JailerArguments::new(VmmId::new(name).unwrap()).chroot_base_dir(folder);
            JailedVmmExecutor::new(arguments(inside, name), extend(jail), FlatVirtualPathResolver)
        });
}

#[test]
fn fctools_boots_saves_restores_and_stops_a_vm_by_requests() {
    directly(|_| InitMethod::ViaApiCalls);
}

#[test]
fn fctools_does_so_from_a_config_file() {
    directly(|folder| InitMethod::ViaJsonConfiguration(folder.join("vm.json")));
}

#[test]
fn fctools_does_so_through_the_jailer() {
    jailed(reboot(), |jail| jail.max_fd_limit(1024));
}

#[test]
fn fctools_does_so_through_a_jailer_that_leaves_it_only_a_pid_file() {
    jailed(VmShutdownMethod::PauseThenKill, |jail| jail.daemonize().exec_in_new_pid_ns());
}
