//! A tenant's secrets. Their values go to the store and to the network helper, and nowhere else.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_api::{Error, ErrorKind, Result, SecretInfo, bad_request};
use coppice_store::Store;
use coppice_uplink::link::Note;
use coppice_uplink::{Authority, Secret};
use parking_lot::Mutex;

use crate::tags::check_name;

const MAX_SECRETS: usize = 10_000;
const MAX_OF_A_SANDBOX: usize = 32;

#[derive(Default)]
pub struct Secrets {
    /// Held while the store is changed.
    writing: Mutex<()>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    authority: Option<Authority>,
    all: BTreeMap<String, Secret>,
}

impl Secrets {
    pub fn read(store: Option<&Arc<Store>>) -> Result<Self> {
        let Some(store) = store else { return Ok(Self::default()) };
        let warn = |error: &_| tracing::warn!("no secret can be used until one is set: {error}");
        let authority = store.read_authority().inspect_err(warn).unwrap_or_default();
        let known = Known { authority, all: store.read_secrets()? };
        Ok(Self { writing: Mutex::default(), known: known.into() })
    }

    pub fn describe_all(&self) -> Vec<SecretInfo> {
        self.known.lock().all.iter().map(|(name, secret)| secret.info(name)).collect()
    }

    /// The first has `new_authority` called.
    pub fn set(
        &self,
        store: &Store,
        name: &str,
        secret: Secret,
        new_authority: impl FnOnce() -> Result<Authority>,
    ) -> Result<()> {
        check_name(name)?;
        let _writing = self.writing.lock();
        let known = self.known.lock();
        if known.all.len() >= MAX_SECRETS && !known.all.contains_key(name) {
            let why = format_args!("there are {MAX_SECRETS} secrets already; delete some");
            return Err(ErrorKind::OverBudget.because(why));
        }
        let has_authority = known.authority.is_some();
        drop(known);
        if !has_authority {
            let authority = new_authority()?;
            store.write_authority(&authority)?;
            self.known.lock().authority = Some(authority);
        }
        store.write_secret(name, Some(&secret))?;
        self.known.lock().all.insert(name.into(), secret);
        Ok(())
    }

    pub fn delete(&self, store: &Store, name: &str) -> Result<()> {
        let _writing = self.writing.lock();
        self.known.lock().check_has(name)?;
        store.write_secret(name, None)?;
        self.known.lock().all.remove(name);
        Ok(())
    }

    /// The certificate that the guest of a new sandbox with these secrets is to trust.
    pub fn certificate_for(&self, names: &[String]) -> Result<String> {
        if names.len() > MAX_OF_A_SANDBOX {
            return Err(bad_request(format_args!(
                "a sandbox has at most {MAX_OF_A_SANDBOX} secrets"
            )));
        }
        let known = self.known.lock();
        names.iter().try_for_each(|name| known.check_has(name))?;
        let lost =
            || ErrorKind::Host.because("the secrets' authority is lost: set one of them again");
        Ok(known.authority.as_ref().ok_or_else(lost)?.certificate.clone())
    }

    /// What the network helper is told for a sandbox that has these.
    pub fn notes(&self, names: &[String]) -> Vec<Note> {
        let known = self.known.lock();
        let authority = known.authority.iter().filter(|_| !names.is_empty()).cloned();
        let note = |name: &String| Note::Secret(name.clone(), known.all.get(name).cloned());
        authority.map(Note::Authority).chain(names.iter().map(note)).collect()
    }
}

impl Known {
    fn check_has(&self, name: &str) -> Result<()> {
        self.all.get(name).map(drop).ok_or_else(|| Error::missing("secret", name))
    }
}
