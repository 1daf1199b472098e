//! Seeded random blocks, for tests, benchmarks and synthetic models.

use std::sync::LazyLock;

use fastrand::Rng;
use half::{bf16, f16};

use super::facts::Codes;
use crate::Format;

/// The root mean square of each format's random blocks when their scales are about one.
static UNIT_RMS: LazyLock<[f32; Format::ALL.len()]> = LazyLock::new(|| {
    Format::ALL.map(|format| {
        let mut weights = vec![0.0; 1 << 15];
        let mut blocks = vec![0; format.row_bytes(weights.len())];
        format.fill_blocks(1.0, &mut Rng::with_seed(0), &mut blocks);
        format.decode(&blocks, &mut weights);
        (weights.iter().map(|weight| weight * weight).sum::<f32>() / weights.len() as f32).sqrt()
    })
});

impl Format {
    /// GGUF blocks of `weights` random values. See [`Format::fill_random`].
    pub fn random(self, weights: usize, rms: f32, seed: u64) -> Vec<u8> {
        let mut blocks = vec![0; self.row_bytes(weights)];
        self.fill_random(rms, seed, &mut blocks);
        blocks
    }

    /// Fills GGUF blocks with random codes and scales, so that the weights have a mean of zero and about this root
    /// mean square.
    ///
    /// # Panics
    /// If `blocks` is not a whole number of blocks.
    pub fn fill_random(self, rms: f32, seed: u64, blocks: &mut [u8]) {
        assert!(blocks.len().is_multiple_of(self.block_bytes()), "{} bytes of {self}", blocks.len());
        let format = self.unscaled();
        let place = Format::ALL.iter().position(|&listed| listed == format).expect("every format is listed");
        format.fill_blocks(rms / UNIT_RMS[place], &mut Rng::with_seed(seed), blocks);
    }

    fn fill_blocks(self, scale: f32, rng: &mut Rng, blocks: &mut [u8]) {
        if !self.is_float() {
            rng.fill(blocks);
        }
        for block in blocks.chunks_exact_mut(self.block_bytes()) {
            let unit = 2.0 * rng.f32() - 1.0;
            // A sign for each block cancels the bias of formats whose levels are lopsided.
            self.set_scale(scale * if self.is_float() { unit } else { unit + 0.5f32.copysign(unit) }, block);
        }
    }

    /// Makes `d` a block's scale, or the value of a float.
    fn set_scale(self, d: f32, block: &mut [u8]) {
        use Format::*;
        let mut put_f16 =
            |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        let middle = match self.facts().codes {
            Codes::Linear { bits, .. } => ((1 << bits) - 1) as f32 / 2.0,
            _ => 0.0,
        };
        match self {
            F32 => block.copy_from_slice(&d.to_le_bytes()),
            BF16 => block.copy_from_slice(&bf16::from_f32(d).to_le_bytes()),
            Q4_1 | Q5_1 => [(0, d), (2, -middle * d)].into_iter().for_each(|(at, value)| put_f16(at, value)),
            Q4_K | Q5_K => [(0, d), (2, middle * d)].into_iter().for_each(|(at, value)| put_f16(at, value)),
            Q2_K => [(80, d), (82, middle * d)].into_iter().for_each(|(at, value)| put_f16(at, value)),
            Q3_K | Q6_K => put_f16(self.block_bytes() - 2, d),
            IQ1_M => {
                let bits = f16::from_f32(d).to_bits();
                for (place, word) in block[48..].chunks_mut(2).enumerate() {
                    word[1] = word[1] & 15 | ((bits >> (4 * place)) as u8) << 4;
                }
            }
            MXFP4 => block[0] = (d.abs().log2().round() + 128.0) as u8,
            NVFP4 => {
                for byte in &mut block[..4] {
                    // The smallest scale is 2^-10, and they are an f16's top bits, less seven in the exponent.
                    let varied = d.abs() * (0.5 + f32::from(*byte) / 255.0);
                    *byte = ((f16::from_f32(varied / 128.0).to_bits() + 64) >> 7).min(126) as u8;
                }
            }
            _ => put_f16(0, d),
        }
    }
}
