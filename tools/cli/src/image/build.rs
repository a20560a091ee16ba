//! `image build`: set-up in a sandbox, whose disk is kept, and then the new image's first boot.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use coppice_api::{CreateRequest, ExportRequest, routes};
use coppice_client::Client;
use serde_json::json;

use super::dockerfile::{self, Builder, Dockerfile, Stage};
use super::guest::{Guest, Guests};
use super::library::{self, DEFAULT, Description, Library, random_key};
use super::steps::Steps;
use super::undo::Undo;
use super::{Settings, convert};
use crate::flags::Network;
use crate::monitor;
use crate::output::with_progress;
use crate::throwaway::Throwaways;

#[derive(Args)]
pub struct Request {
    /// What to call it. An image of that name is replaced
    #[arg(value_parser = library::name)]
    pub name: String,
    #[command(flatten)]
    dockerfile: Dockerfile,
    /// The image to start from, or a REF with a '/' or ':', which is pulled unless it has been
    #[arg(long, value_name = "IMAGE", default_value = "default")]
    from: String,
    #[command(flatten)]
    steps: Steps,
    /// Start the image's ENTRYPOINT and CMD, which every sandbox then finds running
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(library: &Library, request: &Request) -> Result<()> {
    let name = &request.name;
    let build = || {
        let network = request.network.rules()?;
        let stage = plan(library, request)?;
        let image = describe(stage.image.clone(), request)?;
        let client = monitor::connect_or_start(Some(DEFAULT))?;
        let undo = Undo::new()?;
        let mut guests = Guests::new(library, &undo, &client, network)?;
        let guest = if !stage.steps.is_empty() {
            Some(Builder::new(&mut guests, request.dockerfile.no_cache)?.build(&stage)?)
        } else if !request.steps.set_up.is_empty() || request.settings.workdir.is_some() {
            Some(request.steps.set_up(guests.boot(&image)?, &image)?)
        } else {
            None
        };
        let guest = guest.map(seal).transpose()?;
        // From here on no other command changes an image, so none can undo this one's work.
        let _alone = library.take_over()?;
        let mut result = Publication { library, name, client, undo: &undo };
        let disk = guest.map(|guest| result.export(&guest.id).context("cannot keep its disk"));
        drop(guests);
        let published = disk.transpose().and_then(|disk| {
            result.publish(&Description { rootfs: disk.or(image.rootfs), ..image })
        });
        // While no other command can see what a failure has left.
        undo.take_back();
        published
    };
    build().with_context(|| format!("cannot build the image {name:?}"))
}

/// With no Dockerfile, it has no steps.
fn plan(library: &Library, request: &Request) -> Result<Stage> {
    let base = |name: String| base(library, &name, request);
    let Some(context) = &request.dockerfile.context else {
        return base(convert::find_or_pull(library, &request.from)?);
    };
    let workdir = request.settings.workdir.as_deref();
    let find_base = |from: &str| {
        let name = convert::find_base(library, from)?;
        ensure!(
            name != request.name,
            "the next build would start from this one: give it another name"
        );
        base(name)
    };
    let mut stage = dockerfile::plan(&request.dockerfile, workdir, library.create()?, &find_base)?;
    stage.image.source = Some(format!("built in {}", std::path::absolute(context)?.display()));
    Ok(stage)
}

fn base(library: &Library, name: &str, request: &Request) -> Result<Stage> {
    let mut image = library.read(name)?;
    if name == DEFAULT {
        // So that it follows when Coppice is upgraded.
        image.others.retain(|field, _| field != "kernel" && field != "initrd");
    }
    request.settings.apply_to_machine(&mut image);
    image.source = Some(format!("built from {name}"));
    let modified =
        |path: &Path| library.folder.join(path).metadata().and_then(|it| it.modified()).ok();
    let disk_modified = image.rootfs.as_deref().and_then(modified);
    // A step that could not reach its server may have succeeded all the same, as `apt-get update` does.
    let network = request.network.rules()?;
    let key =
        dockerfile::key(&(image.encode()?, disk_modified, network, env!("CARGO_PKG_VERSION")));
    Ok(Stage::new(image, key))
}

/// Adds what the flags say.
fn describe(mut image: Description, request: &Request) -> Result<Description> {
    request.settings.apply(&mut image);
    let command = image.command();
    ensure!(!request.serve || !command.is_empty(), "it has no ENTRYPOINT or CMD to serve");
    let warm = image.warm.get_or_insert_default();
    warm.extend(request.serve.then(|| json!({"argv": command, "background": true})));
    warm.extend(request.steps.warm.iter().cloned());
    Ok(image)
}

fn seal(mut guest: Guest) -> Result<Guest> {
    with_progress("ending the set-up", || guest.init(&["disk", "seal"])).map(|_| guest)
}

/// Puts a new image among the others.
struct Publication<'a> {
    library: &'a Library,
    name: &'a str,
    client: Client,
    undo: &'a Undo,
}

impl Publication<'_> {
    /// Returns the `rootfs` of the new disk.
    fn export(&mut self, id: &str) -> Result<PathBuf> {
        let rootfs = self.library.place_disk(self.name, &random_key())?;
        let path = self.library.folder.join(&rootfs);
        let exported = path.clone();
        self.undo.make(|| (), move || drop(Library::remove_disk(&exported)));
        ensure!(path.to_str().is_some(), "the home's path is not UTF-8");
        let request = ExportRequest { path: path.clone() };
        with_progress("writing the disk", || {
            self.client.call(routes::EXPORT_DRIVE.at([id, "rootfs"]), &request)
        })?;
        // A jail's user reads it through a mount, to which only its own mode matters.
        fs::set_permissions(&path, Permissions::from_mode(0o444))?;
        path.parent().map(|folder| File::open(folder)?.sync_all()).transpose()?;
        Ok(rootfs)
    }

    /// A golden snapshot goes by its image's name, so the image has that name while it is tried.
    fn publish(self, image: &Description) -> Result<()> {
        // From here on a sandbox may lie over the new disk, which only `prune` can tell.
        self.undo.keep();
        let library = self.library.clone();
        let name = self.name.to_owned();
        let old = library.read(&name).ok();
        let old_text = fs::read(library.path(&name)).ok();
        // Should nothing be taken back, as after SIGKILL, the old image is still there by this name.
        let previous = format!("{name:.54}.previous");
        let spare = old_text.as_ref().filter(|_| !library.path(&previous).exists());
        let spare = spare.map(|text| (text, library.path(&previous)));
        if let Some((text, path)) = spare.clone() {
            self.undo
                .make(|| library.write(&previous, text), move || drop(fs::remove_file(path)))?;
        }
        let spare = spare.map(|(_, path)| path);
        self.undo.make(
            || self.library.write(self.name, &image.encode()?),
            move || match old_text {
                Some(text) => drop(library.write(&name, &text)),
                None => {
                    let _ = fs::remove_file(library.path(&name));
                    library.remove_golden(|image| image == name);
                }
            },
        )?;
        let mut sandboxes = Throwaways::new(&self.client, "build")?;
        let request = CreateRequest {
            image: Some(self.name.into()),
            suspended: Some(true),
            ..Default::default()
        };
        sandboxes.create(request).map_err(|error| self.library.explain(error))?;
        self.undo.keep();
        spare.map(fs::remove_file).transpose()?;
        convert::mention_old_disk(old, image);
        Ok(())
    }
}
