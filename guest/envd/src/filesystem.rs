//! Inspecting, making, moving and removing files. These block.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::entry::Describer;
use crate::error::{Code, Result, cannot, invalid};
use crate::user::User;

/// As JSON values, they would take more memory than a small guest has.
pub const MAX_ENTRIES: usize = 100_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Request {
    path: String,
    depth: usize,
    source: String,
    destination: String,
}

pub type Operation = fn(&Request, &User) -> Result<Value>;

pub fn operation(name: &str) -> Option<Operation> {
    Some(match name {
        "Stat" => |request, user| entry(&user.resolve(&request.path)),
        "MakeDir" => make_folder,
        "Move" => rename,
        "ListDir" => list,
        "Remove" => remove,
        _ => return None,
    })
}

pub fn check_folder(path: &Path) -> Result<()> {
    match path.metadata().map_err(cannot("find", path))?.is_dir() {
        true => Ok(()),
        false => Err(invalid(format_args!("{path:?} is not a folder"))),
    }
}

fn entry(path: &Path) -> Result<Value> {
    match Describer::new().describe(path) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            Err(Code::NotFound.because(format_args!("cannot find {path:?}: {error}")))
        }
        entry => Ok(json!({"entry": entry.map_err(cannot("find", path))?})),
    }
}

fn make_folder(request: &Request, user: &User) -> Result<Value> {
    let path = &user.resolve(&request.path);
    if path.exists() {
        check_folder(path)?;
        return Err(Code::AlreadyExists.because(format_args!("{path:?} exists already")));
    }
    user.create_folders(path).map_err(cannot("create", path))?;
    entry(path)
}

fn rename(request: &Request, user: &User) -> Result<Value> {
    let source = &user.resolve(&request.source);
    let destination = &user.resolve(&request.destination);
    source.symlink_metadata().map_err(cannot("find", source))?;
    user.create_folders(destination.parent().unwrap_or(destination))
        .and_then(|()| fs::rename(source, destination))
        .map_err(cannot("move it to", destination))?;
    entry(destination)
}

fn list(request: &Request, user: &User) -> Result<Value> {
    let path = &user.resolve(&request.path);
    check_folder(path)?;
    let describer = Describer::new();
    let walk = WalkDir::new(path).min_depth(1).max_depth(request.depth.max(1)).sort_by_file_name();
    let mut entries = Vec::new();
    for found in walk {
        if entries.len() == MAX_ENTRIES {
            return Err(invalid(format_args!(
                "{path:?} has over {MAX_ENTRIES} entries at that depth"
            )));
        }
        match found.map_err(Into::into).and_then(|found| describer.describe(found.path())) {
            // It has been deleted since its name was read.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entry => entries.push(entry.map_err(cannot("list", path))?),
        }
    }
    Ok(Value::from_iter([("entries", entries)]))
}

fn remove(request: &Request, user: &User) -> Result<Value> {
    if request.path.is_empty() {
        return Err(invalid("the path is empty"));
    }
    let path = &user.resolve(&request.path);
    let removed = path.symlink_metadata().and_then(|found| match found.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    });
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(cannot("remove", path)(error)),
        _ => Ok(json!({})),
    }
}
