//! The interface `sandbox-filesystem` of `guest/wit`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use coppice_wasm_wire::Capability;
use docs::agent_runtime::sandbox_filesystem;
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::WasiView;

use super::{Halt, Host};

const MAX_READ: u64 = 8 << 20;

wasmtime::component::bindgen!({
    path: "../../wit",
    imports: { default: trappable },
    exports: { default: async },
    with: { "docs:agent-runtime/sandbox-filesystem.read-only-file": std::fs::File },
});

impl sandbox_filesystem::Host for Host {}

impl sandbox_filesystem::HostReadOnlyFile for Host {
    fn open(&mut self, path: String) -> Result<Result<Resource<File>, String>> {
        let mut attempts = self.folders.granted().filter_map(|folder| {
            Some(open_beneath(folder, Path::new(&path).strip_prefix(folder).ok()?))
        });
        let opened = attempts.find(|opened| !matches!(opened, Err(Errno::XDEV)));
        drop(attempts);
        Ok(match opened.ok_or_else(|| Halt::denied(Capability::Read, &path))? {
            Ok(file) if file.metadata()?.is_file() => Ok(self.ctx().table.push(file)?),
            Ok(_) => Err(format!("{path:?} is not a regular file")),
            Err(error) => Err(format!("cannot open {path:?}: {error}")),
        })
    }

    fn read_bytes(&mut self, file: Resource<File>, len: u64) -> Result<Result<Vec<u8>, String>> {
        let mut bytes = Vec::new();
        let read = self.ctx().table.get(&file)?.take(len.min(MAX_READ)).read_to_end(&mut bytes);
        Ok(read.map(|_| bytes).map_err(|error| format!("cannot read: {error}")))
    }

    fn drop(&mut self, file: Resource<File>) -> Result<()> {
        self.ctx().table.delete(file)?;
        Ok(())
    }
}

/// Fails with `XDEV` if `..` or a link leads out of the folder. A FIFO does not make it wait.
fn open_beneath(folder: &str, path: &Path) -> Result<File, Errno> {
    let folder = open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let path = Path::new(".").join(path);
    openat2(folder, path, flags, Mode::empty(), ResolveFlags::BENEATH).map(File::from)
}
