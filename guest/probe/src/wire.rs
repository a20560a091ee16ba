//! The few frames of `coppice-protocol` that the probe needs, without that crate's allocator and
//! dependencies. The tests below hold the two together.

/// The host's vsock port for the call channel.
pub const PORT: u32 = 0xC099_1CE0;
/// The bytes of a frame's length.
pub const PREFIX: usize = 4;
/// It says nothing of processes unless it is asked to. That came with version 3.
const VERSION: u64 = 2;

/// Whose a frame is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    /// The timeline.
    pub epoch: u64,
    /// The call.
    pub call: u64,
}

/// What the probe reads of a request.
#[derive(Clone, Debug)]
pub enum Request<'a> {
    /// A new epoch.
    Begin {
        /// Entropy from the host.
        seed: &'a [u8; 32],
        /// The sandbox's name for itself.
        hostname: &'a [u8],
    },
    /// A call: its arguments, or its shell command as a single one.
    Exec(Arguments<'a>),
    /// A call that is about processes.
    Task,
    /// Ends the call.
    Kill,
    /// Asks for [`Reply::Pong`].
    Ping,
    /// Asks for [`Reply::Frozen`].
    Freeze,
    /// Input, credit, or a request about a terminal or a signal.
    Other,
}

impl<'a> Request<'a> {
    /// Reads a frame's contents, after its length. The start of a long frame is enough.
    pub fn decode(contents: &'a [u8]) -> Option<(Tag, Self)> {
        let mut reader = Reader(contents);
        let epoch = reader.number()?;
        let call = reader.number()?;
        let request = match reader.number()? {
            0 => {
                let seed = reader.take(32)?.first_chunk()?;
                let _now_ns = reader.number()?;
                let hostname = reader.bytes()?;
                Self::Begin { seed, hostname }
            }
            1 => Self::exec(reader)?,
            4 => Self::Kill,
            5 => Self::Ping,
            // Its settings follow the program, and are ignored.
            6 if reader.number()? == 0 => Self::exec(reader)?,
            6 => Self::Task,
            10 => Self::Freeze,
            _ => Self::Other,
        };
        Some((Tag { epoch, call }, request))
    }

    fn exec(mut reader: Reader<'a>) -> Option<Self> {
        let is_argv = reader.number()? == 0;
        let left = if is_argv { reader.number()? } else { 1 };
        Some(Self::Exec(Arguments { reader, left }))
    }
}

/// The arguments of a call.
#[derive(Clone, Debug)]
pub struct Arguments<'a> {
    reader: Reader<'a>,
    left: u64,
}

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        self.left = self.left.checked_sub(1)?;
        self.reader.bytes()
    }
}

#[derive(Clone, Debug)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.0.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(number);
            }
        }
        None
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.take(len as usize)
    }
}

/// What the probe says.
#[derive(Clone, Copy, Debug)]
pub enum Reply<'a> {
    /// The first frame.
    Hello,
    /// A call's output.
    Stdout(&'a [u8]),
    /// A call's exit code.
    Exit(u8),
    /// Why a call was not started.
    Failed(&'a str),
    /// Alive, and with no background processes.
    Pong,
    /// Nothing runs between calls.
    NoProcesses,
    /// A snapshot may be taken.
    Frozen,
}

impl Reply<'_> {
    /// Passes the frame to `put`, in pieces.
    pub fn encode(self, tag: Tag, put: &mut dyn FnMut(&[u8])) {
        let (variant, number, tail): (_, Option<u64>, &[u8]) = match self {
            Self::Hello => (0, Some(VERSION), &[]),
            Self::Stdout(bytes) => (1, Some(bytes.len() as u64), bytes),
            // Signed numbers are zigzagged. Three flags follow.
            Self::Exit(code) => (3, Some(u64::from(code) * 2), &[0; 3]),
            Self::Failed(why) => (4, Some(why.len() as u64), why.as_bytes()),
            Self::Pong => (5, Some(0), &[]),
            Self::NoProcesses => (9, Some(0), &[]),
            Self::Frozen => (10, None, &[]),
        };
        let mut head = [0; PREFIX + 4 * 10];
        let mut end = PREFIX;
        for mut number in [tag.epoch, tag.call, variant].into_iter().chain(number) {
            while number >= 0x80 {
                head[end] = number as u8 | 0x80;
                number >>= 7;
                end += 1;
            }
            head[end] = number as u8;
            end += 1;
        }
        let len = (end - PREFIX + tail.len()) as u32;
        head[..PREFIX].copy_from_slice(&len.to_le_bytes());
        put(&head[..end]);
        put(tail);
    }
}

#[cfg(test)]
mod tests {
    use coppice_protocol::{self as real, Frame, MAX_REPLY, MAX_REQUEST, Program};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn contents(Tag { epoch, call }: Tag, body: real::Request) -> Vec<u8> {
        let frame = Frame { epoch, call, body };
        frame.encode(MAX_REQUEST).unwrap().split_off(PREFIX)
    }

    fn exec(program: Program) -> real::Request {
        real::Request::Exec(real::Exec {
            program,
            env: vec![("A".into(), "b".into())],
            cwd: None,
            user: None,
            stdin: false,
            timeout_ms: Some(1),
            output_limit: 2,
            now_ns: 3,
        })
    }

    #[test]
    fn the_port_is_the_protocols() {
        assert_eq!(PORT, real::PORT);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn replies_are_the_protocols(epoch: u64, call in 0..300u64, code: u8, text in ".{0,200}") {
            let exit = real::Exit { code: code.into(), ..Default::default() };
            for (ours, body) in [
                (Reply::Hello, real::Reply::Hello { version: 2 }),
                (Reply::Stdout(text.as_bytes()), real::Reply::Stdout(text.clone().into())),
                (Reply::Exit(code), real::Reply::Exit(exit)),
                (Reply::Failed(&text), real::Reply::Failed(text.clone())),
                (Reply::Pong, real::Reply::Pong { busy: false }),
                (Reply::NoProcesses, real::Reply::Processes(false)),
                (Reply::Frozen, real::Reply::Frozen),
            ] {
                let mut bytes = Vec::<u8>::new();
                ours.encode(Tag { epoch, call }, &mut |piece| bytes.extend(piece));
                assert_eq!(bytes, Frame { epoch, call, body }.encode(MAX_REPLY).unwrap());
            }
        }

        #[test]
        fn requests_are_the_protocols(epoch: u64, call: u64, seed: [u8; 32], argv: Vec<String>) {
            let tag = Tag { epoch, call };
            let text = argv.concat();
            let check = |body, is_right: &dyn Fn(Request) -> bool| {
                let contents = contents(tag, body);
                let (found, request) = Request::decode(&contents).unwrap();
                assert!(found == tag && is_right(request));
            };
            let hostname = text.clone();
            let begin = real::Begin { seed, now_ns: call, hostname, machine_id: [1; 16] };
            check(real::Request::Begin(begin), &|request| {
                matches!(request, Request::Begin { seed: found, hostname }
                    if *found == seed && hostname == text.as_bytes())
            });
            check(exec(Program::Argv(argv.clone())), &|request| match request {
                Request::Exec(found) => found.eq(argv.iter().map(String::as_bytes)),
                _ => false,
            });
            check(exec(Program::Shell(text.clone())), &|request| match request {
                Request::Exec(found) => found.eq([text.as_bytes()]),
                _ => false,
            });
            check(real::Request::Kill, &|request| matches!(request, Request::Kill));
            check(real::Request::Ping, &|request| matches!(request, Request::Ping));
            check(real::Request::Freeze, &|request| matches!(request, Request::Freeze));
            check(real::Request::CloseStdin, &|request| matches!(request, Request::Other));
            check(real::Request::Stdin(seed.into()), &|request| matches!(request, Request::Other));
        }

        #[test]
        fn a_call_cut_short_yields_only_whole_arguments(argv: Vec<String>, keep in 0..300usize) {
            let mut contents = contents(Tag::default(), exec(Program::Argv(argv.clone())));
            contents.truncate(keep);
            if let Some((_, Request::Exec(found))) = Request::decode(&contents) {
                assert!(found.zip(&argv).all(|(found, sent)| found == sent.as_bytes()));
            }
        }
    }
}
