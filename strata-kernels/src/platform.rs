//! Hints to the system about pages of memory, and files for the user alone. This is the only code in the workspace that
//! differs between systems: all else goes through portable libraries.
//!
//! No result depends on a hint, so one that a system lacks or refuses is dropped.

#![cfg_attr(not(target_os = "linux"), allow(unused_variables))]

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use memmap2::MmapMut;

/// Starts reading these bytes of a file, so that many ranges cost one wait. Advising its mapping would do the same,
/// but takes a lock that all threads share.
pub fn prefetch(file: &File, offset: usize, bytes: usize) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, offset as u64, (bytes as u64).try_into().ok(), rustix::fs::Advice::WillNeed);
}

/// Opens the same file again, whatever has become of its name. Threads that make many small reads through one handle
/// contend for it, and sixteen are then no faster than six.
pub fn reopen(file: &File) -> Option<File> {
    #[cfg(target_os = "linux")]
    return File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))).ok();
    #[cfg(not(target_os = "linux"))]
    None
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

/// Makes a folder if there is none, and closes it to other users. On Windows it has the rights of its parent.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    #[cfg(unix)]
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
    Ok(())
}

/// Options for writing a file which, if it is new, only the user can read. On Windows it has the rights of its folder.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.write(true);
    #[cfg(unix)]
    options.mode(0o600);
    options
}

/// A file's status change time in seconds and nanoseconds, where the system has one. Unlike the modification time, no
/// program can set it back.
pub fn change_time(metadata: &Metadata) -> Option<(i64, i64)> {
    #[cfg(unix)]
    return Some((metadata.ctime(), metadata.ctime_nsec()));
    #[cfg(not(unix))]
    None
}
