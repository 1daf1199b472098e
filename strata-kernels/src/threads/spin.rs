//! Busy waiting. It lets another thread have the core now and then, in case there are more threads than cores.

use std::time::{Duration, Instant};
use std::{hint, thread};

const SPINS_BETWEEN_YIELDS: usize = 256;

/// Waits until `is_ready`.
pub(crate) fn until(is_ready: impl Fn() -> bool) {
    for_at_most(Duration::MAX, is_ready);
}

/// Waits until `is_ready`, but only for about `limit`. Says whether it was.
pub(crate) fn for_at_most(limit: Duration, is_ready: impl Fn() -> bool) -> bool {
    // Most waits end before the clock is first read.
    let mut start = None;
    loop {
        for _ in 0..SPINS_BETWEEN_YIELDS {
            if is_ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > limit {
            return false;
        }
        thread::yield_now();
    }
}
