//! Arithmetic on one head's values, which attention and its indexer share.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::simd::loops::{inverse_rms, rotate, vectorised};
use crate::simd::math::saturate;

/// RoPE's sines and cosines at one position.
pub(super) struct Rotation(Vec<(f32, f32)>);

impl Rotation {
    pub(super) fn new(frequencies: &[f32], gain: f32, position: [u32; 3]) -> Self {
        let angles = frequencies.iter().zip(position.iter().cycle()).map(|(frequency, &at)| at as f32 * frequency);
        Self(angles.map(f32::sin_cos).map(|(sin, cos)| (gain * sin, gain * cos)).collect())
    }

    pub(super) fn apply(&self, values: &mut [f32]) {
        rotate(values, &self.0);
    }
}

pub(super) fn normalise(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let scale = vectorised(
        #[inline(always)]
        || inverse_rms(values, epsilon),
    );
    for (value, weight) in values.iter_mut().zip(weights) {
        *value *= scale * weight;
    }
}

/// Rounds to f16, saturating as the GPU does, since one infinity in the cache would spoil every later row.
pub(super) fn store(to: &mut [f16], values: &[f32]) {
    to.convert_from_f32_slice(&values.iter().copied().map(saturate).collect::<Vec<_>>());
}
