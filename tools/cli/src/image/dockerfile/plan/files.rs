//! `COPY`, `ADD` and `RUN --mount`.

use anyhow::{Context, Result, bail, ensure};
use parse_dockerfile::{AddInstruction, CopyInstruction, Flag, Source};

use super::flags::Flags;
use super::{Planner, Scope, absolute};
use crate::image::dockerfile::lines::{Line, MARK};
use crate::image::dockerfile::stage::{Action, Contents, Files, Install, Mount, ROOT};
use crate::image::dockerfile::words::expand_text;

/// What `COPY` and `ADD` have in common.
struct Copying {
    patterns: Vec<String>,
    exclude: Vec<String>,
    destination: String,
    owner: Option<String>,
    mode: Option<u32>,
    /// Its other flags.
    flags: Flags,
}

impl Copying {
    fn new(flags: &[Flag], sources: &[Source], destination: &str, scope: &Scope) -> Result<Self> {
        let mut flags = Flags::new(flags, &scope.variables())?;
        // It only changes how Docker lays out its layers.
        flags.take("link");
        let patterns = sources.iter().filter_map(|source| match source {
            Source::Path(path) if !path.value.starts_with(MARK) => Some(scope.expand(&path.value)),
            _ => None,
        });
        let typed = scope.expand(destination)?;
        let is_folder =
            typed == "." || typed.ends_with("/.") || typed.ends_with('/') || sources.len() > 1;
        Ok(Self {
            patterns: patterns.collect::<Result<_>>()?,
            exclude: std::iter::from_fn(|| flags.take("exclude")).collect(),
            destination: absolute(&scope.stage, &typed) + if is_folder { "/" } else { "" },
            // A number alone is the group's too.
            owner: flags
                .take("chown")
                .map(|it| it.parse::<u32>().map_or(it, |id| format!("{id}:{id}"))),
            mode: flags.take_mode("chmod")?,
            flags,
        })
    }

    fn install(&self, files: Files, keeps_owners: bool) -> Install {
        let owner = self.owner.clone().or((!keeps_owners).then(|| ROOT.into()));
        Install { files, destination: self.destination.clone(), owner, mode: self.mode }
    }
}

impl Planner<'_, '_> {
    pub(super) fn copy(
        &mut self,
        line: &Line,
        copy: &CopyInstruction,
        scope: &Scope,
    ) -> Result<Action> {
        let mut copying = Copying::new(&copy.options, &copy.src, &copy.dest.value, scope)?;
        let from = copying.flags.take("from");
        let mut installs = self.documents(line, &copying, scope)?;
        if !copying.patterns.is_empty() {
            let files = self.files(from.as_deref(), &copying.patterns, &copying.exclude, scope)?;
            installs.push(copying.install(files, from.is_some()));
        }
        copying.flags.finish().map(|()| Action::Copy(installs))
    }

    pub(super) fn add(
        &mut self,
        line: &Line,
        add: &AddInstruction,
        scope: &Scope,
    ) -> Result<Action> {
        let copying = Copying::new(&add.options, &add.src, &add.dest.value, scope)?;
        let is_remote = |source: &String| source.contains("://") || source.starts_with("git@");
        ensure!(!copying.patterns.iter().any(is_remote), "a URL is not supported: RUN curl or git");
        let mut installs = self.documents(line, &copying, scope)?;
        for (bundle, is_unpacked) in self.context.add(&copying.patterns, &copying.exclude)? {
            installs.push(copying.install(Files::Bundle(bundle), is_unpacked));
        }
        copying.flags.finish().map(|()| Action::Copy(installs))
    }

    pub(super) fn make_folders(&self, folders: &[String], owner: Option<String>) -> Action {
        let install = |folder: &String| Install {
            files: Files::None,
            destination: folder.clone(),
            owner: owner.clone(),
            mode: None,
        };
        Action::Copy(folders.iter().map(install).collect())
    }

    pub(super) fn mount(&mut self, text: &str, scope: &Scope) -> Result<Mount> {
        let mut fields = Flags::of_mount(text);
        let kind = fields.take("type").unwrap_or_else(|| "bind".into());
        let is_known = ["bind", "cache", "tmpfs"].contains(&&*kind);
        ensure!(is_known, "a mount of the type `{kind}` is not supported");
        let target =
            absolute(&scope.stage, &fields.take("target").context("a mount needs a target")?);
        if target == "/" {
            bail!("a mount's target cannot be /");
        }
        let said = fields.take("rw").map(|it| it == "true");
        let is_writable =
            said.or(fields.take("ro").map(|it| it != "true")).unwrap_or(kind != "bind");
        let contents = if kind == "bind" {
            let source = fields.take("source").unwrap_or_else(|| ".".into());
            Contents::Bound(self.files(fields.take("from").as_deref(), &[source], &[], scope)?)
        } else {
            // Each build has its own copy of a cache, and only the disk bounds a folder.
            fields.take("sharing");
            fields.take("size");
            let cache =
                (kind == "cache").then(|| fields.take("id").unwrap_or_else(|| target.clone()));
            let owner =
                ["uid", "gid"].map(|id| fields.take(id).unwrap_or_else(|| "0".into())).join(":");
            let mode =
                fields.take_mode("mode")?.unwrap_or(if cache.is_some() { 0o755 } else { 0o1777 });
            Contents::Folder { cache, owner, mode }
        };
        fields.finish().map(|()| Mount { target, is_writable, contents })
    }

    fn files(
        &mut self,
        from: Option<&str>,
        patterns: &[String],
        exclude: &[String],
        scope: &Scope,
    ) -> Result<Files> {
        let Some(from) = from else {
            return self.context.copy(patterns, exclude).map(Files::Bundle);
        };
        let stage = self.origin(from, scope.index)?;
        Ok(Files::Of { stage, patterns: patterns.into(), exclude: exclude.into() })
    }

    fn documents(&self, line: &Line, copying: &Copying, scope: &Scope) -> Result<Vec<Install>> {
        let mut installs = Vec::new();
        for document in &line.documents {
            let text = match document.expands {
                true => expand_text(&document.body, &scope.variables())?,
                false => document.body.clone(),
            };
            let bundle = self.context.document(&document.name, &text)?;
            installs.push(copying.install(Files::Bundle(bundle), false));
        }
        Ok(installs)
    }
}
