//! Has the memory of finished requests go back to the system, without which no budget would bound the process.
//!
//! glibc gives each thread an arena of its own and lets it keep what its largest request needed. The allocators of
//! other systems share freed memory between threads.

/// Stops the thresholds from rising with each large block that is freed, as they do to 32 and 64 MiB an arena.
pub(crate) fn keep_little() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these take the allocator's lock, and change only where later blocks come from.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

/// Returns the free pages between blocks that are still in use.
pub(crate) fn release() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes each arena's lock, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
