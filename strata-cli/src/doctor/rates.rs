//! Quick measurements of the disk. Rates are in bytes a second.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Instant;

use strata_kernels::platform;

const TRANSFER_BYTES: usize = 128 << 20;
const RANDOM_READS: u32 = 64;

fn seconds<E>(work: impl FnOnce() -> Result<(), E>) -> Result<f64, E> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}

/// The rate of reading a file through, and the seconds that one small read at a random place takes. None
/// on a system where they would be the page cache's.
pub fn disk(folder: &Path) -> io::Result<Option<(f64, f64)>> {
    let mut file = tempfile::tempfile_in(folder)?;
    // Random bytes, which no file system can compress.
    let mut block = vec![0; 4 << 20];
    fastrand::fill(&mut block);
    let blocks = TRANSFER_BYTES / block.len();
    (0..blocks).try_for_each(|_| file.write_all(&block))?;

    if !platform::forget_cached(&file)? {
        return Ok(None);
    }
    file.rewind()?;
    let through = seconds(|| (0..blocks).try_for_each(|_| file.read_exact(&mut block)))?;
    platform::forget_cached(&file)?;
    let random = seconds(|| {
        (0..RANDOM_READS).try_for_each(|_| {
            file.seek(SeekFrom::Start(fastrand::u64(..TRANSFER_BYTES as u64)))?;
            file.read_exact(&mut block[..1])
        })
    })?;
    Ok(Some((TRANSFER_BYTES as f64 / through, random / f64::from(RANDOM_READS))))
}
