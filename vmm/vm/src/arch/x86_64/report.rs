//! Whether this host's KVM will do, for `coppice doctor`.

use std::collections::BTreeMap;

use kvm_ioctls::Kvm;
use serde::Serialize;

use super::capabilities;
use super::host::Host;
use crate::kvm::Error;

/// What the monitor finds when it tries this host's KVM.
#[derive(Debug, Serialize)]
pub struct KvmReport {
    /// Each capability that the monitor needs, and whether KVM has it.
    pub capabilities: BTreeMap<&'static str, bool>,
    /// Whether KVM shadows guests' page tables, for lack of EPT or NPT. `None` after an error.
    pub shadow_paging: Option<bool>,
    /// Why the monitor could not start here.
    pub error: Option<String>,
}

impl KvmReport {
    /// Makes a VM with one vCPU, as the monitor does when it starts.
    pub fn of_host() -> Self {
        let capabilities = Kvm::new().map(|kvm| capabilities::required(&kvm).collect());
        let host = Host::open();
        Self {
            capabilities: capabilities.unwrap_or_default(),
            shadow_paging: host.as_ref().ok().map(|host| host.facts.shadow_paging),
            error: host.as_ref().err().map(Error::to_string),
        }
    }
}
