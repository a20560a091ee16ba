//! WASI's files: the granted folders, and a halt for any path outside them.
//!
//! Wasmtime keeps a tool inside its folders, but only answers with an error. So every function that
//! takes a path is wrapped, to turn that error into a denial. A C library does not even ask about a
//! path for which it has no folder, so `/` is always given: as a decoy that is empty for good.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use coppice_wasm_wire::Capability::{self, Read, Write};
use wasmtime::component::{self, Resource};
use wasmtime::error::Context;
use wasmtime::{AsContextMut, Caller, Linker, Result, format_err};
use wasmtime_wasi::filesystem::{Descriptor, WasiFilesystemView};
use wasmtime_wasi::p1::types::{Errno, Oflags, Rights};
use wasmtime_wasi::p1::wasi_snapshot_preview1::{self as p1, WasiSnapshotPreview1};
use wasmtime_wasi::p2::bindings::filesystem::types::{
    DescriptorFlags, ErrorCode, HostDescriptor, NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::{FsPerms, WasiCtxBuilder, WasiView};
use wiggle::GuestMemory;

use super::{Halt, Host, WASI};

/// A folder that has been removed, so nothing can ever be in it.
static DECOY: LazyLock<std::io::Result<File>> = LazyLock::new(|| {
    let path = format!("/dev/shm/coppice-wasm.{:x}", rand::random::<u64>());
    fs::create_dir(&path)?;
    let folder = File::open(&path);
    fs::remove_dir(&path).and(folder)
});

/// The preopened folders, in the order of their descriptors.
#[derive(Default)]
pub struct Folders(Vec<Folder>);

struct Folder {
    name: String,
    /// Where it really is, which only the decoy's name does not say.
    path: String,
}

impl Folders {
    pub fn preopen(
        wasi: &mut WasiCtxBuilder,
        mut read: Vec<String>,
        write: Vec<String>,
    ) -> Result<Self> {
        // A C library picks the longest match, which must not take away a right.
        read.retain(|folder| !write.iter().any(|wider| Path::new(folder).starts_with(wider)));
        let read = read.into_iter().map(|name| (name.clone(), name, FsPerms::ReadOnly));
        let write = write.into_iter().map(|name| (name.clone(), name, FsPerms::ReadWrite));
        let mut all: Vec<_> = read.chain(write).collect();
        if all.iter().all(|(name, ..)| name != "/") {
            let decoy = DECOY.as_ref().map_err(|why| format_err!("cannot use /dev/shm: {why}"))?;
            let path = format!("/proc/self/fd/{}", decoy.as_raw_fd());
            all.push(("/".into(), path, FsPerms::ReadOnly));
        }
        let open = |(name, path, rights): (String, String, _)| {
            let opened = wasi.preopened_dir(&path, &name, rights);
            opened.with_context(|| format!("cannot open the granted folder {name:?}"))?;
            Ok(Folder { name, path })
        };
        all.into_iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn granted(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|folder| !folder.is_decoy()).map(|folder| folder.name.as_str())
    }

    fn by_number(&self, descriptor: i32) -> Option<&Folder> {
        self.0.get(usize::try_from(descriptor).ok()?.checked_sub(3)?)
    }

    fn by_identity(&self, descriptor: &Descriptor) -> Option<&Folder> {
        let Descriptor::Dir(folder) = descriptor else { return None };
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let wanted = folder.dir.metadata().map(identity).ok()?;
        self.0.iter().find(|folder| fs::metadata(&folder.path).map(identity).ok() == Some(wanted))
    }
}

impl Folder {
    fn is_decoy(&self) -> bool {
        self.name != self.path
    }
}

/// Halts a call whose use of these paths has failed, if that was for want of a grant.
fn judge(need: Capability, refused: bool, paths: &[(Option<&Folder>, &str)]) -> Result<()> {
    if !refused && !paths.iter().any(|(folder, _)| folder.is_some_and(Folder::is_decoy)) {
        return Ok(());
    }
    let whole = |&(folder, path): &(Option<&Folder>, &str)| {
        Path::new(folder.map_or("", |folder| &folder.name)).join(path).display().to_string()
    };
    Err(Halt::denied(need, &paths.iter().map(whole).collect::<Vec<_>>().join(" -> ")))
}

/// A path in a module's memory.
fn text(memory: &[u8], at: i32, length: i32) -> &str {
    let at = at.cast_unsigned() as usize;
    let length = length.cast_unsigned() as usize;
    let bytes = memory.get(at..at + length.min(4096)).unwrap_or_default();
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

pub fn guard_modules(linker: &mut Linker<Host>) -> Result<()> {
    macro_rules! guard {
        ($($name:ident($($argument:ident),*): $need:expr, $([$dir:ident, $at:ident, $len:ident]),+;)*) => {$(
            linker.func_wrap_async(
                "wasi_snapshot_preview1",
                stringify!($name),
                |mut caller: Caller<'_, Host>, ($($argument,)*)| Box::new(async move {
                    let memory = caller.get_export("memory").and_then(|export| export.into_memory());
                    let memory = memory.context("the module exports no `memory`")?;
                    let fuel = caller.as_context_mut().hostcall_fuel();
                    let (memory, host) = memory.data_and_store_mut(&mut caller);
                    host.wasi.set_hostcall_fuel(fuel);
                    let mut view = GuestMemory::Unshared(memory);
                    let errno = p1::$name(&mut host.wasi, &mut view, $($argument),*).await?;
                    if errno != Errno::Success as i32 {
                        let paths = [$((host.folders.by_number($dir), text(memory, $at, $len))),+];
                        judge($need, errno == Errno::Perm as i32, &paths)?;
                    }
                    Ok(errno)
                }),
            )?;
        )*};
    }
    fn opening(how: i32, rights: i64) -> Capability {
        let creates = how & i32::from((Oflags::CREAT | Oflags::TRUNC).bits()) != 0;
        if creates || rights.cast_unsigned() & Rights::FD_WRITE.bits() != 0 { Write } else { Read }
    }
    guard! {
        path_open(dir, follow, at, len, how, rights, inherited, flags, out):
            opening(how, rights), [dir, at, len];
        path_filestat_get(dir, follow, at, len, out): Read, [dir, at, len];
        path_readlink(dir, at, len, buffer, size, out): Read, [dir, at, len];
        path_create_directory(dir, at, len): Write, [dir, at, len];
        path_remove_directory(dir, at, len): Write, [dir, at, len];
        path_unlink_file(dir, at, len): Write, [dir, at, len];
        path_filestat_set_times(dir, follow, at, len, accessed, modified, which):
            Write, [dir, at, len];
        path_symlink(target, target_len, dir, at, len): Write, [dir, at, len];
        path_rename(dir, at, len, to_dir, to, to_len): Write, [dir, at, len], [to_dir, to, to_len];
        path_link(dir, follow, at, len, to_dir, to, to_len):
            Write, [dir, at, len], [to_dir, to, to_len];
    }
    Ok(())
}

pub fn guard_components(linker: &mut component::Linker<Host>) -> Result<()> {
    type Dir = Resource<Descriptor>;
    let mut types = linker.instance(&format!("wasi:filesystem/types@{WASI}"))?;
    macro_rules! guard {
        ($($name:ident($($argument:ident: $type:ty),*): $need:expr, $([$dir:ident, $path:ident]),+;)*) => {$(
            types.func_wrap_async(
                &format!("[method]descriptor.{}", stringify!($name).replace('_', "-")),
                |mut store, ($($argument,)*): ($($type,)*)| Box::new(async move {
                    let host = store.data_mut();
                    let paths = [$((Dir::new_borrow($dir.rep()), $path.clone())),+];
                    let error = match host.filesystem().$name($($argument),*).await {
                        Ok(value) => return Ok((Ok(value),)),
                        Err(error) => error.downcast()?,
                    };
                    let table = host.wasi.ctx().table;
                    let folders = &host.folders;
                    let folder = |dir| folders.by_identity(table.get(dir).ok()?);
                    let paths = paths.each_ref().map(|(dir, path)| (folder(dir), path.as_str()));
                    judge($need, error == ErrorCode::NotPermitted, &paths)?;
                    Ok((Err(error),))
                }),
            )?;
        )*};
    }
    fn opening(how: OpenFlags, flags: DescriptorFlags) -> Capability {
        let creates = how.intersects(OpenFlags::CREATE | OpenFlags::TRUNCATE);
        if creates || flags.contains(DescriptorFlags::WRITE) { Write } else { Read }
    }
    guard! {
        open_at(dir: Dir, follow: PathFlags, path: String, how: OpenFlags, flags: DescriptorFlags):
            opening(how, flags), [dir, path];
        stat_at(dir: Dir, follow: PathFlags, path: String): Read, [dir, path];
        metadata_hash_at(dir: Dir, follow: PathFlags, path: String): Read, [dir, path];
        readlink_at(dir: Dir, path: String): Read, [dir, path];
        create_directory_at(dir: Dir, path: String): Write, [dir, path];
        remove_directory_at(dir: Dir, path: String): Write, [dir, path];
        unlink_file_at(dir: Dir, path: String): Write, [dir, path];
        set_times_at(dir: Dir, follow: PathFlags, path: String, a: NewTimestamp, m: NewTimestamp):
            Write, [dir, path];
        symlink_at(dir: Dir, target: String, path: String): Write, [dir, path];
        rename_at(dir: Dir, path: String, to_dir: Dir, to: String): Write, [dir, path], [to_dir, to];
        link_at(dir: Dir, follow: PathFlags, path: String, to_dir: Dir, to: String):
            Write, [dir, path], [to_dir, to];
    }
    Ok(())
}
