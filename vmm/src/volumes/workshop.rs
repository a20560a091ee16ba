//! A sandbox that nobody else sees, in which init changes a snapshot while its processes stay frozen.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::{ErrorKind, Result, bad_request};
use coppice_machine::Drive;
use coppice_protocol::INIT;
use coppice_store::SnapshotHandle;
use coppice_vm::{CancelToken, DeviceChange, init_too_old};

use super::Attachment;
use crate::sandbox::{Call, Options, Origin, Outcome, SandboxInner};
use crate::table::SandboxTable;

/// For each of init's commands, before the tenant's time scale.
const LIMIT: Duration = Duration::from_secs(60);
/// How init ends if it has no such command.
const UNKNOWN: i32 = 2;

pub struct Workshop<'a> {
    sandbox: Arc<SandboxInner>,
    cancel: &'a CancelToken,
}

impl<'a> Workshop<'a> {
    pub fn at(
        table: &SandboxTable,
        snapshot: Arc<SnapshotHandle>,
        cancel: &'a CancelToken,
    ) -> Result<Self> {
        let options = Options { frozen: true, ephemeral: true, ..Options::default() };
        Ok(Self { sandbox: table.unlisted(options, Origin::Snapshot(snapshot))?, cancel })
    }

    pub fn mount(&self, Attachment { base, path, writes }: Attachment) -> Result<()> {
        let index = self.sandbox.machine()?.drives.len();
        let mode = if writes.is_some() { "rw" } else { "ro" };
        self.sandbox
            .with_vm(self.cancel, |vm| vm.change_device(DeviceChange::Attach(base, writes)))?;
        self.run(&["volume", "mount", &index.to_string(), &path, mode], None).map(drop)
    }

    /// Has the guest write out all that it holds of a drive. The inner error is the guest's own.
    pub fn flush(&self, index: usize) -> Result<Result<()>> {
        self.call(&["volume", "flush", &index.to_string()], None).map(|it| judge(it).map(drop))
    }

    pub fn drive(&self, id: &str) -> Result<Drive> {
        self.sandbox.with_vm(self.cancel, |vm| vm.drive(id))
    }

    /// Has the guest trust a certificate. Returns the variables that make all its programs do so.
    pub fn trust(&self, certificate: String) -> Result<Vec<(String, String)>> {
        let output = self.run(&["trust"], Some(certificate.into()))?;
        let output = String::from_utf8_lossy(&output);
        let pairs = output.lines().filter_map(|line| line.split_once('='));
        Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn finish(self) -> Result<Arc<SnapshotHandle>> {
        Ok(self.sandbox.fork_point(0, false, None, self.cancel)?.snapshot)
    }

    fn run(&self, words: &[&str], stdin: Option<Vec<u8>>) -> Result<Vec<u8>> {
        judge(self.call(words, stdin)?)
    }

    fn call(&self, words: &[&str], stdin: Option<Vec<u8>>) -> Result<Outcome> {
        let call = Call::argv([INIT].iter().chain(words).copied()).apart();
        let timeout = Some(self.sandbox.services().scaled(LIMIT));
        let call = Call { stdin, timeout, silence: timeout, output_limit: 4096, ..call };
        self.sandbox.exec(&call, call.to_request(None)?, self.cancel)
    }
}

/// Init's refusal is a bad request, and any other end but success the guest's failure.
fn judge(outcome: Outcome) -> Result<Vec<u8>> {
    let complaint = String::from_utf8_lossy(&outcome.stderr);
    match (outcome.exit_code, outcome.guest_failure) {
        (_, Some(failure)) => Err(ErrorKind::GuestFailed.because(failure)),
        (0, None) => Ok(outcome.stdout),
        (1, None) => Err(bad_request(complaint.trim().trim_start_matches("coppice-init: "))),
        (UNKNOWN, None) => Err(init_too_old("have volumes, mounts or secrets")),
        (code, None) => {
            Err(ErrorKind::GuestFailed.because(format_args!("init ended with status {code}")))
        }
    }
}

impl Drop for Workshop<'_> {
    fn drop(&mut self) {
        self.sandbox.delete();
    }
}
