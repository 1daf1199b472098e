//! Runs the files of `strata-kernels/src/threads` that synchronise, with loom's atomics and locks in place of the
//! standard ones. Loom tries every order of their steps, up to a few preemptions, and fails on a data race or a hang.

#![cfg(test)]

#[path = "../../../strata-kernels/src/threads/board.rs"]
mod board;
#[path = "../../../strata-kernels/src/threads/takeover.rs"]
mod takeover;
#[path = "../../../strata-kernels/src/threads/tasks.rs"]
mod tasks;
#[path = "../../../strata-kernels/src/threads/team.rs"]
mod team;

mod models;

use loom::sync;

mod spin {
    pub fn until(is_ready: impl Fn() -> bool) {
        while !is_ready() {
            loom::thread::yield_now();
        }
    }

    /// Patience runs out at the second look.
    pub fn for_at_most(_: std::time::Duration, is_ready: impl Fn() -> bool) -> bool {
        is_ready() || {
            loom::thread::yield_now();
            is_ready()
        }
    }
}
