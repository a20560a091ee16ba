//! Answering a monitor's wants for the pages of stubs.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coppice_api::Want;
use coppice_api::routes::{Empty, SUPPLY};
use coppice_client::{Client, Event};

use super::parcel::origin_blob;
use super::pieces::Pieces;

const CONNECTIONS: usize = 8;
/// Then the monitor asks again, and meanwhile the connection can serve pages that are cached.
const PATIENCE: Duration = Duration::from_millis(250);
/// A piece that is to be fetched afresh must come in one wait, or it would be thrown away at each.
const PATIENCE_AFRESH: Duration = Duration::from_secs(30);
const RECONNECT: Duration = Duration::from_millis(250);
const LARGEST_CHUNK: u64 = 64 << 10;

pub fn start(pieces: &Arc<Pieces>, socket: &Path) -> io::Result<()> {
    for _ in 0..CONNECTIONS {
        let pieces = pieces.clone();
        let socket = socket.to_owned();
        thread::Builder::new().name("supply".into()).spawn(move || {
            while !pieces.is_closed() {
                if let Err(error) = serve(&pieces, &socket)
                    && !error.is::<coppice_client::Error>()
                {
                    tracing::warn!("cannot supply a monitor: {error:#}");
                }
                thread::sleep(RECONNECT);
            }
        })?;
    }
    Ok(())
}

fn serve(pieces: &Pieces, socket: &Path) -> Result<()> {
    let mut stream = Client::connect(socket)?.open(SUPPLY.at([]), &Empty {})?;
    let mut answers = stream.input();
    loop {
        let Event::Stdout(json) = stream.receive()? else {
            bail!("it sent something else than a want")
        };
        match serde_json::from_slice(&json)? {
            Want::Soon { origin, ranges } => {
                pieces.expect(
                    origin_blob(&origin)?,
                    ranges.into_iter().map(|[start, end]| start..end),
                );
            }
            Want::Read { origin, range: [start, end], afresh } => {
                ensure!(end.saturating_sub(start) <= LARGEST_CHUNK, "it wants too much at once");
                let patience = if afresh { PATIENCE_AFRESH } else { PATIENCE };
                match pieces.read(origin_blob(&origin)?, start..end, afresh, patience) {
                    Some(bytes) if !bytes.is_empty() => answers.write_all(&bytes)?,
                    _ => answers.close()?,
                }
            }
        }
    }
}
