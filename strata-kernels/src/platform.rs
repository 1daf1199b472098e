//! Hints to the system about pages of memory. This is the only code in the workspace that differs between systems:
//! all else goes through portable libraries.
//!
//! No result depends on a hint, so one that a system lacks or refuses is dropped.

#![cfg_attr(not(target_os = "linux"), allow(unused_variables))]

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::{Mmap, MmapMut};

/// Starts reading these bytes of a mapped file, so that many ranges cost one wait.
pub fn prefetch(map: &Mmap, bytes: Range<usize>) {
    #[cfg(unix)]
    let _ = map.advise_range(memmap2::Advice::WillNeed, bytes.start, bytes.len());
}

/// Turns read-ahead off for these bytes of a mapped file.
pub fn expect_random_access(map: &Mmap, bytes: Range<usize>) {
    #[cfg(unix)]
    let _ = map.advise_range(memmap2::Advice::Random, bytes.start, bytes.len());
}

/// Streaming weights misses the TLB far less with huge pages.
pub(crate) fn prefer_huge_pages(map: &MmapMut) {
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
}

/// Drops a file from the page cache, and says whether the system could. Reading it then measures the disk.
pub fn forget_cached(file: &File) -> io::Result<bool> {
    file.sync_all()?;
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(cfg!(target_os = "linux"))
}
