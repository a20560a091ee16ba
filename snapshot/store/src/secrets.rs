//! Secrets, and the authority whose certificates let the network helper put them in requests.

use std::collections::BTreeMap;

use coppice_api::Result;
use coppice_snapshot::format::{Container, Tag};
use coppice_uplink::{Authority, Secret};
use serde::Serialize;

use crate::Store;
use crate::folder::{AUTHORITY, RECORD, SECRETS, named_record};

const CONTENTS: Tag = Tag(*b"scrt", 0);

impl Store {
    /// Reads every secret. One that is damaged is left out, and can be set again.
    pub fn read_secrets(&self) -> Result<BTreeMap<String, Secret>> {
        let read = |file: String| {
            let name = file.strip_suffix(RECORD)?;
            let secret = Container::open(&self.folder.path(SECRETS, &file));
            let secret = secret.and_then(|file| file.decode(CONTENTS));
            let warn = |_: &_| tracing::warn!("the secret {name:?} cannot be read: set it again");
            Some((name.into(), secret.inspect_err(warn).ok()?))
        };
        Ok(self.folder.list(SECRETS)?.into_iter().filter_map(read).collect())
    }

    /// Writes or deletes a secret, durably. Its name must be safe in a path.
    pub fn write_secret(&self, name: &str, secret: Option<&Secret>) -> Result<()> {
        match secret {
            Some(secret) => self.write_private(named_record(name), secret),
            None => Ok(self.folder.remove(SECRETS, &[named_record(name)])?),
        }
    }

    /// Reads the authority, if there is one yet.
    pub fn read_authority(&self) -> Result<Option<Authority>> {
        let path = self.folder.path(SECRETS, AUTHORITY);
        Ok(path.exists().then(|| Container::open(&path)?.decode(CONTENTS)).transpose()?)
    }

    /// Writes it, durably.
    pub fn write_authority(&self, authority: &Authority) -> Result<()> {
        self.write_private(AUTHORITY.into(), authority)
    }

    fn write_private(&self, file: String, contents: &impl Serialize) -> Result<()> {
        let mut batch = self.folder.batch();
        batch.write(SECRETS, file, |writer| writer.encode(CONTENTS, contents))?;
        Ok(batch.commit()?)
    }
}
