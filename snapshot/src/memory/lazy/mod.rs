//! Memory that is read when it is first touched.
//!
//! Its base is a memfd that starts as all holes. Windows of it are filled once, for every VM that
//! maps it. Each such VM has a [`Pager`], which hears of a touched hole through userfaultfd.

mod external;
mod pager;

use std::ops::Range;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{Advice, UserfaultfdFlags, madvise};
use userfaultfd::{Uffd, UffdBuilder};

use crate::format::{Delta, WINDOW, Window};
use crate::index::Index;
use crate::mapping::Mapping;
use crate::{Error, Memory, PAGE_SIZE, Page, PageNumber, ZERO_PAGE, covers};
pub use external::External;
pub use pager::{Faults, Pager};

/// The most windows in a working set: 128 MiB.
const MAX_WORKING_SET: usize = 2048;

/// Pages read on behalf of guests, for a tenant's metrics.
#[derive(Default)]
pub struct Paging {
    /// Because one was waiting.
    pub faulted: AtomicU64,
    /// Ahead of need.
    pub prefetched: AtomicU64,
}

/// Counts the guests of one base that are waiting for a stub's pages.
#[derive(Clone, Default)]
pub struct Waiters(Arc<AtomicUsize>);

impl Waiters {
    /// Whether there are any.
    pub fn any(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }

    fn count_during<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Ordering::Relaxed);
        let outcome = wait();
        self.0.fetch_sub(1, Ordering::Relaxed);
        outcome
    }
}

/// Whether this process may handle the kernel's page faults, and if not, why.
pub fn check_userfaultfd() -> Result<(), Error> {
    new_uffd().map(drop)
}

fn new_uffd() -> Result<Uffd, Error> {
    // It is KVM that touches the pages, from the kernel.
    let mut builder = UffdBuilder::new();
    match builder.close_on_exec(true).non_blocking(true).user_mode_only(false).create() {
        // The builder makes the system call only if the device does not exist.
        Err(userfaultfd::Error::OpenDevUserfaultfd(closed)) => uffd_by_system_call().map_err(|errno| {
            Error::Paging(format!(
                "cannot open /dev/userfaultfd: {closed}; and the userfaultfd call failed: {errno}"
            ))
        }),
        created => created.map_err(failed),
    }
}

fn uffd_by_system_call() -> rustix::io::Result<Uffd> {
    /// The version, the features wanted, and the requests offered.
    type Handshake = [u64; 3];
    const UFFD_API: u8 = 0xaa;
    const UFFDIO_API: Opcode = opcode::read_write::<Handshake>(UFFD_API, 0x3f);
    let mut handshake: Handshake = [UFFD_API.into(), 0, 0];
    // SAFETY: the request updates one `Handshake`, and the descriptor has no other owner.
    unsafe {
        let fd = rustix::mm::userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK)?;
        ioctl(&fd, Updater::<UFFDIO_API, Handshake>::new(&mut handshake))?;
        Ok(Uffd::from_raw_fd(fd.into_raw_fd()))
    }
}

fn failed(error: userfaultfd::Error) -> Error {
    use userfaultfd::Error::{CopyFailed, SystemError};
    Error::Paging(match error {
        SystemError(errno) | CopyFailed(errno) => format!("userfaultfd failed: {errno}"),
        other => format!("userfaultfd failed: {other}"),
    })
}

/// Has `uffd` hear of every touched hole in this range.
fn watch(uffd: &Uffd, start: *mut u8, len: usize) -> Result<(), Error> {
    // A huge page would make the holes around a filled window read as zeros. This advice fails only
    // on a kernel that has none.
    // SAFETY: it changes no contents.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxNoHugepage) };
    uffd.register(start.cast(), len).map(drop).map_err(failed)
}

/// Somewhere that pages come from.
#[derive(Clone)]
pub(crate) enum Level {
    Stored(Arc<Delta>),
    Pages(Index),
    /// One that is not lazy itself, and the ranges of its base that are not holes.
    Memory(Memory, Arc<[Range<u32>]>),
    External(Arc<External>),
}

/// Levels, newest first. A page that none has is zeros.
#[derive(Clone, Default)]
pub(crate) struct Source(pub Vec<Level>);

impl Source {
    /// Whether the window is zeros, as far as can be told without reading it.
    pub fn is_blank(&self, window: u32) -> bool {
        self.0.iter().all(|level| match level {
            Level::Stored(delta) => !delta.touches(window),
            Level::Pages(index) => pages(window).all(|(_, page)| index.get(page).is_none()),
            Level::Memory(memory, extents) => {
                pages(window).all(|(_, page)| is_hole(memory, extents, page))
            }
            Level::External(_) => false,
        })
    }

    /// Has the stubs among its levels fetch these windows ahead of need.
    pub fn expect(&self, windows: impl Iterator<Item = u32> + Clone) {
        self.stubs().for_each(|delta| delta.expect(windows.clone()));
    }

    fn stubs(&self) -> impl Iterator<Item = &Arc<Delta>> {
        self.0.iter().filter_map(|level| match level {
            Level::Stored(delta) if delta.is_remote() => Some(delta),
            _ => None,
        })
    }

    pub fn read(&self, window: u32, into: &mut Window) -> Result<(), Error> {
        into.present = 0;
        for level in &self.0 {
            match level {
                _ if into.present == u16::MAX => break,
                Level::Stored(delta) => delta.gather(window, into)?,
                Level::Pages(index) => {
                    let found = pages(window).filter_map(|(n, page)| Some((n, index.get(page)?)));
                    found.for_each(|(n, page)| into.offer(n, page));
                }
                Level::Memory(memory, extents) => {
                    memory.base().check()?;
                    for (n, page) in
                        pages(window).filter(|&(_, page)| !is_hole(memory, extents, page))
                    {
                        into.offer(n, memory.page(page)?);
                    }
                }
                Level::External(external) => external.gather(window, into)?,
            }
        }
        (0..WINDOW).for_each(|n| into.offer(n, &ZERO_PAGE));
        Ok(())
    }
}

/// To read a memfd's hole would be to fill it.
fn is_hole(memory: &Memory, extents: &[Range<u32>], page: PageNumber) -> bool {
    memory.is_base(page) && !covers(extents, page)
}

fn pages(window: u32) -> impl Iterator<Item = (u32, PageNumber)> {
    (0..WINDOW).map(move |n| (n, PageNumber(window * WINDOW + n)))
}

/// The part of a lazy base that fills it.
pub(crate) struct Lazy {
    pub source: Source,
    /// Only if that has stubs.
    pub waiters: Option<Waiters>,
    /// A bit for each window.
    filled: Box<[AtomicU64]>,
    /// Filling goes through `UFFDIO_COPY`, which shows a page only once it is whole.
    filler: Mutex<(Uffd, Window)>,
    /// The windows that guests have needed, in order, beginning with those of earlier runs.
    working_set: Mutex<Vec<u32>>,
}

impl Lazy {
    /// `mapping` must be a shared one of the base.
    pub fn new(
        source: Source,
        mapping: &Mapping,
        mut working_set: Vec<u32>,
    ) -> Result<Self, Error> {
        let uffd = new_uffd()?;
        let windows = mapping.len() / WINDOW as usize;
        watch(&uffd, mapping.page(0).cast(), mapping.len() * PAGE_SIZE)?;
        working_set.retain(|&window| (window as usize) < windows);
        working_set.truncate(MAX_WORKING_SET);
        let filled = (0..windows.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        source.expect(working_set.iter().copied());
        let waiters = source.stubs().next().map(|_| Waiters::default());
        Ok(Self {
            source,
            waiters,
            filled,
            filler: Mutex::new((uffd, Window::new())),
            working_set: working_set.into(),
        })
    }

    pub fn is_filled(&self, window: u32) -> bool {
        self.filled[window as usize / 64].load(Ordering::Acquire) & 1 << (window % 64) != 0
    }

    /// Makes sure that the window is filled. Returns whether this call did it.
    pub fn fill(&self, mapping: &Mapping, window: u32) -> Result<bool, Error> {
        self.fill_around(mapping, PageNumber(window * WINDOW), || ())
    }

    /// The same for the window of `page`. That page comes first, and `arrived` is called before the
    /// rest, which take most of the time. It is not called if the window was filled already.
    fn fill_around(
        &self,
        mapping: &Mapping,
        page: PageNumber,
        arrived: impl FnOnce(),
    ) -> Result<bool, Error> {
        let window = page.0 / WINDOW;
        // A stub is read before the lock is taken, so that no guest waits for another's pages.
        let mut fetched = None;
        if self.waiters.is_some() && !self.is_filled(window) {
            self.source.read(window, fetched.insert(Window::new()))?;
        }
        let (uffd, buffer) = &mut *self.filler.lock();
        if self.is_filled(window) {
            return Ok(false);
        }
        match fetched {
            Some(fetched) => *buffer = fetched,
            None => self.source.read(window, buffer)?,
        }
        let (before, rest) = buffer.pages.split_at((page.0 % WINDOW) as usize);
        let (wanted, after) = rest.split_at(1);
        copy(uffd, mapping, page.0, wanted)?;
        arrived();
        copy(uffd, mapping, page.0 + 1, after)?;
        copy(uffd, mapping, window * WINDOW, before)?;
        self.filled[window as usize / 64].fetch_or(1 << (window % 64), Ordering::Release);
        Ok(true)
    }

    pub fn working_set(&self) -> Vec<u32> {
        self.working_set.lock().clone()
    }

    fn note_needed(&self, window: u32) {
        let mut working_set = self.working_set.lock();
        if working_set.len() < MAX_WORKING_SET && !working_set.contains(&window) {
            working_set.push(window);
        }
    }
}

/// Fills the holes among the pages of `mapping` from `first` on.
fn copy(uffd: &Uffd, mapping: &Mapping, first: u32, pages: &[Page]) -> Result<(), Error> {
    use userfaultfd::Error::{CopyFailed, PartiallyCopied};
    let mut done = 0;
    while let rest @ [_, ..] = &pages[done..] {
        let to = mapping.page(first + done as u32);
        let len = size_of_val(rest);
        // SAFETY: both ranges are ours, and only holes are written, to which nothing refers.
        done += match unsafe { uffd.copy(rest.as_ptr().cast(), to.cast(), len, false) } {
            Ok(bytes) => bytes / PAGE_SIZE,
            // It is a negative errno if nothing was copied.
            Err(PartiallyCopied(bytes)) if bytes > len => 0,
            Err(PartiallyCopied(bytes)) => bytes / PAGE_SIZE,
            // An earlier attempt got this far.
            Err(CopyFailed(errno)) if errno as i32 == rustix::io::Errno::EXIST.raw_os_error() => 1,
            Err(error) => return Err(failed(error)),
        };
    }
    Ok(())
}
