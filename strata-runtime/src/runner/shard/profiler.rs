//! Times each operation, for benchmarks.

use strata_kernels::{Buffer, Device, Op};

use crate::runner::error::Result;

/// The time spent in one kind of step while profiling.
#[derive(Clone, Debug, PartialEq)]
pub struct OpTime {
    /// The step, such as `gdn.in` for the input projections of gated delta nets.
    pub name: &'static str,
    /// How often it ran.
    pub calls: usize,
    /// The kernels that those launched.
    pub launches: usize,
    /// Their time in all.
    pub seconds: f64,
}

/// Each kind of step's time, in the order that they first ran.
#[derive(Default)]
pub(crate) struct Profiler(pub Vec<OpTime>);

impl Profiler {
    /// Runs operations and adds their times.
    ///
    /// # Safety
    /// As for [`Device::run`].
    pub unsafe fn run(&mut self, device: &Device, ops: &[Op], labels: &[&'static str], scratch: &Buffer) -> Result<()> {
        // SAFETY: passed on from the caller.
        let times = unsafe { device.profile(ops, scratch) }?;
        for ((op, &name), seconds) in ops.iter().zip(labels).zip(times) {
            let launches = device.gpu().map_or(1, |gpu| op.launches(gpu.architecture) as usize);
            self.add(OpTime { name, calls: 1, launches, seconds });
        }
        Ok(())
    }

    pub fn add(&mut self, time: OpTime) {
        let Some(total) = self.0.iter_mut().find(|total| total.name == time.name) else { return self.0.push(time) };
        total.calls += time.calls;
        total.launches += time.launches;
        total.seconds += time.seconds;
    }
}
