//! The tenant's volumes. They need a store.

use coppice_api::{Result, VolumeInfo};

use super::Tenant;

impl Tenant {
    /// Makes an empty volume, by default of 8 GiB.
    pub fn create_volume(&self, name: &str, size_mib: Option<u64>) -> Result<VolumeInfo> {
        self.volumes.create(name, size_mib)
    }

    /// Describes a volume.
    pub fn volume(&self, name: &str) -> Result<VolumeInfo> {
        self.volumes.describe(name)
    }

    /// Describes every volume, by name.
    pub fn volumes(&self) -> Vec<VolumeInfo> {
        self.volumes.describe_all()
    }

    /// Deletes a volume that no sandbox holds. Snapshots and forks keep their copies.
    pub fn delete_volume(&self, name: &str) -> Result<()> {
        self.volumes.delete(name)
    }
}
