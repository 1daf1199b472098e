//! Times each operation or counts its work, for benchmarks.

use strata_kernels::{Buffer, Device, Op};

use crate::runner::error::Result;
use crate::runner::work::Census;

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

#[derive(Default)]
pub(in crate::runner) struct Profiler {
    /// Each kind of step's time, in the order that they first ran.
    pub times: Vec<OpTime>,
    /// If present, it runs the operations, and they are not timed.
    pub census: Option<Census>,
}

impl Profiler {
    /// Runs operations and adds their times.
    ///
    /// # Safety
    /// As for [`Device::run`].
    pub unsafe fn run(&mut self, device: &Device, ops: &[Op], labels: &[&'static str], scratch: &Buffer) -> Result<()> {
        if let Some(census) = &mut self.census {
            // SAFETY: passed on from the caller.
            return unsafe { census.run(device, ops, scratch) };
        }
        // SAFETY: passed on from the caller.
        let times = unsafe { device.profile(ops, scratch) }?;
        for ((op, &name), seconds) in ops.iter().zip(labels).zip(times) {
            let launches = device.code_architecture().map_or(1, |code| op.launches(code) as usize);
            self.add(OpTime { name, calls: 1, launches, seconds });
        }
        Ok(())
    }

    pub fn add(&mut self, time: OpTime) {
        let Some(total) = self.times.iter_mut().find(|total| total.name == time.name) else {
            return self.times.push(time);
        };
        total.calls += time.calls;
        total.launches += time.launches;
        total.seconds += time.seconds;
    }
}
