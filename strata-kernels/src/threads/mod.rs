//! Sharing work that lasts microseconds among the CPU's threads.
//!
//! Waking a thread takes longer than such work, so idle threads [`spin`], and take from one set of [`tasks`]. The CPU
//! device's loops do so as a [`team`]. The host's experts hold up a GPU, so their tasks can also be taken over from a
//! thread that the system has paused: see [`board`] and [`takeover`].
//!
//! `tests/loom` checks those four files under every interleaving, with its own `sync` and `spin`.

mod board;
pub(crate) mod parallel;
mod scatter;
pub(crate) mod spin;
mod takeover;
mod tasks;
mod team;

use std::sync;

pub(crate) use board::Board;
pub(crate) use scatter::Scatter;
pub(crate) use takeover::{Repeatable, Takeover};
