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
        let (times, totals) = (unsafe { device.profile(ops, scratch) }?, &mut self.0);
        for ((op, &name), seconds) in ops.iter().zip(labels).zip(times) {
            let index = totals.iter().position(|total| total.name == name).unwrap_or_else(|| {
                totals.push(OpTime { name, calls: 0, launches: 0, seconds: 0.0 });
                totals.len() - 1
            });
            totals[index].calls += 1;
            totals[index].launches += device.gpu().map_or(1, |gpu| op.launches(gpu.architecture) as usize);
            totals[index].seconds += seconds;
        }
        Ok(())
    }
}
