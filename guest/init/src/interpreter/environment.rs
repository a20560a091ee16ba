//! Which variables a warm interpreter can take on, and which it would have had to start with.

use std::collections::BTreeMap;

/// The starts of names that the C library, an interpreter, OpenSSL or numpy reads only once.
const READ_AT_START: [&str; 26] = [
    "FORCE_COLOR",
    "GLIBC_",
    "GOTO",
    "HOME",
    "ICU_",
    "LANG",
    "LC_",
    "LD_",
    "LOCPATH",
    "MALLOC_",
    "MKL_",
    "NODE_",
    "NO_COLOR",
    "NPY_",
    "NUMPY_",
    "OMP_",
    "OPENBLAS_",
    "OPENSSL_",
    "PATH",
    "PYENV_",
    "PYTHON",
    "SSL_",
    "TMPDIR",
    "TZ",
    "UV_",
    "VIRTUAL_ENV",
];

/// Whether `env` changes any of those from what this process has.
pub fn is_read_at_start(env: &BTreeMap<String, String>) -> bool {
    let mut changed =
        env.iter().filter(|(name, value)| std::env::var(name).ok().as_ref() != Some(value));
    changed.any(|(name, _)| READ_AT_START.iter().any(|start| name.starts_with(start)))
}
