//! Adds a block's output to the residual streams.

use std::slice;

use crate::ops::Residual;
use crate::threads::Scatter;

/// A [`Residual`] in host memory.
#[derive(Clone, Copy)]
pub(crate) struct Streams<'a> {
    values: Scatter<'a>,
    gates: Option<&'a [f32]>,
    count: usize,
    width: usize,
}

impl Streams<'_> {
    /// # Safety
    /// The residual must be valid for these sizes, and used by nothing else for the lifetime chosen.
    pub(crate) unsafe fn new(residual: &Residual, rows: usize, width: usize) -> Self {
        let count = residual.stream_count as usize;
        // SAFETY: passed on from the caller.
        let (values, gates) = unsafe {
            let gates = (!residual.gates.is_null()).then(|| slice::from_raw_parts(residual.gates, rows * count));
            (slice::from_raw_parts_mut(residual.streams, rows * count * width), gates)
        };
        Self { values: Scatter::new(values), gates, count, width }
    }

    /// Adds some of a row's output, from value `first` on, to each of its streams.
    ///
    /// # Safety
    /// No other thread may be adding to the same values.
    #[inline(always)]
    pub(crate) unsafe fn add(self, row: usize, first: usize, output: &[f32]) {
        for stream in row * self.count..(row + 1) * self.count {
            let gate = self.gates.map_or(1.0, |gates| gates[stream]);
            // SAFETY: passed on from the caller.
            let values = unsafe { self.values.range(stream * self.width + first, output.len()) };
            for (value, output) in values.iter_mut().zip(output) {
                *value = gate.mul_add(*output, *value);
            }
        }
    }
}
