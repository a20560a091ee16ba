//! A sparse file on the move: its size, then its runs of data, each compressed on its own.
//!
//! LZ4 cannot expand more than 255 times, so a small blob cannot fill a disk.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use lz4_flex::block;
use rustix::io::Errno;

/// The most in one run. Runs start at multiples of it, so that only the contents decide the blob.
const RUN: usize = 1 << 20;
const BLOCK: usize = 4096;
const MAX_SIZE: u64 = 1 << 40;

/// Writes an image, telling `reached` how far into it that has come.
pub fn pack(mut image: &File, to: &mut dyn Write, reached: impl Fn(u64)) -> Result<()> {
    let size = image.seek(SeekFrom::End(0))?;
    ensure!(size <= MAX_SIZE, "it is over 1 TiB");
    to.write_all(&size.to_le_bytes())?;
    let mut buffer = vec![0; RUN];
    let mut offset = 0;
    while offset < size {
        match rustix::fs::seek(image, rustix::fs::SeekFrom::Data(offset)) {
            Ok(data) => offset = data - data % RUN as u64,
            Err(Errno::NXIO) => break,
            // A block device does not tell where its holes are.
            Err(_) => {}
        }
        let run = &mut buffer[..size.saturating_sub(offset).min(RUN as u64) as usize];
        image.read_exact_at(run, offset)?;
        if !is_zero(run) {
            let packed = block::compress(run);
            to.write_all(&offset.to_le_bytes())?;
            to.write_all(&(packed.len() as u64).to_le_bytes())?;
            to.write_all(&packed)?;
        }
        offset += RUN as u64;
        reached(offset.min(size));
    }
    Ok(to.write_all(&size.to_le_bytes())?)
}

/// Fills an empty file, leaving a hole for each block of zeros.
pub fn unpack(from: &mut dyn Read, image: &File) -> Result<()> {
    let size = number(from)?;
    ensure!(size <= MAX_SIZE, "it claims a size of {size} bytes, which is over 1 TiB");
    image.set_len(size)?;
    let mut packed = vec![0; block::get_maximum_output_size(RUN)];
    let mut buffer = vec![0; RUN];
    let mut end = 0;
    loop {
        let offset = number(from)?;
        if offset == size {
            return Ok(());
        }
        ensure!((end..size).contains(&offset), "it has a run out of place, at {offset}");
        let packed = packed.get_mut(..number(from)? as usize).context("it has too long a run")?;
        from.read_exact(packed)?;
        let run = &mut buffer[..(size - offset).min(RUN as u64) as usize];
        let length = block::decompress_into(packed, run).ok();
        ensure!(length == Some(run.len()), "its run at {offset} does not decompress to its size");
        write_data(image, run, offset)?;
        end = offset + run.len() as u64;
    }
}

fn write_data(image: &File, run: &[u8], offset: u64) -> Result<()> {
    let zeros: Vec<_> = run.chunks(BLOCK).map(is_zero).collect();
    let mut start = 0;
    for alike in zeros.chunk_by(bool::eq) {
        let end = run.len().min(start + alike.len() * BLOCK);
        if !alike[0] {
            image.write_all_at(&run[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK).all(|block| *block == [0; BLOCK][..block.len()])
}

fn number(from: &mut dyn Read) -> Result<u64> {
    let mut bytes = [0; 8];
    from.read_exact(&mut bytes).context("it ends early")?;
    Ok(u64::from_le_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn any_image_comes_back_unless_its_blob_is_cut(
            size in 1..3 * RUN,
            writes in vec(any::<(usize, u8)>(), 0..4),
            cut: usize,
        ) {
            let image = tempfile::tempfile()?;
            let mut contents = vec![0; size];
            image.set_len(size as u64)?;
            for (place, byte) in writes {
                contents[place % size] = byte;
                image.write_all_at(&[byte], (place % size) as u64)?;
            }
            let mut blob = Vec::new();
            let mut copy = tempfile::tempfile()?;
            let mut found = Vec::new();
            pack(&image, &mut blob, drop).unwrap();
            unpack(&mut &blob[..], &copy).unwrap();
            copy.read_to_end(&mut found)?;
            prop_assert!(found == contents);
            prop_assert!(unpack(&mut &blob[..cut % blob.len()], &copy).is_err());
        }
    }
}
