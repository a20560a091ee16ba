//! Carries out a stage's steps, from the last one that is cached.

use std::collections::HashMap;
use std::io::{self, Seek};
use std::rc::Rc;

use anyhow::{Context, Result};
use coppice_api::ExecRequest;
use coppice_archive::top_folder;

use super::cache::Cache;
use super::context::{write_document, write_upload};
use super::mounts::{Mounts, STAGING};
use super::stage::{Action, Base, Files, Program, ROOT, Run, Stage, Step};
use crate::image::guest::{Guest, Guests, Placement};
use crate::output::{escape, notice};

pub struct Builder<'a, 'b> {
    guests: &'a mut Guests<'b>,
    cache: Cache,
    /// The stages that have been copied from, by their keys.
    sources: HashMap<String, Guest>,
}

impl<'a, 'b> Builder<'a, 'b> {
    pub fn new(guests: &'a mut Guests<'b>, no_cache: bool) -> Result<Self> {
        let cache = if no_cache { Cache::default() } else { Cache::of(&mut guests.connect()?)? };
        Ok(Self { guests, cache, sources: HashMap::new() })
    }

    /// Has these steps carried out again, whatever is cached.
    pub fn forget(&mut self, steps: &[Rc<Step>]) {
        steps.iter().for_each(|step| self.cache.forget(&step.key));
    }

    /// Returns a guest with the stage's files.
    pub fn build(&mut self, stage: &Stage) -> Result<Guest> {
        let (mut guest, done) = self.resume(stage)?;
        for step in &stage.steps[..done] {
            notice(format_args!("{} (cached)", escape(step.label.as_bytes())));
        }
        for step in &stage.steps[done..] {
            let label = escape(step.label.as_bytes());
            notice(&label);
            self.perform(&mut guest, &step.action).context(label)?;
            self.cache.keep(&step.key, &mut guest);
        }
        Ok(guest)
    }

    /// Also returns how many steps the guest has behind it.
    fn resume(&mut self, stage: &Stage) -> Result<(Guest, usize)> {
        let keys = stage.steps.iter().map(|step| &step.key);
        let keys: Vec<_> = std::iter::once(&stage.first_key).chain(keys).collect();
        for (done, key) in keys.into_iter().enumerate().rev() {
            match self.cache.find(key).map(|snapshot| self.guests.restore(snapshot)) {
                Some(Ok(guest)) => return Ok((guest, done)),
                Some(Err(error)) => notice(format_args!("a cached step is unusable: {error:#}")),
                None => {}
            }
        }
        let mut guest = match &stage.base {
            Base::Image(image) => self.guests.boot(image)?,
            Base::Snapshot(snapshot) => return Ok((self.guests.restore(*snapshot)?, 0)),
        };
        guest.init(&["build", "begin"])?;
        self.cache.keep(&stage.first_key, &mut guest);
        Ok((guest, 0))
    }

    fn perform(&mut self, guest: &mut Guest, action: &Action) -> Result<()> {
        match action {
            Action::Run(run) => self.run(guest, run),
            Action::Copy(installs) => installs.iter().try_for_each(|install| {
                let owner = install.owner.as_deref();
                let placement = Placement { path: &install.destination, owner, mode: install.mode };
                self.install(guest, &install.files, placement)
            }),
        }
    }

    fn install(&mut self, guest: &mut Guest, files: &Files, placement: Placement) -> Result<()> {
        match files {
            Files::None => {
                guest.install(placement, |archive| Ok(archive.write_all(&top_folder())?))
            }
            Files::Upload { archive: upload, pattern } => {
                guest.install(Placement::at(STAGING), |archive| {
                    write_upload(&upload.file, archive)
                })?;
                let matches = guest.gather(&[format!("{STAGING}/{pattern}")], &[])?;
                guest.install(placement, |archive| matches.copy_to(archive))?;
                guest.init(&["build", "remove", STAGING]).map(drop)
            }
            Files::Bundle(bundle) => guest.install(placement, |archive| {
                let mut file = &bundle.file;
                file.rewind()?;
                Ok(io::copy(&mut file, archive).map(drop)?)
            }),
            Files::Of { stage, patterns, exclude } => {
                if !self.sources.contains_key(stage.key()) {
                    let source = self.build(stage)?;
                    self.sources.insert(stage.key().into(), source);
                }
                let source = &self.sources[stage.key()];
                guest.install(placement, |archive| {
                    source.gather(patterns, exclude)?.copy_to(archive)
                })
            }
        }
    }

    fn run(&mut self, guest: &mut Guest, run: &Run) -> Result<()> {
        let mounts = Mounts::attach(guest, &run.mounts, |guest, files, path| {
            let owner = matches!(files, Files::Bundle(_)).then_some(ROOT);
            self.install(guest, files, Placement { owner, ..Placement::at(path) })
        })?;
        let argv = match &run.program {
            Program::Argv(argv) => argv.clone(),
            Program::Script(script) => {
                let path = format!("{STAGING}/script");
                let placement = Placement { mode: Some(0o755), ..Placement::at(&path) };
                guest.install(placement, |archive| write_document("script", script, archive))?;
                vec![path]
            }
        };
        let env = run.env.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
        let request = ExecRequest {
            argv: Some(argv),
            env: Some(env.collect()),
            cwd: Some(run.cwd.as_deref().unwrap_or("/").into()),
            user: run.user.clone(),
            ..ExecRequest::default()
        };
        guest.run(&request, run.is_offline)?;
        guest.init(&["build", "kill"])?;
        mounts.detach(guest)?;
        guest.init(&["build", "remove", STAGING]).map(drop)
    }
}
