//! What a call takes from its image and its sandbox.

use std::collections::BTreeMap;

use coppice_protocol::{Exec, INIT, Program, WORKDIR};
use serde::{Deserialize, Serialize};

use coppice_api::{ErrorKind, Result};

const MAX_ENV_BYTES: usize = 256 << 10;
const MAX_PATH_BYTES: usize = 4096;

/// An image's settings for calls that have none of their own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Defaults {
    /// Environment variables.
    pub env: BTreeMap<String, String>,
    /// The working directory.
    pub cwd: Option<String>,
    /// Who runs calls.
    pub user: Option<String>,
}

impl Defaults {
    /// Completes `exec`, with the sandbox's own `env` and `cwd` between the image's and the call's.
    ///
    /// Init knows a service by all its settings. So that a warm one is found again, an interpreter
    /// takes only the image's, and any other service none.
    pub fn complete(
        &self,
        exec: &mut Exec,
        env: Option<&BTreeMap<String, String>>,
        cwd: Option<&str>,
    ) {
        let (env, own_cwd) = match builtin(&exec.program) {
            Some("service") => return,
            Some("warm" | "cell") => (None, None),
            _ => (env, cwd),
        };
        let inherited = self.env.iter().chain(env.into_iter().flatten());
        // Of two with one name, init takes the later.
        exec.env.splice(..0, inherited.map(|(name, value)| (name.clone(), value.clone())));
        exec.user = exec.user.take().or_else(|| self.user.clone());
        if exec.cwd.as_ref().is_some_and(|cwd| cwd.starts_with(['/', '~'])) {
            return;
        }
        exec.env.extend(own_cwd.map(|folder| (WORKDIR.into(), folder.into())));
        exec.cwd = match (own_cwd.or(self.cwd.as_deref()), exec.cwd.take()) {
            (Some(base), Some(cwd)) => Some(format!("{base}/{cwd}")),
            (base, cwd) => cwd.or(base.map(Into::into)),
        };
    }
}

/// Which of init's own commands it is.
fn builtin(program: &Program) -> Option<&str> {
    match program {
        Program::Argv(argv) if argv.first()? == INIT => argv.get(1).map(String::as_str),
        _ => None,
    }
}

/// For an environment that every call will get, where a mistake would refuse them all.
pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    let refuse = |why: String| Err(ErrorKind::BadRequest.because(why));
    if env.iter().map(|(name, value)| name.len() + value.len() + 2).sum::<usize>() > MAX_ENV_BYTES {
        return refuse(format!("an environment is at most {} KiB", MAX_ENV_BYTES >> 10));
    }
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) {
            return refuse(format!("{name:?} cannot name an environment variable"));
        } else if value.contains('\0') {
            return refuse(format!("the environment variable {name:?} holds a NUL byte"));
        } else if name.len() + value.len() + 2 > MAX_ENV_BYTES / 2 {
            return refuse(format!("the environment variable {name:?} is over Linux's 128 KiB"));
        }
    }
    Ok(())
}

/// The same for a working folder.
pub fn check_cwd(cwd: &str) -> Result<()> {
    if cwd.starts_with('/') && cwd.len() < MAX_PATH_BYTES && !cwd.contains('\0') {
        return Ok(());
    }
    Err(ErrorKind::BadRequest.because(format_args!(
        "a sandbox's cwd is an absolute path of under {MAX_PATH_BYTES} bytes, not {cwd:?}"
    )))
}
