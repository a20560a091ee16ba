//! The interpreter. `main.rs` lists the commands.

use core::fmt;
use core::str::SplitAsciiWhitespace;

use coppice_probe::pattern::{self, ARENA_START, LAST_WORD, PAGE_WORDS, mix};

use crate::arena::Arena;
use crate::buffer::Line;
use crate::call::{Call, Stop};
use crate::drivers::{self, Drivers};
use crate::raw::{self, Raw};
use crate::replay::replay;
use crate::{cpu, serial, virtio};

const GENERATION_ID: u64 = 0x000d_f000;
const RESET: (u16, u8) = (0x64, 0xfe);
const POWER_OFF: (u16, u8) = (0x600, 1 << 5 | 5 << 2);
/// The probe's own code and data start here.
const IMAGE_START: u64 = 1 << 20;

type Result<T = ()> = core::result::Result<T, Stop>;

pub struct Probe {
    arena: Arena,
    drivers: Drivers,
    raw: Raw,
    has_avx: bool,
    /// The `VALUE` of the last change.
    value: u64,
    /// A digest of every change so far.
    history: u64,
    /// Some pages of the last change.
    samples: [u64; 3],
    reads: u64,
    wrong_reads: u64,
}

impl Probe {
    pub fn new(arena: Arena, has_avx: bool) -> Self {
        Self {
            arena,
            drivers: Drivers::default(),
            raw: Raw::default(),
            has_avx,
            value: 0,
            history: 0,
            samples: [0; 3],
            reads: 0,
            wrong_reads: 0,
        }
    }

    pub fn serve(&mut self, line: &Line, mut call: Call) {
        let outcome = match str::from_utf8(line) {
            Ok(text) if !line.is_full() => text.split(';').try_for_each(|command| {
                self.run(&mut Words(command.split_ascii_whitespace()), &mut call)
            }),
            _ => Err("too long, or not UTF-8".into()),
        };
        call.finish(outcome);
    }

    fn run(&mut self, words: &mut Words, call: &mut Call) -> Result {
        let pages = self.arena.pages();
        match words.0.next().unwrap_or_default() {
            "state" => call.say(format_args!("{} {}", self.value, self.digest())),
            "?" => call.say(self.digest() % 1000),
            "dirty" => {
                let places = self.scatter(words.number()?, words.number()?)?;
                let replaced = self.change(places, words.number()?, call)?;
                call.say(replaced);
            }
            "stride" => {
                let count = words.number()?;
                let step = words.number()?;
                if step == 0 || count.saturating_sub(1).saturating_mul(step) >= pages {
                    return Err("those pages are not in the arena".into());
                }
                let replaced = self.change((0..count).map(|n| n * step), words.number()?, call)?;
                call.say(replaced);
            }
            "replay" => {
                let replaced = replay(&self.arena, words.number()?);
                call.say(replaced);
            }
            "idle" => {
                call.channel.as_mut().ok_or("no call channel")?.announce_no_processes();
                call.say("ok");
            }
            "fill" => {
                each(0..pages, call, |page| {
                    for word in 0..PAGE_WORDS {
                        self.arena.write(page, word, pattern::filled(page, word));
                    }
                })?;
                call.say(pages);
            }
            "sum" => match words.optional()? {
                Some(count) => self.sum(self.scatter(count, words.number()?)?, call)?,
                None => self.sum(0..pages, call)?,
            },
            "ram" => {
                let Arena { low_end, high_end, .. } = self.arena;
                call.say(format_args!("{pages} {low_end} {high_end}"));
            }
            "peek" => call.say(cpu::load::<u64>(self.address(words)?)),
            "poke" => {
                let address = self.address(words)?;
                let value = words.number()?;
                if (IMAGE_START..ARENA_START).contains(&address) {
                    return Err("the probe lives there".into());
                }
                // SAFETY: aligned, and outside of the probe.
                unsafe { cpu::store(address, value) };
                call.say("ok");
            }
            "remap" => {
                cpu::remap(self.address(words)?);
                call.say(cpu::load::<u64>(cpu::WINDOW));
            }
            "window" => {
                cpu::window_target().ok_or("nothing is mapped yet")?;
                call.say(cpu::load::<u64>(cpu::WINDOW));
            }
            "vector" if !self.has_avx => return Err("this CPU has no AVX".into()),
            "vector" => {
                if let Some(value) = words.optional()? {
                    cpu::set_vector(value);
                }
                call.say(cpu::vector());
            }
            "tsc" => call.say(cpu::tsc()),
            "generation" => {
                let byte = |index| cpu::load(GENERATION_ID + index as u64);
                call.say(Hex::<16>(core::array::from_fn(byte)));
            }
            "seed" => {
                let seed = call.channel.as_ref().ok_or("no call channel")?.seed;
                call.say(Hex(seed));
            }
            "hostname" => {
                let mut name = Line::new();
                name.push(&call.channel.as_ref().ok_or("no call channel")?.hostname);
                name.push(b"\n");
                call.write(&name);
            }
            "write" => {
                self.drivers.write_sector(words.number()?, words.number()?)?;
                call.say("ok");
            }
            "read" => call.say(self.drivers.read_sector(words.number()?)?),
            "random" => call.say(self.drivers.random()?),
            "input" => call.say(drivers::last_input()),
            "unplug" => {
                self.drivers.reset();
                call.say("ok");
            }
            "break" => {
                self.drivers.break_queue(words.0.next().unwrap_or("index"))?;
                call.say("ok");
            }
            "attach" => {
                self.raw.attach(words.number()?, words.number()?, words.number()?)?;
                call.say("ok");
            }
            "describe" => {
                let queue = self.raw.queue(words.number()?)?;
                let index = words.number()? as u16 % virtio::DESCRIPTORS;
                let address = words.number()?;
                let len = words.number()? as u32;
                queue.describe(index, address, len, words.number()? as u16, words.number()? as u16);
                call.say("ok");
            }
            "offer" => {
                let queue = self.raw.queue(words.number()?)?;
                let head = words.number()? as u16;
                (0..words.number()? as u16).for_each(|_| queue.offer(head));
                queue.notify();
                call.say("ok");
            }
            "used" => call.say(self.raw.queue(words.number()?)?.used()),
            "register" => call.say(raw::find(words.number()?)?.get(words.number()?)),
            "echo" => {
                for (index, word) in words.0.by_ref().enumerate() {
                    call.write(if index == 0 { b"" } else { b" " });
                    call.write(word.as_bytes());
                }
                call.say("");
            }
            "print" => {
                for index in 0..words.number()? {
                    call.write(&[letter(index)]);
                    call.attend()?;
                }
                call.say("");
            }
            "flood" => {
                let bytes = 0..words.number()?;
                each(bytes, call, |index| serial::write(&[letter(index)]))?;
                serial::write(b"\n");
                call.say("ok");
            }
            "spin" => match words.optional()? {
                Some(cycles) => wait(cpu::tsc().saturating_add(cycles), call, || ())?,
                None => last_words(call, "spinning", || ()),
            },
            "sleep" => {
                let deadline = cpu::tsc().saturating_add(words.number()?);
                cpu::set_alarm(deadline);
                wait(deadline, call, cpu::halt)?;
            }
            "io" => self.io(words, call)?,
            "exit" => {
                let code = u8::try_from(words.number()?).or(Err("an exit code is below 256"))?;
                if let Some(count) = words.optional()? {
                    self.change(self.scatter(count, words.number()?)?, words.number()?, call)?;
                }
                call.say(code);
                return Err(Stop::Exit(code));
            }
            "crash" => last_words(call, "crashing", || cpu::crash()),
            "reset" => last_words(call, "resetting", || cpu::port_write(RESET.0, RESET.1)),
            "poweroff" => last_words(call, "powering off", || {
                cpu::port_write(POWER_OFF.0, POWER_OFF.1);
            }),
            _ => return Err(Stop::UnknownCommand),
        }
        Ok(())
    }

    fn digest(&self) -> u32 {
        let sample = |digest, &page| mix(digest ^ self.arena.read(page, LAST_WORD));
        self.samples.iter().fold(self.history, sample) as u32
    }

    fn scatter(&self, count: u64, places: u64) -> Result<impl Iterator<Item = u64> + use<>> {
        if count > self.arena.pages() {
            return Err("the arena has fewer pages".into());
        }
        Ok(pattern::scatter(self.arena.pages(), places).take(count as usize))
    }

    /// Returns the sum of the last words that it replaced.
    fn change(
        &mut self,
        pages: impl Iterator<Item = u64>,
        value: u64,
        call: &mut Call,
    ) -> Result<u64> {
        let mut replaced = 0u64;
        let mut slot = 0;
        self.value = value;
        self.history = mix(self.history ^ mix(value));
        each(pages, call, |page| {
            for word in pattern::dirtied_words() {
                // Only after a write, so that the page faults once and not twice.
                if word == LAST_WORD {
                    replaced = replaced.wrapping_add(self.arena.read(page, word));
                }
                self.arena.write(page, word, pattern::dirtied(page, word, value));
            }
            self.history = self.history.rotate_left(7) ^ page;
            self.samples[slot % self.samples.len()] = page;
            slot += 1;
        })?;
        Ok(replaced)
    }

    fn sum(&self, pages: impl Iterator<Item = u64>, call: &mut Call) -> Result {
        let mut total = 0u64;
        each(pages, call, |page| {
            let read = |page, word| self.arena.read(page, word);
            total = total.wrapping_add(pattern::sum(page..page + 1, read));
        })?;
        call.say(total);
        Ok(())
    }

    fn address(&self, words: &mut Words) -> Result<u64> {
        let address = words.number()?;
        if !address.is_multiple_of(8) || !self.arena.is_ram(address) {
            return Err("not an aligned address in RAM".into());
        }
        Ok(address)
    }

    fn io(&mut self, words: &mut Words, call: &mut Call) -> Result {
        let read_is_right: Option<fn(u64) -> bool> = match words.0.next() {
            Some("port") => Some(|count| {
                let byte = letter(count);
                cpu::port_write(serial::SCRATCH, byte);
                cpu::port_read(serial::SCRATCH) == byte
            }),
            // Two registers in turn, so that the answer to an earlier read is a wrong one.
            Some("mmio") => Some(|count| {
                let expected = [virtio::MAGIC, 2][count as usize % 2];
                cpu::load::<u32>(virtio::BASE + count % 2 * 4) == expected
            }),
            Some(_) => return Err("io takes port or mmio".into()),
            None => None,
        };
        if let Some(read_is_right) = read_is_right {
            let count = words.optional()?;
            if count.is_none() {
                call.say("reading");
                call.send(None);
            }
            for index in 0..count.unwrap_or(u64::MAX) {
                self.wrong_reads += u64::from(!read_is_right(self.reads));
                self.reads += 1;
                call.attend()?;
                if count.is_none() && index % 64 == 63 && call.has_successor() {
                    break;
                }
            }
        }
        call.say(format_args!("{} {}", self.reads, self.wrong_reads));
        Ok(())
    }
}

/// Works through `items`, and stays in touch with the host meanwhile.
fn each(items: impl Iterator<Item = u64>, call: &mut Call, mut work: impl FnMut(u64)) -> Result {
    for (index, item) in items.enumerate() {
        work(item);
        if index % 256 == 255 {
            call.attend()?;
        }
    }
    Ok(())
}

fn wait(deadline: u64, call: &mut Call, idle: fn()) -> Result {
    call.send(None);
    loop {
        call.attend()?;
        if cpu::tsc() >= deadline {
            call.say("ok");
            return Ok(());
        }
        idle();
    }
}

/// Says `line`, does `act`, and never answers again.
fn last_words(call: &mut Call, line: &str, act: fn()) -> ! {
    call.say(line);
    call.send(None);
    act();
    loop {
        core::hint::spin_loop();
    }
}

fn letter(index: u64) -> u8 {
    b'a' + (index % 26) as u8
}

struct Words<'a>(SplitAsciiWhitespace<'a>);

impl Words<'_> {
    fn optional(&mut self) -> Result<Option<u64>> {
        let parse = |word: &str| match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => word.parse(),
        };
        let number = self.0.next().map(parse).transpose();
        number.or(Err("an argument is not a number".into()))
    }

    fn number(&mut self) -> Result<u64> {
        self.optional()?.ok_or("an argument is missing".into())
    }
}

struct Hex<const N: usize>([u8; N]);

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
