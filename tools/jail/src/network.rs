//! What a jailed monitor needs to give its sandboxes a network: `coppice-net`, which it starts
//! itself, the resolver's configuration, and the certificates that the host trusts.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::flags::Flags;
use crate::root::Root;

const PROGRAM: &str = "coppice-net";
/// Debian's, Red Hat's and SUSE's.
const BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// Each file's path in the jail, the host's if there is one, and its mode.
pub struct Network(Vec<(PathBuf, Option<File>, u32)>);

impl Network {
    pub fn open(flags: &Flags) -> Result<Self> {
        let beside = |program: PathBuf| Some(program.canonicalize().ok()?.with_file_name(PROGRAM));
        let programs = [Some(flags.exec_file()?.0.clone()), std::env::current_exe().ok()];
        let program = first_of(programs.into_iter().flatten().filter_map(beside))?;
        let mut files = vec![(Path::new("/").join(PROGRAM), program, 0o555)];
        // As for `ip netns exec`, a named namespace may have its own.
        let namespace = flags.netns.as_deref().and_then(Path::file_name);
        for name in ["hosts", "resolv.conf"] {
            let own = namespace.map(|namespace| Path::new("/etc/netns").join(namespace).join(name));
            let usual = Path::new("/etc").join(name);
            files.push((usual.clone(), first_of(own.into_iter().chain([usual]))?, 0o444));
        }
        let bundles = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from).into_iter();
        files.push((
            BUNDLES[0].into(),
            first_of(bundles.chain(BUNDLES.map(PathBuf::from)))?,
            0o444,
        ));
        Ok(Self(files))
    }

    pub fn install(self, root: &Root) -> Result<()> {
        root.make_folders(Path::new("/etc/ssl/certs"))?;
        self.0.into_iter().try_for_each(|(path, original, mode)| match original {
            Some(original) => root.install(original, &path, mode),
            None => Ok(()),
        })
    }
}

fn first_of(mut paths: impl Iterator<Item = PathBuf>) -> Result<Option<File>> {
    let open = |path: PathBuf| File::open(&path).with_context(|| format!("cannot open {path:?}"));
    paths.find(|path| path.is_file()).map(open).transpose()
}
