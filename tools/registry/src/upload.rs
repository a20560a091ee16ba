//! Sending a blob. A large one goes in pieces, so that a failure costs only one of them and no proxy's
//! limit on a request is met.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail, ensure};
use coppice_rootfs::Blob;
use ureq::http::{Method, StatusCode, Uri};

use crate::OCTETS;
use crate::http::{Body, Reply, Session};
use crate::reference::with_query;
use crate::retry::Transient;

/// Within what the large registries take. One may ask for more, up to the second.
const PIECE: u64 = 16 << 20;
const LARGEST_PIECE: u64 = 256 << 20;
/// How often an upload in pieces is begun.
const STARTS: usize = 3;

/// Distribution 2 drops an upload once the reply to a piece has been lost.
#[derive(Debug, thiserror::Error)]
#[error("the registry has dropped the upload")]
struct Dropped;

/// `uploads` is where the repository opens one.
pub fn send(session: &Session, uploads: &Uri, blob: &Blob, file: &File) -> Result<()> {
    let starts = if blob.size > PIECE { STARTS } else { 0 };
    for _ in 0..starts {
        match send_in_pieces(session, uploads, blob, file) {
            Err(error) if error.is::<Dropped>() => {}
            // Some registries take a blob only whole, and none says so ahead.
            Err(error) if Transient::within(&error).is_none() => break,
            sent => return sent,
        }
    }
    session.retrying(|| {
        let place = open(session, uploads)?.location()?;
        close(session, &place, blob, Body::File(file))
    })
}

fn send_in_pieces(session: &Session, uploads: &Uri, blob: &Blob, file: &File) -> Result<()> {
    let opened = session.retrying(|| open(session, uploads))?;
    let least = opened.header("oci-chunk-min-length").and_then(|text| text.trim().parse().ok());
    let size = least.unwrap_or(0).clamp(PIECE, LARGEST_PIECE);
    let mut place = opened.location()?;
    let mut piece = Vec::new();
    let mut offset = 0;
    while offset < blob.size {
        let end = blob.size.min(offset + size);
        let mut is_retry = false;
        session.retrying(|| {
            // The registry may have kept any part of a piece that failed.
            if std::mem::replace(&mut is_retry, true) {
                let status = session.request(Method::GET, &place, Body::None)?;
                ensure!(status.status() != StatusCode::NOT_FOUND, Dropped);
                let status = status.success()?;
                offset = received(&status)?.clamp(offset, end);
                place = status.location()?;
            }
            if offset < end {
                piece.resize((end - offset) as usize, 0);
                file.read_exact_at(&mut piece, offset)?;
                let reply = session.request(Method::PATCH, &place, Body::Piece(offset, &piece))?;
                place = reply.success()?.location()?;
            }
            Ok(())
        })?;
        offset = end;
    }
    session.retrying(|| close(session, &place, blob, Body::Bytes(OCTETS, &[])))
}

fn open(session: &Session, uploads: &Uri) -> Result<Reply> {
    session.request(Method::POST, uploads, Body::Bytes(OCTETS, &[]))?.success()
}

fn close(session: &Session, place: &Uri, blob: &Blob, rest: Body) -> Result<()> {
    let place = with_query(place, &[("digest", &blob.digest.to_string())])?;
    session.request(Method::PUT, &place, rest)?.success().map(drop)
}

/// How many bytes an upload has. Registries write `0-0` for none.
fn received(status: &Reply) -> Result<u64> {
    let last = status.header("range").and_then(|range| range.rsplit_once('-')?.1.parse().ok());
    match last {
        Some(0) => Ok(0),
        Some(last) => Ok(u64::saturating_add(last, 1)),
        None => bail!("the registry does not say how much it has received"),
    }
}
