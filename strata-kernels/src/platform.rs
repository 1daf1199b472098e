//! Hints to the system about pages of memory. This is the only code in the workspace that differs between systems:
//! all else goes through portable libraries.
//!
//! No result depends on a hint, so one that a system lacks or refuses is dropped.

#![cfg_attr(not(target_os = "linux"), allow(unused_variables))]

use std::fs::File;
use std::io;

use memmap2::MmapMut;

/// Starts reading these bytes of a file, so that many ranges cost one wait. Advising its mapping would do the same,
/// but takes a lock that all threads share.
pub fn prefetch(file: &File, offset: usize, bytes: usize) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, offset as u64, (bytes as u64).try_into().ok(), rustix::fs::Advice::WillNeed);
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
