//! Accepting connections. Calls run on the thread that accepted theirs, so none is handed over.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;

use coppice_wasm_wire::{End, Reply, Request, decode, encode};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use wasmtime::{Result, ensure};

use crate::call::Tools;
use crate::engine::{MAX_CALLS, TICK, Ticker};
use crate::state::Spent;

/// How many threads stay waiting for calls.
const MAX_IDLE: u32 = 4;

struct Server {
    listener: UnixListener,
    /// Drives timers and sockets, and lends threads for what blocks.
    runtime: Runtime,
    ticker: Ticker,
    tools: Tools,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    all: u32,
    idle: u32,
}

pub fn serve() -> Result<()> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    let listens = rustix::net::sockopt::socket_acceptconn(&socket);
    ensure!(listens == Ok(true), "stdin must be a listening Unix socket");
    let listener = UnixListener::from(socket);
    listener.set_nonblocking(false)?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(1).thread_keep_alive(TICK * 10).enable_all();
    let server = &*Box::leak(Box::new(Server {
        listener,
        runtime: runtime.build()?,
        ticker: Ticker::start()?,
        tools: Tools::default(),
        threads: Mutex::default(),
    }));
    server.runtime.block_on(server.tools.programs.load_shipped());
    server.hire(&mut server.threads.lock())?;
    loop {
        thread::park();
    }
}

impl Server {
    fn hire(&'static self, threads: &mut Threads) -> io::Result<()> {
        thread::Builder::new().name("call".into()).spawn(|| self.work())?;
        threads.all += 1;
        threads.idle += 1;
        Ok(())
    }

    fn work(&'static self) {
        loop {
            let Ok((stream, _)) = self.listener.accept() else {
                // Most likely out of descriptors. The client waits in the backlog meanwhile.
                thread::sleep(TICK);
                continue;
            };
            let mut threads = self.threads.lock();
            threads.idle -= 1;
            if threads.idle == 0 && threads.all < MAX_CALLS {
                // Without another thread, the next call waits for this one.
                let _ = self.hire(&mut threads);
            }
            drop(threads);

            // A client that has gone cannot be told so.
            let _ = self.converse(&Arc::new(stream));

            let mut threads = self.threads.lock();
            if threads.idle >= MAX_IDLE {
                threads.all -= 1;
                return;
            }
            threads.idle += 1;
        }
    }

    fn converse(&self, stream: &Arc<UnixStream>) -> io::Result<()> {
        let mut requests = BufReader::new(&**stream);
        while !requests.fill_buf()?.is_empty() {
            match decode::<Request>(&mut requests) {
                Ok(request) => self.answer(request, stream)?,
                Err(error) => {
                    let end = End::Unusable(format!("cannot read the request: {error}"));
                    send(
                        stream,
                        &Reply {
                            end,
                            stdout: Default::default(),
                            stderr: Default::default(),
                            committed: None,
                        },
                    )?;
                }
            }
        }
        Ok(())
    }

    fn answer(&self, request: Request, stream: &Arc<UnixStream>) -> io::Result<()> {
        let mut spent = Spent::default();
        let reply =
            self.ticker.during(|| self.tools.call(request, stream, &self.runtime, &mut spent));
        let sent = send(stream, &reply);
        if spent.holds_an_instance() {
            // The client's next call need not wait for the clearing up.
            self.runtime.spawn_blocking(move || drop(spent));
        }
        sent
    }
}

fn send(mut stream: &UnixStream, reply: &Reply) -> io::Result<()> {
    stream.write_all(&encode(reply)?)
}
