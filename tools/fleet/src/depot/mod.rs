//! Between a monitor's store and the registry. Every call blocks.
//!
//! A bundle goes to the registry as a [`Parcel`]. Each layer is there twice: whole, and as a stub. Another
//! node fetches only the stubs, and then [supplies](Depot::supply) the pages as its guests touch them.
//!
//! Each node has a repository of its own, and all share one for images.

mod bases;
mod blobs;
mod parcel;
mod pieces;
mod supplier;

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use coppice_api::routes::{BUNDLE, FIND_BASE, GET_LAYER, UNBUNDLE};
use coppice_api::{BundleRequest, ErrorKind, LayerId, RECORDS, Subject, UnbundleRequest};
use coppice_client::Client;
use coppice_registry::{Access, Reference, sparse};
use coppice_rootfs::{Blob, Digest};
use coppice_snapshot::format::{Container, write_stub};
use lru::LruCache;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tempfile::TempDir;

use bases::Bases;
pub use blobs::Shelf;
pub use parcel::{Parcel, Published, origin_blob};
use parcel::{ParcelLayer, origin_of};
use pieces::Pieces;

/// The repository for golden snapshots and disk images.
pub const SHARED: &str = "images";
const AT_ONCE: usize = 16;
/// Connections to the registry stay open for about this long without a request.
const KEPT_OPEN: Duration = Duration::from_secs(15);
const LAYERS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

/// Which registry, and where to keep what comes from it.
#[derive(Clone)]
pub struct Settings {
    /// `HOST[:PORT]/PATH`, under which each repository is.
    pub registry: String,
    /// Use no TLS, as on loopback.
    pub plain_http: bool,
    /// This node's repository.
    pub node: String,
    /// A folder of the depot's own.
    pub folder: PathBuf,
    /// The most that fetched pages take there.
    pub cache_bytes: u64,
}

/// A monitor on this host.
#[derive(Clone)]
pub struct LocalStore {
    /// Its control socket.
    pub socket: PathBuf,
    /// A folder for bundles, on its store's file system.
    pub scratch: PathBuf,
}

/// The bytes of blobs that have crossed the network.
#[derive(Clone, Default)]
pub struct Traffic {
    /// To the registry.
    pub sent: Counter,
    /// From it.
    pub received: Counter,
}

/// One node's dealings with the registry.
pub struct Depot {
    /// This node's repository.
    pub own: Arc<Shelf>,
    /// The one named [`SHARED`].
    pub shared: Arc<Shelf>,
    /// So far.
    pub traffic: Traffic,
    settings: Settings,
    pieces: Arc<Pieces>,
    bases: Bases,
    /// By id, size and inode, since a merge writes another file under the same id.
    hashed: Mutex<LruCache<(LayerId, u64, u64), ParcelLayer>>,
    last_fetch: Mutex<Option<Instant>>,
}

impl Depot {
    /// Sends nothing yet.
    pub fn open(settings: Settings) -> Result<Self> {
        let traffic = Traffic::default();
        let own = Arc::new(open_shelf(&settings, &settings.node, &traffic)?);
        let shared = Arc::new(open_shelf(&settings, SHARED, &traffic)?);
        let pieces =
            Pieces::start(own.clone(), settings.folder.join("pieces"), settings.cache_bytes);
        Ok(Self {
            pieces: pieces.context("cannot open the cache of pages")?,
            bases: Bases::open(settings.folder.join("bases"), shared.clone())?,
            hashed: LruCache::new(LAYERS_REMEMBERED).into(),
            last_fetch: Mutex::default(),
            own,
            shared,
            traffic,
            settings,
        })
    }

    /// Another node's repository.
    pub fn shelf(&self, name: &str) -> Result<Shelf> {
        open_shelf(&self.settings, name, &self.traffic)
    }

    /// Sends `shelf` the blobs that it lacks. The parcel still needs a manifest there.
    pub fn pack(
        &self,
        store: &LocalStore,
        subject: Subject,
        suspend: bool,
        shelf: &Shelf,
    ) -> Result<Parcel> {
        let folder = store.new_bundle()?;
        let request =
            BundleRequest { subject, folder: folder.path().into(), suspend: Some(suspend) };
        let bundle = Client::connect(&store.socket)?.call(BUNDLE.at([]), &request)?;
        let bases = in_parallel(&bundle.bases, |image| self.bases.publish(image, shelf))?;
        let layers = in_parallel(&bundle.layers, |&id| self.pack_layer(id, folder.path(), shelf))?;
        let records = File::open(folder.path().join(RECORDS))?;
        let blob = hash(&records)?;
        shelf.upload(&blob, &records)?;
        Ok(Parcel { subject, records: blob, layers, bases, lasting: bundle.lasting })
    }

    fn pack_layer(&self, id: LayerId, folder: &Path, shelf: &Shelf) -> Result<ParcelLayer> {
        let path = folder.join(id.to_string());
        let file = File::open(&path)?;
        let metadata = file.metadata()?;
        let key = (id, metadata.len(), metadata.ino());
        let neighbours = [&*self.own, &*self.shared];
        let known = self.hashed.lock().get(&key).cloned();
        if let Some(layer) = known
            && shelf.find(&layer.pages, &neighbours)?
            && shelf.find(&layer.stub, &neighbours)?
        {
            return Ok(layer);
        }

        let container = Arc::new(Container::open(&path)?);
        let (pages, stub) = match container.origin() {
            Some(origin) => {
                let pages = origin_blob(origin)?;
                anyhow::ensure!(shelf.find(&pages, &neighbours)?, "the registry has lost {origin}");
                (pages, file)
            }
            None => {
                let pages = hash(&file)?;
                let stub = path.with_extension("stub");
                write_stub(&container, &origin_of(&pages), &stub)?;
                if !shelf.find(&pages, &neighbours)? {
                    shelf.upload(&pages, &file)?;
                }
                (pages, File::open(stub)?)
            }
        };
        let packed = tempfile::tempfile_in(folder)?;
        let stub = Blob::write(&packed, |to| sparse::pack(&stub, to, drop))?;
        if !shelf.find(&stub, &neighbours)? {
            shelf.upload(&stub, &packed)?;
        }
        let layer = ParcelLayer { id, pages, stub };
        self.hashed.lock().put(key, layer.clone());
        Ok(layer)
    }

    /// Fetches what the store lacks of a parcel in `from`, but for its pages.
    pub fn fetch(&self, store: &LocalStore, parcel: &Parcel, from: &Shelf) -> Result<Fetched> {
        self.connect_ahead();
        let folder = store.new_bundle()?;
        let mut client = Client::connect(&store.socket)?;
        let mut jobs = vec![Job::Records];
        for layer in &parcel.layers {
            if is_missing(client.call(GET_LAYER.at([&layer.id.to_string()]), &()))? {
                jobs.extend([Job::Stub(layer), Job::Pages(layer)]);
            }
        }
        in_parallel(&jobs, |job| match job {
            Job::Records => from.read(&parcel.records, |blob| {
                Ok(io::copy(blob, &mut File::create(folder.path().join(RECORDS))?).map(drop)?)
            }),
            Job::Stub(layer) => from.read(&layer.stub, |blob| {
                sparse::unpack(blob, &File::create(folder.path().join(layer.id.to_string()))?)
            }),
            Job::Pages(layer) => self.own.take(&layer.pages, from, folder.path()),
        })?;
        let mut request = UnbundleRequest { folder: folder.path().into(), ..Default::default() };
        for base in &parcel.bases {
            if is_missing(client.call(FIND_BASE.at([&base.digest]), &()))? {
                let path = self.bases.fetch(base, from)?;
                request.bases.get_or_insert_default().insert(base.digest.clone(), path);
            }
        }
        Ok(Fetched { request, client, _folder: folder })
    }

    /// The parcel in [`SHARED`] whose manifest has this digest.
    pub fn shared_parcel(&self, digest: &Digest) -> Result<Parcel> {
        self.connect_ahead();
        let document = self.shared.repository.manifest(&digest.to_string())?;
        anyhow::ensure!(
            Blob::of(&document).digest == *digest,
            "the registry sent another manifest"
        );
        Ok(Published::decode(&document)?.parcel)
    }

    /// Fetches the pages that this monitor's guests need, and those of the next on its socket, for as long
    /// as the depot lasts.
    pub fn supply(&self, store: &LocalStore) -> io::Result<()> {
        supplier::start(&self.pieces, &store.socket)
    }

    /// Removes the disk images that no store has taken up.
    pub fn tidy(&self) -> io::Result<()> {
        self.bases.remove_unused()
    }

    /// After a quiet spell, opens the connections that a guest's first pages will need. Their handshakes
    /// then overlap the requests for the manifest and the stubs.
    fn connect_ahead(&self) {
        let last = self.last_fetch.lock().replace(Instant::now());
        if last.is_some_and(|when| when.elapsed() < KEPT_OPEN) {
            return;
        }
        for _ in 0..pieces::THREADS {
            let shelf = self.own.clone();
            // The requests that follow report any failure.
            let _ = thread::Builder::new().spawn(move || shelf.repository.connect());
        }
    }
}

impl Drop for Depot {
    fn drop(&mut self) {
        self.pieces.close();
    }
}

enum Job<'a> {
    Records,
    Stub(&'a ParcelLayer),
    /// They are read from this node's repository, so that no other's clean-up takes them away.
    Pages(&'a ParcelLayer),
}

/// A bundle that is ready for a monitor.
pub struct Fetched {
    /// What the monitor is going to be asked.
    pub request: UnbundleRequest,
    client: Client,
    _folder: TempDir,
}

impl Fetched {
    /// Has the monitor add it.
    pub fn unbundle(mut self) -> Result<(), coppice_client::Error> {
        self.client.call(UNBUNDLE.at([]), &self.request)
    }
}

impl LocalStore {
    fn new_bundle(&self) -> Result<TempDir> {
        let made = fs::create_dir_all(&self.scratch).and_then(|()| TempDir::new_in(&self.scratch));
        made.with_context(|| format!("cannot make a folder in {:?}", self.scratch))
    }
}

fn open_shelf(settings: &Settings, name: &str, traffic: &Traffic) -> Result<Shelf> {
    let text = format!("{}/{name}", settings.registry.trim_end_matches('/'));
    let reference = Reference::parse(&text, settings.plain_http);
    let reference = reference.with_context(|| format!("{text:?} is not a repository"))?;
    Ok(Shelf::new(&reference, settings.plain_http, Access::Delete, traffic.clone()))
}

fn hash(mut file: &File) -> Result<Blob> {
    Blob::write(io::sink(), |to| Ok(io::copy(&mut file, to).map(drop)?))
}

fn is_missing<T>(reply: Result<T, coppice_client::Error>) -> Result<bool> {
    match reply {
        Err(error) if error.is(ErrorKind::NotFound) => Ok(true),
        reply => Ok(reply.map(|_| false)?),
    }
}

/// Keeps the order.
pub fn in_parallel<T: Sync, R: Send>(
    all: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let share = all.len().div_ceil(AT_ONCE).max(1);
    let work_on = |part: &[T]| part.iter().map(&work).collect::<Result<Vec<_>>>();
    thread::scope(|scope| {
        let threads: Vec<_> = all.chunks(share).map(|part| scope.spawn(|| work_on(part))).collect();
        let mut results = Vec::new();
        for thread in threads {
            results.extend(thread.join().ok().context("a thread has failed")??);
        }
        Ok(results)
    })
}
