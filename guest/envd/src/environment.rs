//! The variables that were given when the sandbox, or one of its ancestors, was made.
//!
//! They are in a file, since the server may have come with a snapshot that is older than they are.

use std::collections::BTreeMap;
use std::{fs, io};

const FILE: &str = "/run/coppice-envd.json";

pub type Variables = BTreeMap<String, String>;

pub fn read() -> io::Result<Variables> {
    match fs::read(FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Variables::new()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}

/// Sets those of a JSON object.
pub fn extend(json: &str) -> io::Result<()> {
    let mut variables = read()?;
    variables.extend(serde_json::from_str::<Variables>(json)?);
    let mut file = tempfile::NamedTempFile::new_in("/run")?;
    io::Write::write_all(&mut file, &serde_json::to_vec(&variables)?)?;
    Ok(file.persist(FILE).map(drop)?)
}
