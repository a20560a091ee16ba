//! Shows that long work goes on: as a bar on a terminal, and elsewhere as an occasional line.

use std::io::{self, Read, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::{escape_controls, notice};
use crate::values::size;

/// Work that ends sooner shows nothing.
const GRACE: Duration = Duration::from_secs(1);
const BETWEEN_FRAMES: Duration = Duration::from_millis(100);
const BETWEEN_LINES: Duration = Duration::from_secs(20);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Keeps the bars out of the way while `write` writes to stderr.
pub fn between_bars<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(write)
}

/// Runs `work`. If it takes over a second, says `label` and counts the seconds until it ends.
pub fn with_progress<T>(label: &str, work: impl FnOnce() -> T) -> T {
    narrate(label, None, work)
}

/// [`with_progress`], for work that measures how far it has come towards `total` bytes, which is 0
/// if it is not known.
pub fn with_meter<T>(label: &str, total: u64, work: impl FnOnce(&Meter) -> T) -> T {
    let meter = Meter { done: AtomicU64::new(0), total };
    narrate(label, Some(&meter), || work(&meter))
}

/// A count of bytes.
pub struct Meter {
    done: AtomicU64,
    total: u64,
}

impl Meter {
    pub fn set(&self, bytes: u64) {
        self.done.store(bytes, Ordering::Relaxed);
    }

    /// Counts what is read from `stream`, or written to it.
    pub fn watch<S>(&self, stream: S) -> Metered<'_, S> {
        Metered(stream, self)
    }

    fn add(&self, bytes: usize) {
        self.done.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// A transfer that starts again can count past its total.
    fn get(&self) -> u64 {
        let done = self.done.load(Ordering::Relaxed);
        if self.total == 0 { done } else { done.min(self.total) }
    }
}

pub struct Metered<'a, S>(S, &'a Meter);

impl<S: Read> Read for Metered<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.add(length))
    }
}

impl<S: Write> Write for Metered<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&length| self.1.add(length))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn narrate<T>(label: &str, meter: Option<&Meter>, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(move || {
            let goes_on = |pause| ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
            match goes_on(GRACE) {
                true if BARS.is_hidden() => write_lines(label, meter, start, goes_on),
                true => draw_bar(label, meter, start, goes_on),
                false => {}
            }
        });
        let result = work();
        drop(working);
        result
    })
}

fn write_lines(
    label: &str,
    meter: Option<&Meter>,
    start: Instant,
    goes_on: impl Fn(Duration) -> bool,
) {
    loop {
        let done = meter.map_or(String::new(), |meter| match meter.total {
            0 => format!(": {}", size(meter.get())),
            total => format!(": {} of {}", size(meter.get()), size(total)),
        });
        notice(format_args!("{label}{done} ({} s)", start.elapsed().as_secs()));
        if !goes_on(BETWEEN_LINES) {
            return;
        }
    }
}

fn draw_bar(
    label: &str,
    meter: Option<&Meter>,
    start: Instant,
    goes_on: impl Fn(Duration) -> bool,
) {
    let (total, template) = match meter.map(|meter| meter.total) {
        None => (0, "{spinner} {msg} ({elapsed})"),
        Some(0) => (0, "{spinner} {msg}: {bytes} ({elapsed})"),
        Some(total) => (total, "{msg} [{wide_bar}] {bytes} of {total_bytes}, {eta} left"),
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = BARS.add(ProgressBar::new(total)).with_elapsed(start.elapsed());
    bar.set_style(style.progress_chars("=> "));
    bar.set_message(escape_controls(label));
    loop {
        bar.set_position(meter.map_or(0, Meter::get));
        bar.tick();
        if !goes_on(BETWEEN_FRAMES) {
            return bar.finish_and_clear();
        }
    }
}
