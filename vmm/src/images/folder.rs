//! The folder of images.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_api::reference::{in_full, is_reference, name_after};
use coppice_api::{ErrorKind, ImageInfo, Result};
use coppice_machine::arch::CpuModel;
use coppice_store::StoreHost;
use coppice_vm::Hypervisor;

use super::recipe::{Image, Recipe};

pub struct ImageFolder {
    pub path: PathBuf,
    pub hypervisor: Arc<dyn Hypervisor>,
}

impl ImageFolder {
    pub(super) fn recipe(&self, image: &Image) -> Result<Recipe> {
        if is_reference(&image.name) {
            return self.pulled(image);
        }
        Recipe::read(&self.path, image, self.hypervisor.cpu())
    }

    /// The image that a pull of this reference makes. The monitor itself reaches no registry.
    fn pulled(&self, image: &Image) -> Result<Recipe> {
        let reference = &image.name;
        let source = in_full(reference);
        let named = Image { name: name_after(&source), ..image.clone() };
        match Recipe::read(&self.path, &named, self.hypervisor.cpu()) {
            Ok(recipe) if recipe.origin.as_ref() == Some(&source) => Ok(recipe),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Err(ErrorKind::NotFound.because(format_args!(
                "there is no image {reference:?} yet: run `coppice image pull {reference}` on the \
                 monitor's host"
            ))),
        }
    }

    /// By name.
    pub fn describe_all(&self) -> Vec<ImageInfo> {
        let describe = |(name, recipe): (String, Result<Recipe>)| match recipe {
            Ok(Recipe { machine, origin, command, .. }) => ImageInfo {
                name,
                vcpus: Some(machine.vcpus),
                memory_mib: Some(machine.memory_mib),
                disk_mib: machine.disk_mib(),
                source: origin,
                command,
                error: None,
            },
            Err(error) => ImageInfo { name, error: Some(error.to_string()), ..Default::default() },
        };
        let mut all: Vec<_> = self.recipes().map(describe).collect();
        all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        all
    }

    fn recipes(&self) -> impl Iterator<Item = (String, Result<Recipe>)> {
        list(&self.path).filter_map(|path| {
            let image = Image::named(path.file_name()?.to_str()?.strip_suffix(".json")?);
            let recipe = Recipe::read(&self.path, &image, self.hypervisor.cpu());
            Some((image.name, recipe))
        })
    }
}

impl StoreHost for ImageFolder {
    fn check_can_run(&self, cpu: &CpuModel) -> Result<()> {
        self.hypervisor.check_can_run(cpu)
    }

    /// The root disks of all images, and those that replaced or removed ones have left in `disks`.
    fn disk_images(&self) -> Vec<PathBuf> {
        let named = self.recipes().filter_map(|(_, recipe)| recipe.ok()?.machine.drives.pop());
        let left = list(&self.path.join("disks")).flat_map(|folder| list(&folder));
        named.map(|drive| drive.path).chain(left).collect()
    }
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
