//! Weights in fewer bits: as f16, and as rough two-bit copies for products whose best results are then made exactly.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Format;
use crate::simd::loops::{dot, vectorised};
use crate::simd::math::saturate;

const BLOCK: usize = 64;
/// The step between levels, in root mean squares, that suits bell-shaped weights.
const STEP: f32 = 1.05;

impl Format {
    /// Writes `weights` as F16, rounded and saturated as the GPU's kernels do with any float weights.
    ///
    /// # Panics
    /// If `blocks` is not two bytes for each weight.
    pub fn narrow(weights: &[f32], blocks: &mut [u8]) {
        assert_eq!(blocks.len(), Format::F16.row_bytes(weights.len()));
        let (mut clamped, mut halves) = ([0.0; 256], [f16::ZERO; 256]);
        for (weights, blocks) in weights.chunks(clamped.len()).zip(blocks.chunks_mut(size_of_val(&halves))) {
            let (clamped, halves) = (&mut clamped[..weights.len()], &mut halves[..weights.len()]);
            clamped.iter_mut().zip(weights).for_each(|(clamped, &weight)| *clamped = saturate(weight));
            halves.convert_from_f32_slice(clamped);
            blocks.copy_from_slice(bytemuck::cast_slice(halves));
        }
    }

    /// Writes `weights` as GGUF blocks of Q2_0, with an error of about two fifths of their size.
    ///
    /// # Panics
    /// If `blocks` is not [`Format::row_bytes`] of Q2_0 for these weights.
    pub fn sketch(weights: &[f32], blocks: &mut [u8]) {
        assert_eq!(blocks.len(), Format::Q2_0.row_bytes(weights.len()));
        vectorised(
            #[inline(always)]
            || {
                for (weights, block) in weights.as_chunks().0.iter().zip(blocks.as_chunks_mut().0) {
                    sketch_block(weights, block);
                }
            },
        );
    }
}

#[inline(always)]
fn sketch_block(weights: &[f32; BLOCK], block: &mut [u8; 18]) {
    // The levels are -1, 0, 1 and 2 steps, so the step's sign points the long side at the heavier tail.
    let squares = weights.map(|weight| weight * weight);
    let step = (STEP * (dot(weights, weights) / BLOCK as f32).sqrt()).copysign(dot(&squares, weights));
    let inverse = step.recip();
    let codes = weights.map(|weight| {
        let steps = weight * inverse;
        u8::from(steps > -0.5) + u8::from(steps > 0.5) + u8::from(steps > 1.5)
    });
    block[..2].copy_from_slice(&f16::from_f32(step).to_le_bytes());
    for (byte, &four) in block[2..].iter_mut().zip(codes.as_chunks().0) {
        let four = u32::from_le_bytes(four);
        *byte = (four | four >> 6 | four >> 12 | four >> 18) as u8;
    }
}
