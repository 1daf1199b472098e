//! Attention for one row at a time, in f64 and with no cache.

use half::f16;
use strata_kernels::ops::CacheFormat;

use super::scene::{EPSILON, INDEXER, ROPE_GAIN, Scene, Sequence, Sizes, position};
use crate::kit::assert_close;

/// Rounding may swap two blocks whose scores are nearer than this. Scores spread over tens.
const NEAR_TIE: f64 = 2e-3;

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn round_to_f16(values: Vec<f64>) -> Vec<f64> {
    values.into_iter().map(|value| f16::from_f64(value).to_f64()).collect()
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

pub struct Reference<'a> {
    scene: &'a Scene<'a>,
    sequence: &'a Sequence,
    pooled_keys: Vec<Vec<f64>>,
}

impl<'a> Reference<'a> {
    pub fn new(scene: &'a Scene, sequence: &'a Sequence) -> Self {
        let mut reference = Self { scene, sequence, pooled_keys: Vec::new() };
        let blocks = if scene.sizes.indexer_heads > 0 { sequence.length / 4 } else { 0 };
        for first in (0..blocks).map(|block| 4 * block) {
            let keys = [0, 1, 2, 3].map(|token| &sequence.token(first + token).indexer_key);
            let mean = (0..INDEXER).map(|value| keys.iter().map(|key| f64::from(key[value])).sum::<f64>() / 4.0);
            reference.pooled_keys.push(round_to_f16(reference.prepare(mean.collect(), Some(3), first)));
        }
        reference
    }

    fn prepare(&self, mut head: Vec<f64>, norm: Option<usize>, index: usize) -> Vec<f64> {
        if let Some(norm) = norm {
            let rms = (dot(&head, &head) / head.len() as f64 + f64::from(EPSILON)).sqrt();
            head.iter_mut().zip(&self.scene.norms[norm]).for_each(|(value, &weight)| *value *= f64::from(weight) / rms);
        }
        for (low, frequency) in self.scene.frequencies.iter().enumerate() {
            // The model's own angles are f32 products.
            let (sin, cos) = f64::from(position(index)[low % 3] as f32 * frequency).sin_cos();
            let (high, gain) = (low + self.scene.frequencies.len(), f64::from(ROPE_GAIN));
            (head[low], head[high]) =
                (gain * (head[low] * cos - head[high] * sin), gain * (head[low] * sin + head[high] * cos));
        }
        head
    }

    /// The tokens that a row attends to, or `None` if a near tie decides them.
    fn attended_tokens(&self, index: usize) -> Option<Vec<usize>> {
        let (blocks, budget) = ((index + 1) / 4, self.scene.sizes.budget);
        if self.scene.sizes.indexer_heads == 0 || blocks <= budget {
            return Some((0..=index).collect());
        }
        let queries = self.sequence.token(index).indexer_query.chunks(INDEXER);
        let queries = queries.map(|query| self.prepare(widen(query), Some(2), index));
        let queries: Vec<_> =
            queries.map(|query| if self.scene.rig.is_gpu() { round_to_f16(query) } else { query }).collect();
        let score = |key: &Vec<f64>| queries.iter().fold(0.0, |sum, query| sum + dot(query, key).max(0.0));
        let mut ranked: Vec<_> = self.pooled_keys[..blocks].iter().map(score).zip(0..).collect();
        ranked.sort_by(|left, right| right.0.total_cmp(&left.0));
        let margin = ranked[budget - 1].0 - ranked[budget].0;
        let tokens = ranked[..budget].iter().flat_map(|&(_, block)| 4 * block..4 * block + 4);
        (margin == 0.0 || margin > NEAR_TIE).then(|| tokens.chain(4 * blocks..=index).collect())
    }

    fn row(&self, index: usize) -> Option<Vec<f64>> {
        let Sizes { heads, kv_heads, width, gated, .. } = self.scene.sizes;
        let tokens = self.attended_tokens(index)?;
        let mut output = Vec::new();
        let queries: Vec<_> = self.sequence.token(index).query.chunks(width << usize::from(gated)).collect();
        for (kv_head, queries) in queries.chunks(heads / kv_heads).enumerate() {
            let part = |values: &[f32]| widen(&values[kv_head * width..][..width]);
            let key = |&token: &usize| self.prepare(part(&self.sequence.token(token).key), gated.then_some(1), token);
            let keys: Vec<_> = tokens.iter().map(key).collect();
            let values: Vec<_> = tokens.iter().map(|&token| part(&self.sequence.token(token).value)).collect();
            for query in queries {
                let (query, gates) = query.split_at(width);
                let query = self.prepare(widen(query), gated.then_some(0), index);
                let weights: Vec<_> = keys.iter().map(|key| (dot(&query, key) / (width as f64).sqrt()).exp()).collect();
                let total: f64 = weights.iter().sum();
                let mut sums = vec![0.0; width];
                for (weight, values) in weights.iter().zip(&values) {
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight / total * value);
                }
                sums.iter_mut().zip(gates).for_each(|(sum, &gate)| *sum /= 1.0 + f64::from(-gate).exp());
                output.extend(sums);
            }
        }
        Some(output)
    }

    /// Checks every `step`th row of `output`, whose first row has index `first`, and counts those that no near tie spoils.
    #[track_caller]
    pub fn check(&self, output: &[f32], first: usize, step: usize) -> usize {
        let tolerance = if self.scene.sizes.cache == CacheFormat::F16 { 1.5e-3 } else { 2e-2 };
        let mut checked = 0;
        for (actual, index) in output.chunks(self.scene.row_values()).zip(first..).step_by(step) {
            if let Some(expected) = self.row(index) {
                assert_close(actual, &expected, tolerance, &format!("row {index} of {:?}", self.scene.sizes));
                checked += 1;
            }
        }
        checked
    }
}
