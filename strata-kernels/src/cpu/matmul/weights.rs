//! A packed matrix as the products read it.

use std::ops::Range;

use super::strip_group::GROUP_STRIPS;
use crate::Format;
use crate::ops::Matrix;
use crate::pack::{ROWS, WIDTH};
use crate::simd;

/// A borrowed pack.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub(crate) format: Format,
    pub(crate) outputs: usize,
    pub(super) strip_bytes: usize,
    pub(super) bytes: &'a [u8],
    /// The first of each strip's tiles that a product takes, and the end of them.
    pub(super) segment: (usize, usize),
}

impl<'a> Weights<'a> {
    pub(super) fn whole(format: Format, inputs: usize, outputs: usize, strip_bytes: usize, bytes: &'a [u8]) -> Self {
        Self { format, outputs, strip_bytes, bytes, segment: (0, inputs.div_ceil(WIDTH)) }
    }

    /// # Safety
    /// The matrix must be in host memory, and stay there for the lifetime chosen.
    pub(crate) unsafe fn new(matrix: &Matrix) -> Self {
        let (outputs, strip_bytes) = (matrix.outputs as usize, matrix.strip_bytes as usize);
        let size = outputs.div_ceil(ROWS) * strip_bytes;
        // SAFETY: passed on from the caller. A matrix without outputs may have no address.
        let bytes = if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(matrix.data, size) } };
        Self::whole(matrix.format, matrix.inputs as usize, outputs, strip_bytes, bytes)
    }

    pub(super) fn strips(self) -> usize {
        self.outputs.div_ceil(ROWS)
    }

    /// Asks RAM for these cache lines of each run that a product of the `strips` reads in lock-step.
    pub(crate) fn prefetch(self, strips: Range<usize>, lines: Range<usize>) {
        let run_bytes = strips.len().div_ceil(GROUP_STRIPS) * self.strip_bytes;
        let runs = self.bytes[strips.start * self.strip_bytes..strips.end * self.strip_bytes].chunks(run_bytes);
        for line in lines {
            runs.clone().filter_map(|run| run.get(64 * line)).for_each(simd::prefetch);
        }
    }

    /// Cuts the inputs into at most `count` runs, whose products add up to the whole one.
    pub(crate) fn segments(self, count: usize) -> impl Iterator<Item = Self> {
        let (start, end) = self.segment;
        let tiles = (end - start).div_ceil(count).max(1);
        (start..end).step_by(tiles).map(move |first| Self { segment: (first, end.min(first + tiles)), ..self })
    }
}
