//! Weights in fewer bits: as f16, as bytes, and as rough two-bit copies for products whose best results are then made exactly.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Format;
use crate::simd::loops::vectorised;
use crate::simd::math::{ROUNDER, saturate};

const BLOCK: usize = 64;
/// The step between levels, in root mean squares, that suits bell-shaped weights. Searching for each block's
/// best step lowers the error by only a thirtieth.
const STEP: f32 = 1.05;
/// Blocks whose steps are found together, so that their roots and divisions overlap.
const RUN: usize = 8;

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

    /// Writes `weights` as GGUF blocks of Q8_0, in which each block's largest magnitude is 127 steps.
    ///
    /// # Panics
    /// If `blocks` is not [`Format::row_bytes`] of Q8_0 for these weights.
    pub fn round_to_bytes(weights: &[f32], blocks: &mut [u8]) {
        assert_eq!(blocks.len(), Format::Q8_0.row_bytes(weights.len()));
        vectorised(
            #[inline(always)]
            || {
                for (weights, block) in weights.chunks(32).zip(blocks.chunks_mut(34)) {
                    // Magnitudes sort as their bits do, with NaN last, so that a damaged weight still shows.
                    let largest = weights.iter().fold(0, |largest, weight| largest.max(weight.abs().to_bits()));
                    let step = f32::from_bits(largest) / 127.0;
                    let inverse = if step < 1e-30 { 0.0 } else { step.recip() };
                    block[..2].copy_from_slice(&f16::from_f32(step).to_le_bytes());
                    for (code, weight) in block[2..].iter_mut().zip(weights) {
                        *code = (weight * inverse + ROUNDER).to_bits() as u8;
                    }
                }
            },
        );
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
                for (weights, blocks) in weights.as_chunks().0.chunks(RUN).zip(blocks.as_chunks_mut().0.chunks_mut(RUN))
                {
                    for ((weights, block), step) in weights.iter().zip(blocks).zip(steps(weights)) {
                        sketch_block(weights, step, block);
                    }
                }
            },
        );
    }
}

/// The steps of up to [`RUN`] blocks. The levels are -1, 0, 1 and 2 steps, so a step's sign points the long side at the
/// heavier tail.
#[inline(always)]
fn steps(blocks: &[[f32; BLOCK]]) -> [f32; RUN] {
    let (mut squares, mut cubes, mut steps) = ([[0.0; 8]; RUN], [[0.0; 8]; RUN], [0.0; RUN]);
    for ((weights, squares), cubes) in blocks.iter().zip(&mut squares).zip(&mut cubes) {
        for weights in weights.as_chunks::<8>().0 {
            for lane in 0..8 {
                let square = weights[lane] * weights[lane];
                squares[lane] += square;
                cubes[lane] += square * weights[lane];
            }
        }
    }
    for block in 0..RUN {
        let rms = (squares[block].iter().sum::<f32>() / BLOCK as f32).sqrt();
        steps[block] = (STEP * rms).copysign(cubes[block].iter().sum());
    }
    steps
}

#[inline(always)]
fn sketch_block(weights: &[f32; BLOCK], step: f32, block: &mut [u8; 18]) {
    let (inverse, mut codes) = (step.recip(), [0; BLOCK]);
    for (code, weight) in codes.iter_mut().zip(weights) {
        let steps = weight * inverse;
        let steps = if steps > -1.0 { steps } else { -1.0 };
        *code = (if steps < 2.0 { steps } else { 2.0 } + (ROUNDER + 1.0)).to_bits() as u8;
    }
    block[..2].copy_from_slice(&f16::from_f32_const(step).to_le_bytes());
    for (byte, &four) in block[2..].iter_mut().zip(codes.as_chunks().0) {
        // The product gathers the low two bits of each byte in the top one.
        *byte = (u32::from_le_bytes(four).wrapping_mul(0x0104_1040) >> 24) as u8;
    }
}
