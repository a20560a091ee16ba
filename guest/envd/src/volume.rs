//! `/volume`: the files of a mounted volume, for someone who may have nothing else of the sandbox.
//!
//! Each request has a thread whose root is the volume, so that no path or link leads out of it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot};
use std::path::{Path, PathBuf};

use http::StatusCode;
use http_body_util::BodyExt;
use jiff::Timestamp;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::fchdir;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::io::ReaderStream;
use walkdir::WalkDir;

use crate::body::{self, Incoming, Request, Response, read_json};
use crate::error::{Code, Result, cannot, invalid};
use crate::filesystem::{MAX_ENTRIES, check_folder};

/// The uid and the gid of `user`.
const USUAL_OWNER: u32 = 1000;
const FILE_MODE: u32 = 0o644;
const FOLDER_MODE: u32 = 0o755;
const PIECE: usize = 256 << 10;

#[derive(Deserialize)]
struct Query {
    /// Where the volume is mounted.
    root: PathBuf,
    path: PathBuf,
    depth: Option<usize>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize)]
struct Change {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

/// `kind` is the last part of the route: `file`, `dir` or `path`.
pub async fn serve(kind: String, request: Request) -> Result<Response> {
    let runtime = Handle::current();
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let _ = sender.send(serve_inside(&kind, request, &runtime));
    })?;
    receiver.await.map_err(|error| Code::Internal.because(error))?
}

/// Changes this thread's root for good.
fn serve_inside(kind: &str, request: Request, runtime: &Handle) -> Result<Response> {
    let (head, body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default();
    let query: Query = serde_urlencoded::from_str(query).map_err(invalid)?;
    let _mount =
        enter(&query.root).map_err(|error| Code::Internal.because(error).context("the volume"))?;
    let path = &Path::new("/").join(coppice_archive::tidy(&query.path));
    let response = match (head.method.as_str(), kind) {
        ("GET", "file") => return read(path),
        ("GET", "dir") => return list(path, query.depth.unwrap_or(1)),
        ("GET", "path") => return entry(path, StatusCode::OK),
        ("PUT", "file") => {
            write(path, &query, body, runtime)?;
            entry(path, StatusCode::CREATED)?
        }
        ("POST", "dir") => {
            make_folder(path, &query)?;
            entry(path, StatusCode::CREATED)?
        }
        ("PATCH", "path") => {
            let change: Change = runtime.block_on(read_json(body))?;
            change.apply(path).map_err(cannot("change", path))?;
            entry(path, StatusCode::OK)?
        }
        ("DELETE", "path") => {
            remove(path)?;
            body::no_content()
        }
        _ => return Err(Code::NotFound.because("there is no such route")),
    };
    rustix::fs::syncfs(File::open("/")?).map_err(io::Error::from)?;
    Ok(response)
}

/// Returns what must be kept open meanwhile.
fn enter(root: &Path) -> io::Result<OwnedFd> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and this keeps that.
    unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    let root = root.canonicalize()?;
    let device = |path: &Path| path.metadata().map(|found| found.dev());
    if device(&root)? == device(root.parent().unwrap_or(&root))? {
        return Err(io::Error::other("its sandbox has unmounted it"));
    }
    // This copy of the mount has nothing that is mounted inside it, such as another volume.
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = open_tree(CWD, &root, flags)?;
    fchdir(&mount)?;
    chroot(".")?;
    Ok(mount)
}

impl Change {
    /// What a new file or folder gets.
    fn for_new(query: &Query, mode: u32) -> Self {
        Self {
            uid: query.uid.or(Some(USUAL_OWNER)),
            gid: query.gid.or(Some(USUAL_OWNER)),
            mode: query.mode.or(Some(mode)),
        }
    }

    fn apply(&self, path: &Path) -> io::Result<()> {
        if self.mode > Some(0o7777) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "a mode is at most 0o7777"));
        }
        chown(path, self.uid, self.gid)?;
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
    }
}

fn read(path: &Path) -> Result<Response> {
    let file = coppice_archive::open_regular(path).map_err(cannot("read", path))?;
    let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file), PIECE);
    Ok(body::streamed("application/octet-stream", pieces))
}

/// The file has no name until it is whole, so a volume that is saved meanwhile does not keep it.
fn write(path: &Path, query: &Query, mut body: Incoming, runtime: &Handle) -> Result<()> {
    let folder = path.parent().ok_or_else(|| invalid("the path names no file"))?;
    if query.force {
        make_missing(folder, query).map_err(cannot("create", folder))?;
    } else {
        check_absent(path)?;
    }
    check_folder(folder)?;
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = rustix::fs::open(folder, flags, Mode::RUSR).map_err(io::Error::from);
    let mut file = File::from(file.map_err(cannot("write", path))?);
    while let Some(frame) = runtime.block_on(body.frame()) {
        let bytes = frame.map_err(invalid)?.into_data().unwrap_or_default();
        file.write_all(&bytes).map_err(cannot("write", path))?;
    }
    let link = |name: &Path| Ok(linkat(&file, "", CWD, name, AtFlags::EMPTY_PATH)?);
    let file = tempfile::Builder::new().make_in(folder, link).map_err(cannot("write", path))?;
    Change::for_new(query, FILE_MODE).apply(file.path()).map_err(cannot("write", path))?;
    let named = if query.force { file.persist(path) } else { file.persist_noclobber(path) };
    named.map(drop).map_err(|failure| cannot("write", path)(failure.error))
}

fn make_folder(path: &Path, query: &Query) -> Result<()> {
    if query.force && path.is_dir() {
        return Ok(());
    }
    check_absent(path)?;
    if query.force {
        make_missing(path.parent().unwrap_or(path), query).map_err(cannot("create", path))?;
    }
    DirBuilder::new().create(path).map_err(cannot("create", path))?;
    Change::for_new(query, FOLDER_MODE).apply(path).map_err(cannot("create", path))
}

/// The folders on the way to something new have its owner, and not its mode.
fn make_missing(folder: &Path, query: &Query) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|step| !step.exists()).collect();
    fs::create_dir_all(folder)?;
    let change = Change { mode: Some(FOLDER_MODE), ..Change::for_new(query, FOLDER_MODE) };
    missing.into_iter().try_for_each(|step| change.apply(step))
}

fn check_absent(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Ok(_) => Err(Code::AlreadyExists.because(format_args!("{path:?} exists already"))),
        Err(_) => Ok(()),
    }
}

fn remove(path: &Path) -> Result<()> {
    if path.parent().is_none() {
        return Err(invalid("the volume's top folder cannot be removed"));
    }
    let is_folder = path.symlink_metadata().map_err(cannot("find", path))?.is_dir();
    let removed = if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.map_err(cannot("remove", path))
}

fn list(path: &Path, depth: usize) -> Result<Response> {
    check_folder(path)?;
    let walk = WalkDir::new(path).min_depth(1).max_depth(depth.max(1)).sort_by_file_name();
    let mut entries = Vec::new();
    for found in walk.into_iter().filter_entry(|found| found.path() != Path::new("/lost+found")) {
        if entries.len() == MAX_ENTRIES {
            let why = format_args!("{path:?} has over {MAX_ENTRIES} entries at that depth");
            return Err(invalid(why));
        }
        match found.map_err(Into::into).and_then(|found| describe(found.path())) {
            // It has been deleted since its name was read.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entry => entries.push(entry.map_err(cannot("list", path))?),
        }
    }
    Ok(body::json(&entries.into()))
}

fn entry(path: &Path, status: StatusCode) -> Result<Response> {
    let mut response = body::json(&describe(path).map_err(cannot("find", path))?);
    *response.status_mut() = status;
    Ok(response)
}

fn describe(path: &Path) -> io::Result<Value> {
    let found = path.symlink_metadata()?;
    let time = |seconds, nanoseconds: i64| {
        Timestamp::new(seconds, nanoseconds.try_into().unwrap_or(0)).unwrap_or_default().to_string()
    };
    let kind = match found.file_type() {
        kind if kind.is_file() => "file",
        kind if kind.is_dir() => "directory",
        kind if kind.is_symlink() => "symlink",
        _ => "unknown",
    };
    let mut entry = json!({
        "name": path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(),
        "path": path.to_string_lossy(),
        "type": kind,
        "size": found.len(),
        "mode": found.mode() & 0o7777,
        "uid": found.uid(),
        "gid": found.gid(),
        "atime": time(found.atime(), found.atime_nsec()),
        "mtime": time(found.mtime(), found.mtime_nsec()),
        "ctime": time(found.ctime(), found.ctime_nsec()),
    });
    if found.is_symlink() {
        entry["target"] = path.read_link()?.to_string_lossy().into();
    }
    Ok(entry)
}
