//! Strips that are multiplied in lock-step.
//!
//! A core that reads one run of memory waits for RAM more than one that reads several: four runs give a third more.

use std::ops::Range;

use super::weights::Weights;

/// The most strips in a group.
pub(crate) const GROUP_STRIPS: usize = 4;

/// How far the prefetches of all strips together run ahead.
const BYTES_IN_FLIGHT: usize = 4096;

/// Strips of one matrix that lie far apart, each just after one of the previous group's.
pub(crate) struct StripGroup<'a> {
    strips: [&'a [u8]; GROUP_STRIPS],
    count: usize,
    first: usize,
    step: usize,
}

impl<'a> StripGroup<'a> {
    /// Number `place` of the `groups` into which these `strips` of `weights` are dealt.
    pub(crate) fn new(weights: Weights<'a>, strips: Range<usize>, place: usize, groups: usize) -> Self {
        let mut group = StripGroup { strips: Default::default(), count: 0, first: strips.start + place, step: groups };
        for strip in strips.skip(place).step_by(groups) {
            group.strips[group.count] = &weights.bytes[strip * weights.strip_bytes..][..weights.strip_bytes];
            group.count += 1;
        }
        group
    }

    pub(crate) fn strips(&self) -> &[&'a [u8]] {
        &self.strips[..self.count]
    }

    /// The strips' places in their matrix.
    pub(crate) fn places(&self) -> impl Iterator<Item = usize> {
        (self.first..).step_by(self.step).take(self.count)
    }

    /// How far beyond the tile in hand each strip should be prefetched.
    #[inline(always)]
    pub(crate) fn lead(&self, tile_bytes: usize) -> usize {
        (BYTES_IN_FLIGHT / self.count).next_multiple_of(tile_bytes)
    }
}
