//! The monitor's thread for one worker's devices. It parses what a worker sends, so it has the narrow
//! filter of a device's thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use coppice_protocol::MAX_REPLY;

use super::protocol::{Served, ToOwner};
use super::remote::Remote;
use super::wire::Wire;
use crate::attendant::Attendant;
use crate::owner::Owner;

/// More than a block device moves at once.
const MAX_TRANSFER: usize = 256 << 10;

/// Serves until the worker ends.
pub fn serve(socket: OwnedFd, remote: &Remote) {
    let mut wire = Wire::new(socket);
    wire.distrust(MAX_TRANSFER + MAX_REPLY);
    let error = loop {
        if let Err(error) = serve_one(&mut wire, remote) {
            break error;
        }
    };
    remote.lose(&error);
}

fn serve_one(wire: &mut Wire, remote: &Remote) -> io::Result<()> {
    let request = wire.receive()?;
    let attendant = remote.attendant.get().ok_or(io::ErrorKind::InvalidData)?;
    match carry_out(request, attendant) {
        None => Ok(()),
        Some(Ok(Goods { bytes, file })) => {
            let served: Served<'_> = Ok(serde_bytes::Bytes::new(&bytes));
            wire.send(&served, file.as_ref().map(AsFd::as_fd).as_slice())
        }
        Some(Err(error)) => wire.send(&Served::Err(&error.to_string()), &[]),
    }
}

#[derive(Default)]
struct Goods {
    bytes: Vec<u8>,
    file: Option<OwnedFd>,
}

fn carry_out(request: ToOwner<'_>, attendant: &Arc<Attendant>) -> Option<io::Result<Goods>> {
    let with_bytes = |bytes| Goods { bytes, file: None };
    let with_file = |file| Goods { bytes: Vec::new(), file: Some(file) };
    Some(match request {
        ToOwner::Notice(notice) => {
            attendant.notify(notice);
            return None;
        }
        ToOwner::ReadDisk { disk, offset, len: len @ ..=MAX_TRANSFER } => {
            let mut bytes = vec![0; len];
            attendant.read_disk(disk, offset, &mut bytes).map(|()| with_bytes(bytes))
        }
        ToOwner::ReadDisk { .. } => Err(io::ErrorKind::InvalidInput.into()),
        ToOwner::ChangeDisk(disk, change) => {
            attendant.change_disk(disk, change).map(|()| Goods::default())
        }
        ToOwner::OpenLink => attendant.open_link().map(with_file),
        ToOwner::Dial(port) => attendant.dial(port).map(with_file),
        ToOwner::Metadata => {
            let document = attendant.clone().metadata().get();
            serde_json::to_vec(&*document).map(with_bytes).map_err(Into::into)
        }
    })
}
