//! Times stretches of a queue's work without waiting for them.

use std::collections::VecDeque;

use strata_kernels::{Device, Fence};

use crate::runner::error::Result;

/// Each stretch's start and end, and the amount of work in it.
#[derive(Default)]
pub(super) struct Timer(VecDeque<(Fence, Fence, usize)>);

impl Timer {
    /// Ends a stretch that began at a timed fence.
    pub fn add(&mut self, start: Fence, queue: &Device, work: usize) -> Result<()> {
        self.0.push_back((start, queue.timed_fence()?, work));
        Ok(())
    }

    /// The seconds for a unit of work, in the stretches that have ended since the last call.
    pub fn take(&mut self) -> Result<Option<f64>> {
        let (mut seconds, mut work) = (0.0, 0);
        while let Some((start, end, amount)) = self.0.pop_front_if(|(_, end, _)| end.is_reached()) {
            (seconds, work) = (seconds + end.seconds_since(&start)?, work + amount);
        }
        Ok((seconds > 0.0).then(|| seconds / work as f64))
    }
}
