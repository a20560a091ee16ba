//! Our own routes. `coppice_api::routes` lists them, and [`V1::dispatch`] has an arm for each.

mod calls;
mod files;
mod sandboxes;
mod stream;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::routes::{Empty, Operation};
use coppice_api::{
    AdoptRequest, Audit, AuditQuery, BackupRequest, Bases, ErrorKind, ExportRequest, Images,
    LeaseInfo, LeaseRequest, Result, SandboxQuery, Sandboxes, Secrets, Snapshots, VolumeRequest,
    Volumes, bad_request,
};
use coppice_vmm::{Dispatcher, Lease, Sandbox, Tenant};

use crate::hangups::{HalfClose, Hangups};
use crate::http::{Extras, Reader, Request, Response};
use crate::suppliers::Suppliers;

const DEFAULT_AUDIT_LINES: usize = 1000;

pub struct V1 {
    pub tenant: Tenant,
    pub tools: Dispatcher,
    pub hangups: Arc<Hangups>,
    pub suppliers: Arc<Suppliers>,
}

/// A request, and the connection that it came on.
pub struct Exchange<'a> {
    pub request: &'a Request,
    pub extras: &'a Extras,
    pub socket: &'a Arc<UnixStream>,
    pub reader: &'a mut Reader,
    /// A connection has at most one, which it holds until it closes.
    pub lease: &'a mut Option<Lease>,
    /// Whether the connection can take another request.
    pub keep_alive: bool,
}

impl V1 {
    /// The reply, unless it has been sent already.
    pub fn serve(&self, operation: Operation, exchange: &mut Exchange<'_>) -> Option<Response> {
        self.dispatch(operation, exchange).unwrap_or_else(|error| Some(Response::fault(error)))
    }

    fn dispatch(
        &self,
        operation: Operation,
        exchange: &mut Exchange<'_>,
    ) -> Result<Option<Response>> {
        use HalfClose::{Ignore, Probe};
        use Operation::*;

        let Exchange { request, extras, socket, .. } = *exchange;
        let tenant = &self.tenant;
        let parameters = operation.parameters(&request.path);
        let id = parameters.first().copied().unwrap_or_default();
        let second = parameters.get(1).copied().unwrap_or_default();
        let sandbox = || tenant.sandbox(id);
        // The same, whose operation is cancelled if the client hangs up.
        let mut watch = None;
        let mut watched = |half_close| -> Result<Sandbox> {
            let sandbox = sandbox()?;
            Ok(sandbox.with_cancel(&watch.insert(self.hangups.watch(socket, half_close)?).cancel))
        };
        let no_fields = || request.json::<Empty>();
        let done = |()| Response::empty();

        let response = match operation {
            CreateSandbox => {
                let watch = self.hangups.watch(socket, Ignore)?;
                let tenant = tenant.with_cancel(&watch.cancel);
                Response::json(&sandboxes::create(&tenant, request.json()?)?)?
            }
            ListSandboxes => {
                let query: SandboxQuery = extras.query.parse()?;
                let all = tenant.sandboxes().into_iter().filter_map(|it| it.info().ok());
                let sandboxes = all.filter(|it| query.admits(&it.labels)).collect();
                Response::json(&Sandboxes { sandboxes })?
            }
            GetSandbox => Response::json(&sandbox()?.info()?)?,
            UpdateSandbox => {
                let sandbox = sandbox()?;
                sandbox.update(request.json()?)?;
                Response::json(&sandbox.info()?)?
            }
            DeleteSandbox => done(sandbox()?.delete()?),
            Detach => done(sandbox()?.detach()?),
            Checkpoint => {
                let options = sandboxes::checkpoint_options(request.json()?);
                Response::json(&watched(Ignore)?.checkpoint(options)?)?
            }
            Rollback => {
                let body = request.json()?;
                Response::json(&sandboxes::rollback(&sandbox()?, body)?)?
            }
            Adopt => {
                let AdoptRequest { fork } = request.json()?;
                Response::json(&watched(Ignore)?.adopt(&tenant.sandbox(&fork)?)?)?
            }
            Fork => Response::json(&sandboxes::fork(&watched(Ignore)?, request.json()?)?)?,
            Suspend => done(no_fields().and(watched(Ignore))?.suspend()?),
            Verify => Response::json(&no_fields().and(watched(Ignore))?.verify()?)?,
            FindSnapshot => Response::json(&sandbox()?.snapshot(second)?)?,
            Console => Response::text(sandbox()?.console()),
            ExportDrive => {
                let ExportRequest { path } = request.json()?;
                done(sandbox()?.export_drive(second, &path)?)
            }
            SetNetwork => {
                let body = request.json()?;
                Response::json(&sandboxes::set_network(&sandbox()?, body)?)?
            }

            Exec => Response::json(&calls::exec(&watched(Probe)?, request.json()?)?)?,
            Attach => Response::json(&calls::attach(&watched(Probe)?, second, request.json()?)?)?,
            RunCode => Response::json(&calls::run_code(&watched(Probe)?, request.json()?)?)?,
            StartProcess => Response::json(&calls::spawn(&watched(Probe)?, request.json()?)?)?,
            ListProcesses => Response::json(&calls::processes(&watched(Probe)?)?)?,
            SignalProcess => done(calls::signal(&watched(Probe)?, second, request.json()?)?),
            RemoveProcess => {
                let sandbox = watched(Probe)?;
                done(sandbox.remove_process(sandbox.process_id(second)?)?)
            }
            ReadLogs => {
                Response::json(&calls::logs(&watched(Probe)?, second, extras.query.parse()?)?)?
            }
            WaitForPort => done(calls::await_port(&watched(Probe)?, second, request.json()?)?),
            CallTool => {
                let query = extras.query.parse()?;
                let sandbox = watched(Probe)?;
                Response::json(&calls::tool(&self.tools, &sandbox, second, query, &request.body)?)?
            }
            ReadFile => return self.read_file(id, exchange),
            WriteFile => done(self.write_file(id, exchange)?),
            RemoveFile => done(files::remove(&watched(Probe)?, &extras.query.parse()?)?),
            ListFiles => Response::json(&files::list(&watched(Probe)?, &extras.query.parse()?)?)?,
            StatFile => Response::json(&files::stat(&watched(Probe)?, &extras.query.parse()?)?)?,
            Diff => Response::json(&self.diff(exchange)?)?,
            Patch => return self.patch(exchange),
            Connect | Supply => {
                let why = "this route needs the header `Upgrade: coppice-stream`";
                return Err(bad_request(why));
            }

            CreateVolume => {
                let VolumeRequest { name, size_mib } = request.json()?;
                Response::json(&tenant.create_volume(&name, size_mib)?)?
            }
            ListVolumes => Response::json(&Volumes { volumes: tenant.volumes() })?,
            GetVolume => Response::json(&tenant.volume(id)?)?,
            DeleteVolume => done(tenant.delete_volume(id)?),
            SetSecret => Response::json(&tenant.set_secret(id, request.json()?)?)?,
            ListSecrets => Response::json(&Secrets { secrets: tenant.secrets() })?,
            DeleteSecret => done(tenant.delete_secret(id)?),

            ListSnapshots => Response::json(&Snapshots { snapshots: tenant.snapshots() })?,
            GetSnapshot => Response::json(&tenant.snapshot(id)?)?,
            DeleteSnapshot => done(tenant.delete_snapshot(id)?),
            Persist => Response::json(&no_fields().and_then(|_| tenant.persist(id))?)?,
            ImportSnapshot => Response::json(&tenant.import(&sandboxes::import(request.json()?))?)?,
            ListLayers => Response::json(&tenant.manifest(id)?)?,
            GetLayer => Response::json(&tenant.layer(id.parse()?)?)?,
            ReadLayer => Response::bytes(tenant.read_layer(id.parse()?, offset(second)?)?),
            StageLayer => done(tenant.stage_layer(id.parse()?, offset(second)?, &request.body)?),
            ListBases => Response::json(&Bases { bases: tenant.bases()? })?,
            FindBase if tenant.has_base_image(id)? => Response::empty(),
            FindBase => {
                let why = format_args!("there is no base image with the digest {id:?}");
                return Err(ErrorKind::NotFound.because(why));
            }

            Inventory => Response::json(&tenant.inventory()?)?,
            Bundle => {
                let watch = self.hangups.watch(socket, Ignore)?;
                Response::json(&tenant.with_cancel(&watch.cancel).bundle(&request.json()?)?)?
            }
            Unbundle => done(tenant.unbundle(request.json()?)?),
            Wake => done(no_fields().and_then(|_| tenant.wake(id))?),

            StoreUsage => Response::json(&tenant.usage()?)?,
            CheckStore => {
                let watch = no_fields().and(self.hangups.watch(socket, Ignore))?;
                Response::json(&tenant.with_cancel(&watch.cancel).check_store()?)?
            }
            BackUp => {
                let BackupRequest { path } = request.json()?;
                let watch = self.hangups.watch(socket, Ignore)?;
                done(tenant.with_cancel(&watch.cancel).back_up(&path)?)
            }

            Lease => Response::json(&take_lease(tenant, request.json()?, exchange.lease)?)?,
            ReadAudit => {
                let AuditQuery { sandbox, limit } = extras.query.parse()?;
                let entries =
                    tenant.audit(sandbox.as_deref(), limit.unwrap_or(DEFAULT_AUDIT_LINES))?;
                Response::json(&Audit { entries })?
            }
            ListImages => Response::json(&Images { images: tenant.images() })?,
            Metrics => Response::text(tenant.metrics().into()),
            Shutdown => {
                no_fields()?;
                tenant.shut_down()?;
                Response::farewell()
            }
        };
        Ok(Some(response))
    }
}

fn take_lease(
    tenant: &Tenant,
    request: LeaseRequest,
    held: &mut Option<Lease>,
) -> Result<LeaseInfo> {
    let lease = match (held.as_mut(), request.id) {
        (Some(lease), Some(other)) if other != lease.id() => {
            let why = format_args!("this connection holds the lease {} already", lease.id());
            return Err(ErrorKind::Conflict.because(why));
        }
        (Some(lease), _) => lease,
        (None, Some(id)) => held.insert(tenant.renew_lease(id)?),
        (None, None) => held.insert(tenant.lease()),
    };
    lease.set_linger(Duration::from_millis(request.linger_ms.unwrap_or_default()));
    Ok(LeaseInfo { id: lease.id() })
}

fn offset(text: &str) -> Result<u64> {
    text.parse().map_err(|_| bad_request(format_args!("{text:?} is not an offset")))
}
