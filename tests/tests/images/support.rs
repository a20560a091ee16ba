//! Makes layers and images, as a builder would.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, thread};

use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub use crate::disk::Disk;
pub use coppice_tests::*;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const TAR: &str = "application/vnd.oci.image.layer.v1.tar";

/// A tar archive, whose names are written as they are given, however wrong.
#[derive(Clone, Default)]
pub struct Layer(pub Vec<u8>);

impl Layer {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn header(kind: u8, path: impl AsRef<[u8]>, mode: u32, size: u64) -> Header {
        let mut header = Header::new_ustar();
        let path = path.as_ref();
        header.as_old_mut().name[..path.len()].copy_from_slice(path);
        header.set_entry_type(EntryType::new(kind));
        header.set_mode(mode);
        header.set_size(size);
        header.set_mtime(1_700_000_000);
        header.set_cksum();
        header
    }

    pub fn member(mut self, mut header: Header, contents: &[u8]) -> Self {
        header.set_cksum();
        self.0.extend(header.as_bytes().iter().chain(contents));
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn with_mode(self, path: impl AsRef<[u8]>, mode: u32, contents: impl AsRef<[u8]>) -> Self {
        let contents = contents.as_ref();
        self.member(Self::header(b'0', path, mode, contents.len() as u64), contents)
    }

    pub fn file(self, path: impl AsRef<[u8]>, contents: impl AsRef<[u8]>) -> Self {
        self.with_mode(path, 0o644, contents)
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.member(Self::header(b'5', path, mode, 0), b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.pax(&[("linkpath", target.as_bytes())]).member(Self::header(b'1', path, 0o644, 0), b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.pax(&[("linkpath", target.as_bytes())]).member(Self::header(b'2', path, 0o777, 0), b"")
    }

    /// Records for the next member.
    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(records.iter().copied()).unwrap();
        Self([self.0, builder.get_ref().clone()].concat())
    }

    /// What GNU tar makes of a folder, with these flags.
    pub fn of_folder(folder: &Path, flags: &str) -> Self {
        let mut tar = Command::new("tar");
        tar.args(flags.split_whitespace()).arg("-cC").arg(folder).arg(".");
        Self(filter(&mut tar, b""))
    }
}

/// The output of a command that must succeed.
#[track_caller]
pub fn filter(command: &mut Command, input: &[u8]) -> Vec<u8> {
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stdout));
    output.stdout
}

/// With `gzip` or `zstd`.
pub fn compress(program: &str, bytes: &[u8]) -> Vec<u8> {
    filter(Command::new(program).arg("-1"), bytes)
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut rng = Rng(seed);
    (0..length).map(|_| 1 + rng.below(255) as u8).collect()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

pub fn config(layers: &[Layer], settings: Value) -> Value {
    let diff_ids: Vec<_> = layers.iter().map(|layer| digest(&layer.0)).collect();
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    json!({"os": "linux", "architecture": "amd64", "config": settings, "rootfs": rootfs})
}

/// Debian's `busybox` or `runc`.
pub fn program(name: &str) -> Vec<u8> {
    let folder = filter(&mut Command::new(checkout().join("tools/lib/containers")), b"");
    fs::read(Path::new(str::from_utf8(&folder).unwrap().trim_end()).join(name)).unwrap()
}

/// An OCI image layout in a folder.
pub struct Layout(TempDir);

impl Layout {
    pub fn empty() -> Self {
        let layout = Self(TempDir::with_prefix("coppice-").unwrap());
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        layout
    }

    /// With one image.
    pub fn of(layers: &[Layer], settings: Value) -> Self {
        let layout = Self::empty();
        layout.list(&[layout.image(layers, &config(layers, settings))]);
        layout
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn blob_path(&self, digest: &str) -> PathBuf {
        self.path().join("blobs").join(digest.replace(':', "/"))
    }

    /// Returns its descriptor, as the next two do.
    pub fn blob(&self, kind: &str, bytes: impl AsRef<[u8]>) -> Value {
        let bytes = bytes.as_ref();
        fs::write(self.blob_path(&digest(bytes)), bytes).unwrap();
        json!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len()})
    }

    /// A manifest or an index.
    pub fn document(&self, kind: &str, mut fields: Value) -> Value {
        fields["schemaVersion"] = json!(2);
        fields["mediaType"] = json!(kind);
        self.blob(kind, fields.to_string())
    }

    pub fn image(&self, layers: &[Layer], config: &Value) -> Value {
        let layers: Vec<_> = layers.iter().map(|layer| self.blob(TAR, &layer.0)).collect();
        let config = self.blob(CONFIG, config.to_string());
        self.document(MANIFEST, json!({"config": config, "layers": layers}))
    }

    pub fn list(&self, manifests: &[Value]) {
        let index = json!({"schemaVersion": 2, "manifests": manifests});
        fs::write(self.path().join("index.json"), index.to_string()).unwrap();
    }

    /// Pushes a manifest or an index, and all below it.
    pub fn push(&self, descriptor: &Value, host: &str, repository: &str, tag: &str) {
        let read =
            |descriptor: &Value| fs::read(self.blob_path(&text(&descriptor["digest"]))).unwrap();
        let document: Value = serde_json::from_slice(&read(descriptor)).unwrap();
        let each = |field: &str| document[field].as_array().into_iter().flatten();
        for listed in each("manifests") {
            self.push(listed, host, repository, &text(&listed["digest"]));
        }
        for blob in each("layers").chain(document.get("config")) {
            let opened = http(host, &format!("POST /v2/{repository}/blobs/uploads/"), "", b"");
            let place = opened.lines().find_map(|line| line.strip_prefix("Location: ")).unwrap();
            let put = format!("PUT {place}&digest={}", text(&blob["digest"]));
            http(host, &put, "application/octet-stream", &read(blob));
        }
        let put = format!("PUT /v2/{repository}/manifests/{tag}");
        http(host, &put, &text(&descriptor["mediaType"]), &read(descriptor));
    }
}

#[track_caller]
fn http(host: &str, request: &str, kind: &str, body: &[u8]) -> String {
    let mut stream = TcpStream::connect(host).unwrap();
    let mut reply = String::new();
    let length = body.len();
    let headers = format!("Host: {host}\r\nContent-Type: {kind}\r\nContent-Length: {length}");
    write!(stream, "{request} HTTP/1.0\r\n{headers}\r\n\r\n").unwrap();
    stream.write_all(body).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.0 20"), "{request}: {reply}");
    reply
}

/// One who has no default image, and so can start no monitor.
pub fn user() -> User {
    let user = User::new("a user's home");
    let cache = user.home.join("cache");
    user.with("COPPICE_CACHE", cache)
}

/// Things to do with images.
pub trait Images {
    /// `coppice` with the words of `line`, and then these.
    fn try_with(&self, line: &str, words: &[&str]) -> Ran;
    fn try_import(&self, path: &Path, flags: &str) -> Ran;
    fn description(&self, name: &str) -> Value;
    /// An image's disk, which must be sound.
    fn disk(&self, name: &str) -> Disk;
    /// The paths in the folder of images, but for the default image's.
    fn files(&self) -> Vec<String>;
}

impl Images for User {
    fn try_with(&self, line: &str, words: &[&str]) -> Ran {
        self.command(line).args(words).output().unwrap().into()
    }

    fn try_import(&self, path: &Path, flags: &str) -> Ran {
        self.try_with(&format!("image import {flags}"), &[path.to_str().unwrap()])
    }

    fn description(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.home.join(format!("images/{name}.json"))).unwrap())
            .unwrap()
    }

    #[track_caller]
    fn disk(&self, name: &str) -> Disk {
        Disk::checked(self.home.join("images").join(text(&self.description(name)["rootfs"])))
    }

    fn files(&self) -> Vec<String> {
        let mut find = Command::new("find");
        find.arg(&self.home).args(["-path", "*/images/*", "-type", "f", "-printf", "%P\n"]);
        let found = String::from_utf8(filter(&mut find, b"")).unwrap();
        let found = found.lines().map(|path| path.trim_start_matches("images/"));
        let mut files: Vec<_> =
            found.filter(|&path| path != "default.json").map(String::from).collect();
        files.sort_unstable();
        files
    }
}

/// The disk of an image with these layers, and the user who owns it.
#[track_caller]
pub fn flatten(layers: &[Layer]) -> (Disk, User) {
    let user = user();
    user.try_import(Layout::of(layers, Value::Null).path(), "--name x").ends(0, "");
    (user.disk("x"), user)
}
