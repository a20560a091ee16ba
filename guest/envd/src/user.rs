//! For whom a request acts.
//!
//! Its processes run as that user. Its paths start at that home, and what it creates gets that owner,
//! but, as at E2B, no file is closed to it.

use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_accounts::{Account, expand_home};
use http::HeaderMap;
use http::header::AUTHORIZATION;

use crate::error::{Code, Result};
use crate::template;

/// The default, in an image that has this user, unless a template names another.
pub const USUAL: &str = "user";

pub struct User(pub Account);

impl User {
    pub fn named(name: Option<&str>) -> Result<Self> {
        let account = match name.filter(|name| !name.is_empty()) {
            Some(name) => Account::look_up(name),
            None => match template::read()?.user {
                Some(name) => Account::look_up(&name),
                None => Account::look_up(USUAL).or_else(|_| Account::look_up("root")),
            },
        };
        account.map(Self).map_err(|error| Code::Unauthenticated.because(error))
    }

    /// The one of a `Basic` authorization.
    pub fn of_headers(headers: &HeaderMap) -> Result<Self> {
        let encoded =
            headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Basic "));
        let decoded = BASE64_STANDARD.decode(encoded.unwrap_or_default());
        let decoded = decoded.map_err(|error| Code::Unauthenticated.because(error))?;
        Self::named(String::from_utf8_lossy(&decoded).split(':').next())
    }

    pub fn resolve(&self, path: &str) -> PathBuf {
        let home = Path::new(&self.0.home);
        home.join(expand_home(path.as_ref(), home)).components().collect()
    }

    /// Where a process or a cell starts. By default that is the template's folder, or the home.
    pub fn working_folder(&self, cwd: Option<&str>) -> Result<PathBuf> {
        let cwd = match cwd.filter(|cwd| !cwd.is_empty()) {
            None => template::read()?.cwd,
            given => given.map(Into::into),
        };
        Ok(match cwd {
            None if !Path::new(&self.0.home).is_dir() => "/".into(),
            cwd => self.resolve(&cwd.unwrap_or_default()),
        })
    }

    pub fn take(&self, path: &Path) -> io::Result<()> {
        lchown(path, Some(self.0.uid), Some(self.0.gid))
    }

    /// Creates a folder and those above it, as this user's.
    pub fn create_folders(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
        fs::create_dir_all(path)?;
        missing.into_iter().try_for_each(|folder| self.take(folder))
    }
}
