//! `trust`: has the image's programs trust the certificate on stdin, and prints the variables for
//! those that bring a list of their own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// Where the tools that rebuild a bundle find it again.
const ANCHORS: [&str; 2] = [
    "/usr/local/share/ca-certificates/coppice.crt",
    "/etc/pki/ca-trust/source/anchors/coppice.crt",
];
/// Debian's and Alpine's, Red Hat's, and SUSE's.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
const NAME_A_BUNDLE: [&str; 4] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"];

pub fn run() -> Result<()> {
    let certificate = io::read_to_string(io::stdin())?;
    let [anchor, red_hats] = ANCHORS.map(Path::new);
    put(anchor, &certificate)?;
    if red_hats.parent().is_some_and(Path::is_dir) {
        put(red_hats, &certificate)?;
    }
    let mut variables = format!("NODE_EXTRA_CA_CERTS={}\n", anchor.display());
    let bundles: Vec<_> = BUNDLES.into_iter().filter(|path| Path::new(path).is_file()).collect();
    for bundle in &bundles {
        add(bundle, &certificate).with_context(|| format!("cannot add to {bundle}"))?;
    }
    match bundles.first() {
        Some(bundle) => variables.extend(NAME_A_BUNDLE.map(|name| format!("{name}={bundle}\n"))),
        // Named in those variables, a bundle with ours alone would take every other host away.
        None => put(Path::new(BUNDLES[0]), &certificate)?,
    }
    Ok(io::stdout().write_all(variables.as_bytes())?)
}

fn put(path: &Path, certificate: &str) -> Result<()> {
    let write =
        || path.parent().map_or(Ok(()), fs::create_dir_all).and(fs::write(path, certificate));
    write().with_context(|| format!("cannot write {path:?}"))
}

fn add(bundle: &str, certificate: &str) -> io::Result<()> {
    if String::from_utf8_lossy(&fs::read(bundle)?).contains(certificate) {
        return Ok(());
    }
    write!(File::options().append(true).open(bundle)?, "\n{certificate}")
}
