//! From the requests about sandboxes and snapshots to the library's options.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{
    CheckpointRequest, CreateRequest, Env, ErrorKind, Fork, ForkRequest, ImportRequest, Labels,
    Network, NetworkRequest, Result, Rollback, RollbackRequest, SandboxInfo, bad_request,
};
use coppice_vmm::{
    AutoSuspend, CheckpointOptions, Image, Import, NetworkPolicy, Options, RollbackOptions,
    Sandbox, Tags, Tenant,
};

pub fn create(tenant: &Tenant, request: CreateRequest) -> Result<SandboxInfo> {
    let CreateRequest { image, snapshot, vcpus, memory_mib, disk_mib, .. } = request;
    let mut options = Options::default();
    options.tags = tags(request.name, request.labels, request.ttl_ms);
    options.suspended = request.suspended.unwrap_or_default();
    options.auto_suspend = auto_suspend(request.suspend_when_busy);
    options.env = Some(Arc::new(variables(request.env)));
    options.cwd = request.cwd.map(Into::into);
    options.on_expiry = request.on_expiry.unwrap_or_default();
    options.lease = request.lease;
    options.network = request.network.map(policy).transpose()?;
    options.volumes = request.volumes.unwrap_or_default();
    options.mounts = request.mounts.unwrap_or_default();
    options.secrets = request.secrets.unwrap_or_default().into();
    options.vsock_path = request.vsock_path;
    options.frozen = request.frozen.unwrap_or_default();
    options.ephemeral = request.ephemeral.unwrap_or_default();
    options.taps = request.taps.unwrap_or_default();
    let sandbox = match snapshot {
        Some(_) if image.is_some() => Err(bad_request("give an image or a snapshot, not both")),
        Some(_) if vcpus.is_some() || memory_mib.or(disk_mib).is_some() => Err(bad_request(
            "a snapshot keeps its machine, so vcpus, memory_mib and disk_mib go only with an image",
        )),
        Some(snapshot) => tenant.create_at(&snapshot, options),
        None => {
            let mut image = Image::named(image.unwrap_or_else(|| "default".into()));
            image.vcpus = vcpus;
            image.memory_mib = memory_mib;
            image.disk_mib = disk_mib;
            tenant.create(&image, options)
        }
    };
    sandbox?.info()
}

pub fn checkpoint_options(request: CheckpointRequest) -> CheckpointOptions {
    let mut tags = tags(request.name, request.labels, request.ttl_ms);
    tags.lease = request.lease;
    CheckpointOptions { tags, aside: request.aside.unwrap_or_default() }
}

pub fn rollback(sandbox: &Sandbox, request: RollbackRequest) -> Result<Rollback> {
    let snapshot = request.snapshot.as_deref();
    sandbox.rollback(RollbackOptions { snapshot, aside: request.aside.unwrap_or_default() })
}

pub fn fork(sandbox: &Sandbox, request: ForkRequest) -> Result<Fork> {
    let paths_given = request.vsock_paths.as_ref().map(Vec::len);
    let taps_given = request.taps.as_ref().map(Vec::len);
    let count = request.count.or(paths_given).or(taps_given).unwrap_or(1);
    if request.name.is_some() && count > 1 {
        return Err(bad_request("a name goes only with a count of 1"));
    }
    if paths_given.is_some_and(|given| given != count) {
        let why = format_args!("vsock_paths needs one path for each of the {count} children");
        return Err(bad_request(why));
    }
    if taps_given.is_some_and(|given| given != count) {
        let why = format_args!("taps needs one entry for each of the {count} children");
        return Err(bad_request(why));
    }
    let mut shared = Options::default();
    shared.tags = tags(request.name, request.labels, request.ttl_ms);
    shared.suspended = request.suspended.unwrap_or_default();
    shared.auto_suspend = auto_suspend(request.suspend_when_busy);
    shared.ephemeral = request.ephemeral.unwrap_or_default();
    shared.on_expiry = request.on_expiry.unwrap_or_default();
    shared.lease = request.lease;
    let mut paths = request.vsock_paths.into_iter().flatten();
    let mut taps = request.taps.into_iter().flatten();
    let children = std::iter::repeat_n(shared, count).map(|mut options| {
        options.vsock_path = paths.next().flatten();
        options.taps = taps.next().flatten().unwrap_or_default();
        options
    });
    let fork = sandbox.fork_with(children)?;
    Ok(Fork {
        snapshot: fork.snapshot,
        sandboxes: fork.sandboxes.iter().map(Sandbox::id).collect(),
    })
}

pub fn set_network(sandbox: &Sandbox, request: NetworkRequest) -> Result<SandboxInfo> {
    let policy = policy(request.network)?;
    match request.add {
        Some(true) => sandbox.add_network(&policy)?,
        _ => sandbox.set_network(policy)?,
    }
    sandbox.info()
}

pub fn import(request: ImportRequest) -> Import {
    let mut import = Import::default();
    import.layers = request.layers;
    import.id = request.id;
    import.tags = tags(request.name, request.labels, request.ttl_ms);
    import.bases = request.bases.unwrap_or_default();
    import
}

/// Those that have a value.
pub fn variables(env: Option<Env>) -> BTreeMap<String, String> {
    env.into_iter().flatten().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn tags(name: Option<String>, labels: Option<Labels>, ttl_ms: Option<u64>) -> Tags {
    let mut tags = Tags::default();
    tags.name = name;
    tags.labels = labels.unwrap_or_default();
    tags.ttl = ttl_ms.map(Duration::from_millis);
    tags
}

fn auto_suspend(when_busy: Option<bool>) -> AutoSuspend {
    if when_busy == Some(true) { AutoSuspend::EvenWhenBusy } else { AutoSuspend::default() }
}

fn policy(network: Network) -> Result<NetworkPolicy> {
    network.try_into().map_err(|error| ErrorKind::BadRequest.caused_by(error).context("network"))
}
