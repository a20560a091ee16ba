//! API keys, one to a file, and the tokens that they give for single sandboxes.
//!
//! Nothing is cached, so a key stops working when its file is gone, and so do its tokens.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use coppice_api::SandboxId;
use ring::digest::{SHA256, digest};
use ring::hmac;
use ring::rand::SystemRandom;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// E2B's clients take no other kind of key.
const PREFIX: &str = "e2b_";
const ID_DIGITS: usize = 12;

/// The keys of one home.
pub struct Keys(PathBuf);

#[derive(Serialize, Deserialize)]
pub struct Key {
    /// The start of its hash.
    pub id: String,
    pub tenant: String,
    pub created: String,
    sha256: String,
    /// Signs its tokens.
    signer: String,
}

/// What a token opens in its sandbox.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Processes, files and cells, and its servers too.
    Everything,
    /// Its servers.
    Traffic,
}

impl Keys {
    /// Those in its folder `keys`.
    pub fn of(home: &Path) -> Self {
        Self(home.join("keys"))
    }

    /// Returns the key's text too, which is kept nowhere.
    pub(crate) fn create(&self, tenant: &str) -> io::Result<(Key, String)> {
        let text = format!("{PREFIX}{}", random_hex()?);
        let sha256 = hash(&text);
        let key = Key {
            id: sha256[..ID_DIGITS].into(),
            tenant: tenant.into(),
            created: format!("{:.0}", jiff::Timestamp::now()),
            sha256,
            signer: random_hex()?,
        };
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(&serde_json::to_vec(&key)?)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(self.path(&key.id)?)?;
        File::open(&self.0)?.sync_all()?;
        Ok((key, text))
    }

    /// Oldest first.
    pub(crate) fn list(&self) -> io::Result<Vec<Key>> {
        let files = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?,
        };
        let mut keys = Vec::new();
        for file in files {
            keys.extend(file?.file_name().to_str().and_then(|id| self.get(id)));
        }
        keys.sort_by(|a, b| a.created.cmp(&b.created));
        Ok(keys)
    }

    /// Whether any key is this tenant's.
    pub fn has_tenant(&self, tenant: &str) -> bool {
        self.list().is_ok_and(|keys| keys.iter().any(|key| key.tenant == tenant))
    }

    pub(crate) fn revoke(&self, id: &str) -> io::Result<()> {
        fs::remove_file(self.path(id)?)?;
        File::open(&self.0)?.sync_all()
    }

    pub(crate) fn is_revoked(&self, id: &str) -> bool {
        self.path(id).and_then(|path| path.try_exists()).is_ok_and(|exists| !exists)
    }

    pub(crate) fn check(&self, text: &str) -> Option<Key> {
        let sha256 = hash(text.trim());
        self.get(&sha256[..ID_DIGITS]).filter(|key| is_same(&key.sha256, &sha256))
    }

    /// The key that gave this token.
    pub(crate) fn check_token(&self, token: &str, sandbox: SandboxId, scope: Scope) -> Option<Key> {
        self.signer_of(token, &sandbox_subject(sandbox, scope))
    }

    /// The key that signed this subject.
    pub(crate) fn signer_of(&self, token: &str, subject: &str) -> Option<Key> {
        self.get(token.get(..ID_DIGITS)?).filter(|key| is_same(&key.sign(subject), token))
    }

    /// Whether it is a key, or might be a token of one.
    pub(crate) fn is_ours(&self, text: &str) -> bool {
        self.check(text).or_else(|| self.get(text.get(..ID_DIGITS)?)).is_some()
    }

    fn get(&self, id: &str) -> Option<Key> {
        let text = self.path(id).and_then(fs::read).ok()?;
        let unreadable = |error: &_| tracing::warn!("the key {id} cannot be read: {error}");
        serde_json::from_slice(&text).inspect_err(unreadable).ok()
    }

    fn path(&self, id: &str) -> io::Result<PathBuf> {
        let is_id = id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then(|| self.0.join(id)).ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl Key {
    pub fn token(&self, sandbox: SandboxId, scope: Scope) -> String {
        self.sign(&sandbox_subject(sandbox, scope))
    }

    /// A token for one thing. Each kind of subject starts with a word of its own.
    pub fn sign(&self, subject: &str) -> String {
        let signer = hmac::Key::new(hmac::HMAC_SHA256, self.signer.as_bytes());
        let tag = hmac::sign(&signer, subject.as_bytes());
        format!("{}{}", self.id, hex::encode(tag))
    }
}

fn sandbox_subject(sandbox: SandboxId, scope: Scope) -> String {
    format!("{sandbox} {}", scope as u8)
}

/// Takes a time that says nothing of where they differ.
pub fn is_same(a: &str, b: &str) -> bool {
    a.as_bytes().ct_eq(b.as_bytes()).into()
}

pub fn random_hex() -> io::Result<String> {
    let bytes = ring::rand::generate::<[u8; 20]>(&SystemRandom::new());
    bytes.map(|bytes| hex::encode(bytes.expose())).map_err(|_| io::Error::last_os_error())
}

/// A key is random, so a slow hash would add nothing.
fn hash(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_opens_one_scope_of_one_sandbox_until_its_key_is_revoked() {
        let home = tempfile::tempdir().unwrap();
        let keys = Keys::of(home.path());
        let (key, text) = keys.create("acme").unwrap();
        assert!(!fs::read_to_string(keys.path(&key.id).unwrap()).unwrap().contains(&text[4..]));
        let [ours, other] = [1, 2].map(SandboxId::from_bits);
        let token = key.token(ours, Scope::Traffic);

        assert_eq!(keys.check(&text).unwrap().tenant, "acme");
        assert!(keys.check_token(&token, ours, Scope::Traffic).is_some());
        assert!(keys.check_token(&token, ours, Scope::Everything).is_none());
        assert!(keys.check_token(&token, other, Scope::Traffic).is_none());
        assert!(keys.check(&token).is_none());

        keys.revoke(&key.id).unwrap();
        assert!(keys.check(&text).is_none());
        assert!(keys.check_token(&token, ours, Scope::Traffic).is_none());
    }
}
