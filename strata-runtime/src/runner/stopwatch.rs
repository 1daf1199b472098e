//! Logs where the time of loading goes.

use std::time::Instant;

pub(super) struct Stopwatch(Instant);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn lap(&mut self, phase: &str) {
        tracing::debug!("{phase} took {:.2?}", std::mem::replace(&mut self.0, Instant::now()).elapsed());
    }
}
