//! Watching folders, as a stream or by polling.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;
use walkdir::WalkDir;

use crate::entry::Describer;
use crate::error::{Code, Error, Result, cannot};
use crate::filesystem::check_folder;
use crate::user::User;
use crate::{pipe, rpc};

/// As many as the kernel queues.
const MAX_UNREAD: usize = 16_384;
const KINDS: [(ReadFlags, &str); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), "EVENT_TYPE_CREATE"),
    (ReadFlags::MODIFY, "EVENT_TYPE_WRITE"),
    (ReadFlags::DELETE, "EVENT_TYPE_REMOVE"),
    (ReadFlags::MOVED_FROM, "EVENT_TYPE_RENAME"),
    (ReadFlags::ATTRIB, "EVENT_TYPE_CHMOD"),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    path: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

struct Watcher {
    inotify: AsyncFd<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    include_entry: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By watch descriptor, relative to the root.
    folders: HashMap<i32, PathBuf>,
    unread: Vec<Value>,
    /// Why it no longer sees every change.
    failure: Option<Error>,
}

/// Those that are polled, by id, each with the task that keeps up with new folders.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, (Arc<Watcher>, AbortHandle)>>);

pub fn stream(request: &Request, user: &User) -> Result<rpc::Receiver> {
    let watcher = Watcher::new(request, user)?;
    let (sender, receiver) = rpc::channel();
    tokio::spawn(async move {
        sender.send(Ok(json!({"start": {}}))).await.ok()?;
        loop {
            tokio::select! {
                () = watcher.await_change() => {}
                () = sender.closed() => return Some(()),
            }
            match watcher.take() {
                Ok(events) => {
                    for event in events {
                        sender.send(Ok(json!({"filesystem": event}))).await.ok()?;
                    }
                }
                Err(error) => return sender.send(Err(error)).await.ok(),
            }
        }
    });
    Ok(receiver)
}

impl Watchers {
    pub fn create(&self, request: &Request, user: &User) -> Result<Value> {
        let watcher = Arc::new(Watcher::new(request, user)?);
        let theirs = watcher.clone();
        let task = tokio::spawn(async move {
            loop {
                theirs.await_change().await;
                drop(theirs.catch_up());
            }
        });
        let id = format!("w{}", task.id());
        self.0.lock().insert(id.clone(), (watcher, task.abort_handle()));
        Ok(json!({"watcherId": id}))
    }

    pub fn events(&self, request: &Request) -> Result<Value> {
        let watchers = self.0.lock();
        let (watcher, _) = watchers.get(&request.watcher_id).ok_or_else(|| missing(request))?;
        Ok(json!({"events": watcher.take()?}))
    }

    pub fn remove(&self, request: &Request) -> Result<Value> {
        let (_, task) =
            self.0.lock().remove(&request.watcher_id).ok_or_else(|| missing(request))?;
        task.abort();
        Ok(json!({}))
    }
}

impl Watcher {
    fn new(request: &Request, user: &User) -> Result<Self> {
        let root = user.resolve(&request.path);
        check_folder(&root)?;
        let inotify = inotify::init(CreateFlags::CLOEXEC);
        let watcher = Self {
            inotify: pipe::register(inotify.map_err(io::Error::from)?)?,
            root,
            recursive: request.recursive,
            include_entry: request.include_entry,
            state: Mutex::default(),
        };
        watcher.add(&mut watcher.state.lock(), Path::new(""))?;
        Ok(watcher)
    }

    /// Watches a folder, and returns what is in it if it watches that too.
    fn add(&self, state: &mut State, folder: &Path) -> Result<Vec<PathBuf>> {
        let wanted = KINDS.iter().fold(0, |all, (flags, _)| all | flags.bits());
        let flags = WatchFlags::from_bits_retain(wanted) | WatchFlags::EXCL_UNLINK;
        let depth = if self.recursive { usize::MAX } else { 0 };
        let mut contents = Vec::new();
        for found in WalkDir::new(self.root.join(folder)).max_depth(depth).into_iter().flatten() {
            let name = found.path().strip_prefix(&self.root).unwrap_or(found.path());
            if found.depth() > 0 {
                contents.push(name.into());
            }
            if found.depth() == 0 || found.file_type().is_dir() {
                match inotify::add_watch(&self.inotify, found.path(), flags) {
                    Ok(descriptor) => drop(state.folders.insert(descriptor, name.into())),
                    Err(Errno::NOENT) => {}
                    Err(error) => return Err(cannot("watch", found.path())(error.into())),
                }
            }
        }
        Ok(contents)
    }

    async fn await_change(&self) {
        if let Ok(mut ready) = self.inotify.readable().await {
            ready.clear_ready();
        }
    }

    /// All that has happened since the last call.
    fn take(&self) -> Result<Vec<Value>> {
        let mut state = self.catch_up();
        state.failure.clone().map_or_else(|| Ok(std::mem::take(&mut state.unread)), Err)
    }

    fn catch_up(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            if state.failure.is_none() {
                state.failure = self.note(&mut state, &event).err();
            }
        }
        state
    }

    fn note(&self, state: &mut State, event: &inotify::Event) -> Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) || state.unread.len() >= MAX_UNREAD {
            return Err(Code::Internal.because("changes came faster than they were read"));
        } else if flags.contains(ReadFlags::IGNORED) {
            state.folders.remove(&event.wd());
        }
        let kind = KINDS.iter().find(|(known, _)| known.intersects(flags));
        let (Some(folder), Some(name), Some(&(_, kind))) =
            (state.folders.get(&event.wd()), event.file_name(), kind)
        else {
            return Ok(());
        };
        let name = folder.join(OsStr::from_bytes(name.to_bytes()));
        state.unread.push(self.describe(&name, kind));
        if self.recursive && flags.contains(ReadFlags::ISDIR) && flags.intersects(KINDS[0].0) {
            // These were made before their folder was watched.
            let contents = self.add(state, &name)?;
            state.unread.extend(contents.iter().map(|name| self.describe(name, kind)));
        }
        Ok(())
    }

    fn describe(&self, name: &Path, kind: &str) -> Value {
        let mut event = json!({"name": name.to_string_lossy(), "type": kind});
        if self.include_entry
            && let Ok(entry) = Describer::new().describe(&self.root.join(name))
        {
            event["entry"] = entry;
        }
        event
    }
}

fn missing(request: &Request) -> Error {
    Code::NotFound.because(format_args!("there is no watcher {:?}", request.watcher_id))
}
