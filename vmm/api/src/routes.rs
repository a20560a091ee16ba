//! Every route under `/v1`. Each row gives the client a typed [`Route`], the server an
//! [`Operation`] that it must handle, and `docs/openapi.yaml` an entry.

use std::fmt::Display;
use std::iter::Copied;
use std::marker::PhantomData;
use std::slice;
use std::sync::LazyLock;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::bundles::*;
use crate::calls::*;
use crate::cells::*;
use crate::files::*;
use crate::processes::*;
use crate::query::*;
use crate::sandboxes::*;
use crate::secrets::*;
use crate::snapshots::*;
use crate::store::*;
use crate::tools::*;
use crate::volumes::*;

/// A route with `N` parameters in its path, and the types of its bodies. `()` is no body.
pub struct Route<const N: usize, Request, Reply> {
    /// Which it is.
    pub operation: Operation,
    bodies: PhantomData<fn(Request) -> Reply>,
}

/// Where to send one request.
pub struct Target<Request, Reply> {
    /// Its HTTP method.
    pub method: &'static str,
    /// Its path and query.
    pub path: String,
    bodies: PhantomData<fn(Request) -> Reply>,
}

/// A body with no fields.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Empty {}

/// A body of any bytes.
#[derive(JsonSchema)]
pub struct Bytes;

/// A body of text.
#[derive(JsonSchema)]
pub struct Text;

/// A reply that has only the [streaming form](crate::frames).
#[derive(JsonSchema)]
pub struct Frames;

/// What documents an operation.
pub struct Description {
    /// The lines of its comment.
    pub lines: &'static [&'static str],
    /// The schema of its query.
    pub query: Option<Schema>,
    /// The schema of its request.
    pub request: Schema,
    /// The schema of its reply.
    pub reply: Schema,
}

macro_rules! routes {
    ($(
        $(#[doc = $line:literal])+
        $constant:ident = $operation:ident: $method:ident $path:literal $(? $query:ty)?,
            $request:ty => $reply:ty;
    )+) => {
        /// What a request asks for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operation {
            $($(#[doc = $line])+ $operation,)+
        }

        $(
            $(#[doc = $line])+
            pub const $constant: Route<{ count_parameters($path) }, $request, $reply> =
                Route { operation: Operation::$operation, bodies: PhantomData };
        )+

        impl Operation {
            /// Every operation.
            pub const ALL: &[Self] = &[$(Self::$operation),+];

            /// Its HTTP method.
            pub fn method(self) -> &'static str {
                match self { $(Self::$operation => stringify!($method),)+ }
            }

            /// Its path, with each parameter's name in braces.
            pub fn template(self) -> &'static str {
                match self { $(Self::$operation => $path,)+ }
            }

            /// Its description, with the schemas that it refers to added to the generators.
            pub fn describe(
                self,
                requests: &mut SchemaGenerator,
                replies: &mut SchemaGenerator,
            ) -> Description {
                match self {
                    $(Self::$operation => Description {
                        lines: &[$($line),+],
                        query: None$(.or(Some(<$query>::json_schema(requests))))?,
                        request: requests.subschema_for::<$request>(),
                        reply: replies.subschema_for::<$reply>(),
                    },)+
                }
            }
        }
    };
}

routes! {
    /// Create a sandbox.
    ///
    /// The first use of an image in a machine shape boots it. Unless it is to be suspended, waits
    /// for a place to run.
    CREATE_SANDBOX = CreateSandbox: POST "/v1/sandboxes",
        CreateRequest => SandboxInfo;
    /// List the sandboxes.
    LIST_SANDBOXES = ListSandboxes: GET "/v1/sandboxes" ? SandboxQuery,
        () => Sandboxes;
    /// Describe a sandbox.
    GET_SANDBOX = GetSandbox: GET "/v1/sandboxes/{id}",
        () => SandboxInfo;
    /// Change a sandbox's labels or lifetime, without waking it.
    UPDATE_SANDBOX = UpdateSandbox: PATCH "/v1/sandboxes/{id}",
        UpdateRequest => SandboxInfo;
    /// End a sandbox and its calls, and free the unnamed snapshots that only it held.
    ///
    /// The volumes that it writes take its copies as their contents, durably.
    DELETE_SANDBOX = DeleteSandbox: DELETE "/v1/sandboxes/{id}",
        () => ();
    /// Run a call.
    ///
    /// Wakes the sandbox. Closing the connection kills the call, and undoes it if it is atomic.
    EXEC = Exec: POST "/v1/sandboxes/{id}/exec",
        ExecRequest => Outcome;
    /// Start a call in the background.
    ///
    /// It cannot be atomic. Its time limit and other limits still hold. A program that cannot be
    /// started is refused.
    START_PROCESS = StartProcess: POST "/v1/sandboxes/{id}/processes",
        ExecRequest => Started;
    /// List background processes, running calls, and calls that left processes behind.
    LIST_PROCESSES = ListProcesses: GET "/v1/sandboxes/{id}/processes",
        () => Processes;
    /// Kill a process and all that it started, and forget it.
    REMOVE_PROCESS = RemoveProcess: DELETE "/v1/sandboxes/{id}/processes/{process}",
        () => ();
    /// Send a signal to a process and all that it started.
    SIGNAL_PROCESS = SignalProcess: POST "/v1/sandboxes/{id}/processes/{process}/signal",
        SignalRequest => ();
    /// Read a process's log and feed its input, until it ends.
    ///
    /// A timeout or a closed connection only lets go of it.
    ATTACH = Attach: POST "/v1/sandboxes/{id}/processes/{process}/attach",
        AttachRequest => Outcome;
    /// Read what a process has written so far, and what rollbacks have undone of that.
    READ_LOGS = ReadLogs: GET "/v1/sandboxes/{id}/processes/{process}/logs" ? LogsQuery,
        () => Logs;
    /// Run a cell in an interpreter that keeps its state.
    ///
    /// Closing the connection interrupts the cell, and undoes it if it is atomic.
    RUN_CODE = RunCode: POST "/v1/sandboxes/{id}/code",
        CodeRequest => CodeOutcome;
    /// Call a tool, on the tier and with the grants that the policy gives it.
    ///
    /// The body is the tool's input as it is, up to 16 MiB. Closing the connection stops the tool,
    /// and undoes it if it is atomic.
    CALL_TOOL = CallTool: POST "/v1/sandboxes/{id}/tools/{name}" ? ToolQuery,
        Bytes => ToolOutcome;
    /// Read a regular file, or any file or folder as a tar archive.
    ///
    /// A reply of over 1 MiB comes in chunks. A failure after that leaves out the last chunk.
    READ_FILE = ReadFile: GET "/v1/sandboxes/{id}/files" ? FileQuery,
        () => Bytes;
    /// Replace a file, or unpack a tar archive in a folder.
    ///
    /// The body has any size, and comes with a Content-Length or in chunks.
    WRITE_FILE = WriteFile: PUT "/v1/sandboxes/{id}/files" ? FileQuery,
        Bytes => ();
    /// Remove a file, a link or a folder.
    REMOVE_FILE = RemoveFile: DELETE "/v1/sandboxes/{id}/files" ? PathQuery,
        () => ();
    /// List what a folder holds.
    LIST_FILES = ListFiles: GET "/v1/sandboxes/{id}/files/list" ? PathQuery,
        () => Files;
    /// Describe a file, a folder, or a link itself.
    STAT_FILE = StatFile: GET "/v1/sandboxes/{id}/files/stat" ? PathQuery,
        () => FileInfo;
    /// Wait until something in the guest listens on a TCP port.
    ///
    /// If the time passes or the process ends first, the error is wrong_state.
    WAIT_FOR_PORT = WaitForPort: POST "/v1/sandboxes/{id}/ports/{port}/wait",
        WaitRequest => ();
    /// Make a TCP connection to the guest's localhost.
    ///
    /// It has only the streaming form, whose stdin and stdout are the connection's bytes.
    CONNECT = Connect: POST "/v1/sandboxes/{id}/ports/{port}",
        Empty => Frames;
    /// Change what a sandbox may reach, and reset the connections that it no longer may have.
    SET_NETWORK = SetNetwork: PUT "/v1/sandboxes/{id}/network",
        NetworkRequest => SandboxInfo;
    /// Free a sandbox from its lease, if it has one.
    DETACH = Detach: DELETE "/v1/sandboxes/{id}/lease",
        () => ();
    /// Take a snapshot and stand on it.
    CHECKPOINT = Checkpoint: POST "/v1/sandboxes/{id}/checkpoint",
        CheckpointRequest => Checkpoint;
    /// Go to a snapshot, interrupting the calls under way.
    ROLLBACK = Rollback: POST "/v1/sandboxes/{id}/rollback",
        RollbackRequest => Rollback;
    /// Go on as another sandbox is now, interrupting the calls under way.
    ///
    /// The sandbox keeps its id, name, settings and ports, and where its rollback goes.
    ADOPT = Adopt: POST "/v1/sandboxes/{id}/adopt",
        AdoptRequest => Moved;
    /// Describe the snapshot that a name means to this sandbox.
    ///
    /// That is its own of that name, or else its nearest ancestor's, or else the only one.
    FIND_SNAPSHOT = FindSnapshot: GET "/v1/sandboxes/{id}/snapshots/{name}",
        () => SnapshotInfo;
    /// Make sandboxes that go on from here.
    ///
    /// Makes all or none. Those for which no place to run is free are born suspended.
    FORK = Fork: POST "/v1/sandboxes/{id}/fork",
        ForkRequest => Fork;
    /// Give the VM back, once the calls under way have ended.
    SUSPEND = Suspend: POST "/v1/sandboxes/{id}/suspend",
        Empty => ();
    /// Compare all RAM and disk with the last capture or restore.
    VERIFY = Verify: POST "/v1/sandboxes/{id}/verify",
        Empty => Verification;
    /// Read the last 64 KiB of the serial console, across rollbacks, as raw bytes.
    CONSOLE = Console: GET "/v1/sandboxes/{id}/console",
        () => Text;
    /// Write a drive, with all that the guest has written to it, to a new file.
    EXPORT_DRIVE = ExportDrive: POST "/v1/sandboxes/{id}/drives/{drive}/export",
        ExportRequest => ();
    /// List the files that differ between two snapshots or sandboxes.
    DIFF = Diff: POST "/v1/diff",
        DiffRequest => Diff;
    /// Give the same as a patch for `git apply`, with paths relative to the folder.
    ///
    /// It is UTF-8. A reply of over 1 MiB comes in chunks. A failure after that leaves out the last chunk.
    PATCH = Patch: POST "/v1/patch",
        DiffRequest => Bytes;
    /// Get this connection's lease, whose sandboxes are deleted when it closes.
    ///
    /// If it is the monitor that ends, the next keeps them for a while, for whoever asks for that lease.
    LEASE = Lease: POST "/v1/leases",
        LeaseRequest => LeaseInfo;
    /// Read the end of the audit log.
    READ_AUDIT = ReadAudit: GET "/v1/audit" ? AuditQuery,
        () => Audit;
    /// List the images.
    LIST_IMAGES = ListImages: GET "/v1/images",
        () => Images;
    /// Create an empty volume.
    CREATE_VOLUME = CreateVolume: POST "/v1/volumes",
        VolumeRequest => VolumeInfo;
    /// List the volumes.
    LIST_VOLUMES = ListVolumes: GET "/v1/volumes",
        () => Volumes;
    /// Describe a volume.
    GET_VOLUME = GetVolume: GET "/v1/volumes/{name}",
        () => VolumeInfo;
    /// Delete a volume that no sandbox holds. Snapshots and forks keep their copies.
    DELETE_VOLUME = DeleteVolume: DELETE "/v1/volumes/{name}",
        () => ();
    /// Create or replace a secret. Its sandboxes' next requests carry the new value.
    SET_SECRET = SetSecret: PUT "/v1/secrets/{name}",
        SecretRequest => SecretInfo;
    /// List the secrets, without their values.
    LIST_SECRETS = ListSecrets: GET "/v1/secrets",
        () => Secrets;
    /// Delete a secret. Its sandboxes' next requests carry only the placeholder.
    DELETE_SECRET = DeleteSecret: DELETE "/v1/secrets/{name}",
        () => ();
    /// List the snapshots.
    LIST_SNAPSHOTS = ListSnapshots: GET "/v1/snapshots",
        () => Snapshots;
    /// Check staged layers, and add their snapshot to the tree, durable.
    IMPORT_SNAPSHOT = ImportSnapshot: POST "/v1/snapshots",
        ImportRequest => SnapshotInfo;
    /// Describe a snapshot.
    GET_SNAPSHOT = GetSnapshot: GET "/v1/snapshots/{id}",
        () => SnapshotInfo;
    /// Delete a snapshot, harming neither its children nor the sandboxes on it.
    DELETE_SNAPSHOT = DeleteSnapshot: DELETE "/v1/snapshots/{id}",
        () => ();
    /// Write a snapshot and its ancestors to the store, so that they would survive power loss.
    PERSIST = Persist: POST "/v1/snapshots/{id}/persist",
        Empty => SnapshotInfo;
    /// List the layers and base images of a durable snapshot.
    LIST_LAYERS = ListLayers: GET "/v1/snapshots/{id}/layers",
        () => Manifest;
    /// Describe a layer of the store.
    GET_LAYER = GetLayer: GET "/v1/layers/{layer}",
        () => LayerInfo;
    /// Read up to 8 MiB of a layer's file, and nothing at its end.
    ///
    /// At offset 0, all of it is checked first.
    READ_LAYER = ReadLayer: GET "/v1/layers/{layer}/{offset}",
        () => Bytes;
    /// Add to a layer's staged copy, at its end or anew at 0.
    STAGE_LAYER = StageLayer: PUT "/v1/layers/{layer}/{offset}",
        Bytes => ();
    /// List the files under the drives of every sandbox and snapshot.
    LIST_BASES = ListBases: GET "/v1/bases",
        () => Bases;
    /// Succeed if the monitor has the disk image with this digest.
    FIND_BASE = FindBase: GET "/v1/bases/{digest}",
        () => ();
    /// For a fleet's node: list what the monitor has.
    INVENTORY = Inventory: GET "/v1/node/inventory",
        () => Inventory;

    /// For a fleet's node: put a sandbox or a snapshot in a bundle. It stays here too.
    BUNDLE = Bundle: POST "/v1/node/bundle",
        BundleRequest => Bundle;

    /// For a fleet's node: add what a bundle has, with its ids. What is here already stays as it is.
    UNBUNDLE = Unbundle: POST "/v1/node/unbundle",
        UnbundleRequest => ();

    /// For a fleet's node: give a suspended sandbox a VM, if there is room.
    WAKE = Wake: POST "/v1/node/wake/{id}",
        Empty => ();

    /// For a fleet's node: offer to fetch the pages of stubs.
    ///
    /// It has only the streaming form, in which the monitor asks and the client answers.
    SUPPLY = Supply: POST "/v1/node/supply",
        Empty => Frames;

    /// Say how much the store and the golden snapshots take.
    STORE_USAGE = StoreUsage: GET "/v1/store",
        () => StoreUsage;
    /// Read all of the store, and name what is damaged.
    CHECK_STORE = CheckStore: POST "/v1/store/check",
        Empty => StoreCheck;
    /// Copy every snapshot and sandbox to a new folder, which is a store of its own.
    BACK_UP = BackUp: POST "/v1/store/backup",
        BackupRequest => ();
    /// Read the metrics, in Prometheus's text format.
    METRICS = Metrics: GET "/v1/metrics",
        () => Text;
    /// End the monitor, after writing everything to its store if it has one.
    SHUTDOWN = Shutdown: POST "/v1/shutdown",
        Empty => ();
}

impl Operation {
    /// The operation with this method and these segments of a path.
    pub fn find(method: &str, path: &[String]) -> Option<Self> {
        let fits =
            |(pattern, segment): (&str, &String)| is_parameter(pattern) || pattern == segment;
        Self::ALL.iter().copied().find(|operation| {
            operation.method() == method
                && operation.patterns().len() == path.len()
                && operation.patterns().zip(path).rev().all(fits)
        })
    }

    /// The segments of `path` that are its parameters.
    pub fn parameters(self, path: &[String]) -> Vec<&str> {
        let pairs = self.patterns().zip(path);
        pairs
            .filter(|(pattern, _)| is_parameter(pattern))
            .map(|(_, value)| value.as_str())
            .collect()
    }

    /// Whether it has the [streaming form](crate::frames).
    pub fn streams(self) -> bool {
        matches!(self, Self::Exec | Self::Attach | Self::RunCode | Self::Connect | Self::Supply)
    }

    fn patterns(self) -> Copied<slice::Iter<'static, &'static str>> {
        static PATTERNS: LazyLock<Vec<Vec<&str>>> = LazyLock::new(|| {
            let split = |operation: &Operation| operation.template().split('/').skip(1).collect();
            Operation::ALL.iter().map(split).collect()
        });
        PATTERNS[self as usize].iter().copied()
    }
}

impl<const N: usize, Request, Reply> Route<N, Request, Reply> {
    /// The route with these parameters. Any text stays one parameter.
    pub fn at(&self, parameters: [&str; N]) -> Target<Request, Reply> {
        let mut parameters = parameters.into_iter().map(escape);
        let segments = self.operation.patterns().map(|pattern| match is_parameter(pattern) {
            true => parameters.next().unwrap_or_default(),
            false => pattern.into(),
        });
        let path = segments.map(|segment| format!("/{segment}")).collect();
        Target { method: self.operation.method(), path, bodies: PhantomData }
    }
}

impl<Request, Reply> Target<Request, Reply> {
    /// The same, with the query that its route takes.
    pub fn with_query(self, query: &impl Display) -> Self {
        Self { path: format!("{}?{query}", self.path), ..self }
    }
}

fn is_parameter(pattern: &str) -> bool {
    pattern.starts_with('{')
}

const fn count_parameters(template: &str) -> usize {
    let mut count = 0;
    let mut rest = template.as_bytes();
    while let [first, others @ ..] = rest {
        count += (*first == b'{') as usize;
        rest = others;
    }
    count
}
