//! A random n-gram embedding layer and its definition in f64, for tests and benchmarks.

use strata_kernels::ops::{Ple, Window};

use crate::kit::Rig;
use crate::sequences::{Layer, STATE_OFFSET, gather};

const EPSILON: f64 = 1e-6;

/// A token's inputs are its four streams, their four keys and its value.
pub struct PleLayer {
    width: usize,
    dilation: usize,
    /// For keys, queries and the convolution.
    norms: [Vec<f32>; 3],
    conv: Vec<f32>,
}

impl PleLayer {
    pub fn new(rig: &Rig, width: usize, dilation: usize) -> Self {
        Self { width, dilation, norms: [(); 3].map(|()| rig.random(4 * width, 1.0)), conv: rig.random(16 * width, 0.5) }
    }

    pub fn op(&self, rig: &Rig, window: Window, tokens: &[Vec<f32>]) -> Ple {
        let width = self.width;
        Ple {
            window,
            streams: rig.upload(&gather(tokens, 0..4 * width)),
            key: rig.activations(&gather(tokens, 4 * width..8 * width)),
            value: rig.activations(&gather(tokens, 8 * width..9 * width)),
            key_norm: rig.upload(&self.norms[0]),
            query_norm: rig.upload(&self.norms[1]),
            conv_norm: rig.upload(&self.norms[2]),
            conv: rig.upload(&self.conv),
            width: width as u32,
            dilation: self.dilation as u32,
            epsilon: EPSILON as f32,
            state_offset: STATE_OFFSET,
        }
    }

    pub fn reference(&self, tokens: &[Vec<f32>]) -> Vec<f64> {
        let (width, sigmoid) = (self.width, |x: f64| 1.0 / (1.0 + (-x).exp()));
        let normalise = |values: &[f64], norm: &[f32]| -> Vec<f64> {
            let rms = |stream: &[f64]| (stream.iter().map(|x| x * x).sum::<f64>() / width as f64 + EPSILON).sqrt();
            let rms: Vec<_> = values.chunks(width).map(rms).collect();
            (0..4 * width).map(|at| values[at] / rms[at / width] * f64::from(norm[at])).collect()
        };
        let (mut history, mut outputs) = (Vec::new(), Vec::new());
        for (index, token) in tokens.iter().enumerate() {
            let token: Vec<f64> = token.iter().copied().map(f64::from).collect();
            let (streams, value) = (&token[..4 * width], &token[8 * width..]);
            let keys = normalise(&token[4 * width..8 * width], &self.norms[0]);
            let queries = normalise(streams, &self.norms[1]);
            let mut gated = Vec::new();
            for (key, query) in keys.chunks(width).zip(queries.chunks(width)) {
                let score = key.iter().zip(query).map(|(key, query)| key * query).sum::<f64>() / (width as f64).sqrt();
                let gate = sigmoid(score.signum() * score.abs().max(1e-6).sqrt());
                gated.extend(value.iter().map(|value| gate * value));
            }
            history.push(normalise(&gated, &self.norms[2]));
            outputs.extend((0..4 * width).map(|at| {
                let tap =
                    |back: usize| f64::from(self.conv[4 * at + 3 - back]) * history[index - back * self.dilation][at];
                let sum: f64 = (0..=(index / self.dilation).min(3)).map(tap).sum();
                streams[at] + gated[at] + sum * sigmoid(sum)
            }));
        }
        outputs
    }
}

impl Layer for PleLayer {
    fn state_bytes(&self) -> usize {
        Ple::state_bytes(self.width as u32, self.dilation as u32)
    }

    fn random_token(&self, rig: &Rig) -> Vec<f32> {
        rig.random(9 * self.width, 0.7)
    }

    fn run(&self, rig: &Rig, window: Window, tokens: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let op = self.op(rig, window, tokens);
        rig.run(&[op.into()]);
        rig.read(op.streams, tokens.len() * 4 * self.width).chunks(4 * self.width).map(Vec::from).collect()
    }
}
