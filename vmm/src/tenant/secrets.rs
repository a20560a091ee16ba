//! The tenant's secrets. They need a store and a network helper.

use coppice_api::{Result, SecretInfo, SecretRequest};
use coppice_uplink::Secret;

use super::Tenant;

impl Tenant {
    /// Creates or replaces a secret, durably. Its sandboxes' next requests carry the new value.
    pub fn set_secret(&self, name: &str, request: SecretRequest) -> Result<SecretInfo> {
        let secret = Secret::try_from(request)?;
        let info = secret.info(name);
        let network = &self.services.network;
        network.secrets.set(self.durability.store()?, name, secret, || network.new_authority())?;
        self.announce_secret(name);
        Ok(info)
    }

    /// Describes every secret, by name.
    pub fn secrets(&self) -> Vec<SecretInfo> {
        self.services.network.secrets.describe_all()
    }

    /// Deletes a secret. Its sandboxes' next requests carry only the placeholder.
    pub fn delete_secret(&self, name: &str) -> Result<()> {
        self.services.network.secrets.delete(self.durability.store()?, name)?;
        self.announce_secret(name);
        Ok(())
    }

    fn announce_secret(&self, name: &str) {
        let mut sandboxes = self.table.running();
        sandboxes.retain(|sandbox| sandbox.secrets().iter().any(|secret| secret == name));
        // So that one which is waiting for a disk keeps no other's old value in use.
        sandboxes.sort_by_cached_key(|sandbox| sandbox.is_held_up());
        for sandbox in sandboxes {
            // The helper has heard, or has lost its link, even if the VM cannot be reached.
            let _ = sandbox.change_network(Ok);
        }
    }
}
