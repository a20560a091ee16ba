//! Starting a snapshot that only a registry has, as a fleet's node does.
//!
//! The registry is on loopback, behind a relay that delays every byte and has no limit on bandwidth. Each
//! round has a new store, a new cache and new connections. The snapshot has been resumed once before it
//! was published, and so comes with a working set.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use coppice_fleet::depot::{Depot, LocalStore, Published, Settings};
use serde_json::json;

use super::alternate_after;
use super::lazy::Stored;
use crate::bench::{Bench, PATIENCE, Running, settle, time};
use crate::monitor::Monitor;
use crate::reload::text;
use crate::report::{Baseline, Measured, Sample};

const ROUNDS: u64 = 5;
const ROUND_TRIP: Duration = Duration::from_millis(30);
const TAG: &str = "snapshot";

pub fn load(bench: &Bench) -> Result<Measured> {
    let stored = Stored::new(bench)?;
    let scratch = bench.folder()?;
    let (_registry, near) = start_registry(bench, scratch.path())?;
    let answer = |monitor: &Monitor| {
        monitor.create_with(&json!({"snapshot": stored.snapshot}))?.expect("state", &stored.state)
    };
    let serve = |store: &Path| stored.images.serve_with(&["--node=node", "--store", text(store)?]);
    let coppice = |monitor: &Monitor, words: &[&str]| {
        let mut command = Command::new(bench.program("coppice"));
        command.env("COPPICE_HOME", scratch.path()).env("COPPICE_CACHE", scratch.path());
        let output =
            command.env("COPPICE_SOCKET", monitor.process.socket()).args(words).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };

    let publisher = serve(stored.folder.path())?;
    answer(&publisher)?;
    let (depot, store) = open_depot(near, "publisher", scratch.path(), &publisher)?;
    let parcel = depot.pack(&store, stored.snapshot.parse()?, false, &depot.shared)?;
    let digest = depot.shared.publish(TAG, &Published { parcel, current: true })?;
    coppice(&publisher, &["push", &stored.snapshot, &format!("{near}/whole:{TAG}")])?;
    drop(publisher);

    alternate_after(1, Baseline::new("pulling it whole first"), ROUNDS, |round| {
        let folder = bench.folder()?;
        let monitor = serve(&folder.path().join("lazy"))?;
        let (depot, store) =
            open_depot(start_relay(near)?, &format!("node-{round}"), folder.path(), &monitor)?;
        depot.supply(&store)?;
        settle();
        let (value, ()) = time(|| {
            let parcel = depot.shared_parcel(&digest)?;
            depot.fetch(&store, &parcel, &depot.shared)?.unbundle()?;
            answer(&monitor)
        })?;
        drop(depot);

        let monitor = serve(&folder.path().join("whole"))?;
        let reference = format!("{}/whole:{TAG}", start_relay(near)?);
        settle();
        let (whole, ()) =
            time(|| coppice(&monitor, &["pull", &reference]).and_then(|()| answer(&monitor)))?;
        Ok((Sample { value, pages: None }, whole))
    })
}

fn open_depot(
    registry: SocketAddr,
    node: &str,
    folder: &Path,
    monitor: &Monitor,
) -> Result<(Depot, LocalStore)> {
    let depot = Depot::open(Settings {
        registry: format!("{registry}/fleet"),
        plain_http: true,
        node: node.into(),
        folder: folder.join("depot"),
        cache_bytes: 8 << 30,
    })?;
    Ok((
        depot,
        LocalStore { socket: monitor.process.socket().into(), scratch: folder.join("bundles") },
    ))
}

fn start_registry(bench: &Bench, folder: &Path) -> Result<(Running, SocketAddr)> {
    let found = Command::new(bench.script("lib/registry")).stderr(Stdio::inherit()).output()?;
    ensure!(found.status.success(), "cannot get a registry");
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let config = json!({
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": true}},
        "storage": {"filesystem": {"rootdirectory": folder.join("registry")}},
        "http": {"addr": address.to_string()},
    });
    fs::write(folder.join("registry.yaml"), config.to_string())?;
    let mut command = Command::new(String::from_utf8(found.stdout)?.trim());
    command
        .arg("serve")
        .arg(folder.join("registry.yaml"))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let registry = Running(command.spawn()?);
    let began = Instant::now();
    while TcpStream::connect(address).is_err() {
        ensure!(began.elapsed() < PATIENCE / 10, "the registry does not start");
        thread::sleep(Duration::from_millis(10));
    }
    Ok((registry, address))
}

/// Returns an address that is a round trip away from `server`.
fn start_relay(server: SocketAddr) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || {
                // TCP's handshake.
                thread::sleep(ROUND_TRIP);
                let server = TcpStream::connect(server)?;
                delay(client.try_clone()?, server.try_clone()?)?;
                delay(server, client)
            });
        }
    });
    Ok(address)
}

/// Passes bytes one way, half a round trip late.
fn delay(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, in_flight) = mpsc::sync_channel(1024);
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + ROUND_TRIP / 2, buffer[..len].to_vec())).is_ok()
        {
        }
    });
    thread::spawn(move || {
        for (arrival, bytes) in in_flight {
            thread::sleep(arrival - Instant::now());
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
