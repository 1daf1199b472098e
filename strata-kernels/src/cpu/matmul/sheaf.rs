//! Strips that are multiplied in lock-step.
//!
//! A core that reads one run of memory waits for RAM more than one that reads several: four runs give a third more.

use std::ops::Range;

use super::Weights;

/// The most strips in a sheaf.
pub(super) const SHEAF_STRIPS: usize = 4;

/// How far the prefetches of all strips together run ahead.
const BYTES_IN_FLIGHT: usize = 4096;

/// Strips of one matrix that lie far apart, each just after one of the previous sheaf's.
pub(super) struct Sheaf<'a> {
    strips: [&'a [u8]; SHEAF_STRIPS],
    count: usize,
    first: usize,
    step: usize,
}

impl<'a> Sheaf<'a> {
    /// Number `place` of the `sheaves` into which these `strips` of `weights` are dealt.
    pub(super) fn new(weights: Weights<'a>, strips: Range<usize>, place: usize, sheaves: usize) -> Self {
        let mut sheaf = Sheaf { strips: Default::default(), count: 0, first: strips.start + place, step: sheaves };
        for strip in strips.skip(place).step_by(sheaves) {
            sheaf.strips[sheaf.count] = &weights.bytes[strip * weights.strip_bytes..][..weights.strip_bytes];
            sheaf.count += 1;
        }
        sheaf
    }

    pub(super) fn strips(&self) -> &[&'a [u8]] {
        &self.strips[..self.count]
    }

    /// The strips' places in their matrix.
    pub(super) fn places(&self) -> impl Iterator<Item = usize> {
        (self.first..).step_by(self.step).take(self.count)
    }

    /// How far beyond the tile in hand each strip should be prefetched.
    #[inline(always)]
    pub(super) fn lead(&self, tile_bytes: usize) -> usize {
        (BYTES_IN_FLIGHT / self.count).next_multiple_of(tile_bytes)
    }
}
