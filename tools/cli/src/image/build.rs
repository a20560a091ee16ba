//! `image build`: set-up in a sandbox, whose disk is kept, and then the new image's first boot.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_api::{CreateRequest, ErrorKind, ExecRequest, ExportRequest, Outcome, routes};
use coppice_client::{Client, Error, Event};
use coppice_protocol::{INIT, Resource};

use super::library::{DEFAULT, Description, Library, SCRATCH};
use super::steps::{SetUp, Steps};
use super::undo::Undo;
use super::{Naming, Settings, convert};
use crate::flags::Network;
use crate::moving::in_full;
use crate::output::{Output, notice, relay, with_progress};
use crate::throwaway::Throwaways;
use crate::{copy, monitor};

pub fn run(
    library: &Library,
    name: &str,
    from: &str,
    steps: &Steps,
    network: &Network,
    settings: &Settings,
) -> Result<()> {
    let build = || {
        let request = CreateRequest { network: network.rules()?, ..CreateRequest::default() };
        let from = find_or_pull(library, from)?;
        let client = monitor::connect_or_start(Some(DEFAULT))?;
        let build = Build { library, name, client, hold: library.hold()?, undo: Undo::new()? };
        build.run(&from, steps, request, settings)
    };
    build().with_context(|| format!("cannot build the image {name:?}"))
}

fn find_or_pull(library: &Library, from: &str) -> Result<String> {
    if !from.contains([':', '/']) {
        return Ok(from.into());
    }
    // Not just any image from there, which may have another's settings.
    let source = in_full(from);
    let name = convert::name_after(&source);
    if library.read(&name).is_ok_and(|image| image.source == Some(source)) {
        notice(format_args!("starting from the image {name}"));
        return Ok(name);
    }
    convert::pull(library, from, false, &Naming::default(), &Settings::default())
}

fn random() -> String {
    format!("{:016x}", RandomState::new().hash_one(0))
}

struct Build<'a> {
    library: &'a Library,
    name: &'a str,
    client: Client,
    /// Before `hold`, so that a failure is taken back while that lasts.
    undo: Undo,
    hold: File,
}

impl Build<'_> {
    fn run(
        mut self,
        from: &str,
        steps: &Steps,
        request: CreateRequest,
        settings: &Settings,
    ) -> Result<()> {
        let mut image = self.library.read(from)?;
        if from == DEFAULT {
            // So that it follows when Coppice is upgraded.
            image.others.retain(|field, _| field != "kernel" && field != "initrd");
        }
        settings.apply(&mut image);
        image.source = Some(format!("built from {from}"));
        image.warm.get_or_insert_default().extend(steps.warm.iter().cloned());
        if !steps.set_up.is_empty() || settings.workdir.is_some() {
            ensure!(image.rootfs.is_some(), "the image {from:?} has no disk to set up");
            image.rootfs = Some(self.set_up(&image, &steps.set_up, request)?);
        } else {
            self.take_over()?;
        }
        self.publish(&image)
    }

    /// From here on no other command changes an image, so none can undo this one's work.
    fn take_over(&mut self) -> Result<()> {
        self.hold.unlock()?;
        self.library.take_over().map(|alone| self.hold = alone)
    }

    /// Returns the `rootfs` of the new disk.
    fn set_up(
        &mut self,
        image: &Description,
        steps: &[SetUp],
        request: CreateRequest,
    ) -> Result<PathBuf> {
        let offline = request.network.is_none();
        let mut sandboxes = Throwaways::new(&self.client, "build")?;
        let id = &self.boot_bare(image, &mut sandboxes, request)?;
        // The sandbox keeps the disk under it by itself, however long the steps take.
        self.hold.unlock()?;
        self.init(id, &["disk", "discard"], "/")?;
        let cwd = image.cwd.as_deref();
        cwd.map(|cwd| self.make_folder(id, cwd, "/")).transpose()?;
        for (number, step) in (1..).zip(steps) {
            let counted = format!("step {number} of {}", steps.len());
            match step {
                SetUp::Run { typed, argv } => {
                    notice(format_args!("{counted}: {typed}"));
                    let hint = if offline { " (it had no --network)" } else { "" };
                    self.stream(id, argv).with_context(|| format!("{counted} failed{hint}"))?;
                }
                SetUp::Copy { from, to } => {
                    notice(format_args!("{counted}: copy {} to {to}", from.display()));
                    self.copy(id, from, to).with_context(|| format!("{counted} failed"))?;
                }
            }
        }
        with_progress("ending the set-up", || self.init(id, &["disk", "seal"], "/"))?;
        self.take_over()?;
        self.export(id).context("cannot keep its disk")
    }

    /// Boots the image with no warm-up, so that no server holds files open or sees half a change.
    /// That takes an image of its own, which goes as soon as the sandbox is there.
    fn boot_bare(
        &mut self,
        image: &Description,
        sandboxes: &mut Throwaways,
        mut request: CreateRequest,
    ) -> Result<String> {
        let bare = Description { warm: None, user: None, ..image.clone() };
        let name = format!("{SCRATCH}{}", random());
        let library = self.library.clone();
        request.image = Some(name.clone());
        let written = name.clone();
        self.undo.make(
            || self.library.write(&name, &bare.encode()?),
            move || {
                let _ = fs::remove_file(library.path(&written));
                library.remove_golden(|image| image == written);
            },
        )?;
        let sandbox = sandboxes.create(request).map_err(|error| self.explain(error))?;
        if let Some(golden) = sandbox.snapshot {
            self.client.call(routes::DELETE_SNAPSHOT.at([&golden.to_string()]), &())?;
        }
        self.undo.take_back();
        Ok(sandbox.id.to_string())
    }

    /// Runs one of init's own commands, which need nothing of the image.
    fn init(&mut self, id: &str, words: &[&str], cwd: &str) -> Result<()> {
        let argv = [INIT].iter().chain(words).map(|&word| word.into()).collect();
        let request = ExecRequest { argv: Some(argv), cwd: Some(cwd.into()), ..Default::default() };
        let reply = self.client.call(routes::EXEC.at([id]), &request)?;
        let why = reply.stderr.trim().trim_start_matches("coppice-init: ");
        check(&reply).with_context(|| format!("in the sandbox: {why}"))
    }

    fn make_folder(&mut self, id: &str, path: &str, cwd: &str) -> Result<()> {
        // With no input, that is all that unpacking does.
        self.init(id, &["files", "unpack", path], cwd)
    }

    /// All of its output goes to stderr, since stdout is for our result.
    fn stream(&self, id: &str, argv: &[String]) -> Result<()> {
        let request = ExecRequest { argv: Some(argv.into()), ..ExecRequest::default() };
        let mut call =
            Client::connect(self.client.socket())?.open(routes::EXEC.at([id]), &request)?;
        loop {
            match call.receive()? {
                Event::Stdout(bytes) | Event::Stderr(bytes) => relay(io::stderr(), &bytes)?,
                Event::End(reply) => return check(&reply),
            }
        }
    }

    /// As a Dockerfile's `COPY`: a folder stands for what it holds, and missing folders are created.
    fn copy(&mut self, id: &str, from: &Path, to: &str) -> Result<()> {
        // With `./` before it, a colon in it names no sandbox.
        let mut from = Path::new(".").join(from);
        let mut folder = to.rfind('/').map_or(".", |slash| &to[..=slash]);
        if from.is_dir() {
            from.push(".");
            folder = to;
        }
        self.make_folder(id, folder, ".")?;
        copy::run(Output { json: false }, &from, format!("{id}:{to}").as_ref())
    }

    fn export(&mut self, id: &str) -> Result<PathBuf> {
        let rootfs = self.library.place_disk(self.name, &random())?;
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
        sandboxes.create(request).map_err(|error| self.explain(error))?;
        self.undo.keep();
        spare.map(fs::remove_file).transpose()?;
        convert::mention_old_disk(old, image);
        Ok(())
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref::<Error>() {
            Some(refusal) if refusal.is(ErrorKind::NotFound) => error.context(format!(
                "the monitor must have its images in {:?}, as we do",
                self.library.folder
            )),
            _ => error,
        }
    }
}

/// Fails unless a call succeeded.
fn check(outcome: &Outcome) -> Result<()> {
    if let Some(cause) = &outcome.guest_failure {
        bail!("the guest failed: {cause}");
    }
    ensure!(!outcome.out_of_memory, "it ran out of memory: give more --memory");
    ensure!(outcome.exceeded != Some(Resource::Disk), "the disk is full: give more --disk");
    ensure!(outcome.exit_code == 0, "it exited with status {}", outcome.exit_code);
    Ok(())
}
