//! A random gated delta net and its definition in f64, for tests and benchmarks.

use strata_kernels::ops::{Gdn, Window};

use crate::kit::Rig;
use crate::sequences::{Layer, STATE_OFFSET, gather};

const WIDTH: usize = 128;
const EPSILON: f64 = 1e-6;

pub struct GdnLayer {
    key_heads: usize,
    value_heads: usize,
    pub silu_gate: bool,
    /// The size of `qkv`.
    pub rms: f32,
    conv: Vec<f32>,
    decay: Vec<f32>,
    decay_bias: Vec<f32>,
    norm: Vec<f32>,
}

impl GdnLayer {
    pub fn new(rig: &Rig, key_heads: usize, value_heads: usize) -> Self {
        // From heads that remember for hundreds of tokens to ones that forget at once and overflow a naive softplus.
        let decay = [-0.01, -0.3, -16.0, -0.002].into_iter().cycle().take(value_heads).collect();
        let decay_bias = [0.5, -1.0, 100.0, 0.0, -3.0].into_iter().cycle().take(value_heads).collect();
        let (conv, norm) = (rig.random((2 * key_heads + value_heads) * WIDTH * 4, 0.5), rig.random(WIDTH, 1.0));
        Self { key_heads, value_heads, silu_gate: false, rms: 1.0, conv, decay, decay_bias, norm }
    }

    /// Where a token's `gate`, `alpha` and `beta` start, after its `qkv`, and where they end.
    fn bounds(&self) -> [usize; 4] {
        let gate = (2 * self.key_heads + self.value_heads) * WIDTH;
        let alpha = gate + self.value_heads * WIDTH;
        [gate, alpha, alpha + self.value_heads, alpha + 2 * self.value_heads]
    }

    pub fn op(&self, rig: &Rig, window: Window, tokens: &[Vec<f32>]) -> Gdn {
        let ([gate, alpha, beta, end], input) = (self.bounds(), |range| rig.activations(&gather(tokens, range)));
        Gdn {
            window,
            qkv: input(0..gate),
            gate: input(gate..alpha),
            alpha: input(alpha..beta),
            beta: input(beta..end),
            conv: rig.upload(&self.conv),
            decay: rig.upload(&self.decay),
            decay_bias: rig.upload(&self.decay_bias),
            norm: rig.upload(&self.norm),
            key_heads: self.key_heads as u32,
            value_heads: self.value_heads as u32,
            silu_gate: self.silu_gate.into(),
            epsilon: EPSILON as f32,
            state_offset: STATE_OFFSET,
            output: rig.poisoned_activations(tokens.len() * self.value_heads * WIDTH),
        }
    }

    pub fn reference(&self, tokens: &[Vec<f32>]) -> Vec<f64> {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let unit = |x: &[f64]| {
            let length = (dot(x, x) + 1e-6).sqrt();
            x.iter().map(|x| x / length).collect::<Vec<_>>()
        };
        let [gate, alpha, beta, _] = self.bounds();
        let mut columns = vec![[0.0; WIDTH]; self.value_heads * WIDTH];
        let mut outputs = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            let convolve = |channel: usize| {
                let tap = |back: usize| f64::from(self.conv[4 * channel + 3 - back] * tokens[index - back][channel]);
                let sum: f64 = (0..=index.min(3)).map(tap).sum();
                sum * sigmoid(sum)
            };
            let convolved: Vec<_> = (0..gate).map(convolve).collect();
            let heads: Vec<_> = convolved.chunks(WIDTH).collect();
            for (head, columns) in columns.chunks_mut(WIDTH).enumerate() {
                let [query, key] = [0, self.key_heads].map(|part| unit(heads[part + head % self.key_heads]));
                let softplus = (f64::from(token[alpha + head]) + f64::from(self.decay_bias[head])).exp().ln_1p();
                let (decay, beta) =
                    ((f64::from(self.decay[head]) * softplus).exp(), sigmoid(token[beta + head].into()));
                let mut read = Vec::new();
                for (column, value) in columns.iter_mut().zip(heads[2 * self.key_heads + head]) {
                    column.iter_mut().for_each(|entry| *entry *= decay);
                    let change = beta * (value - dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(entry, key)| *entry += key * change);
                    read.push(dot(column, &query) / (WIDTH as f64).sqrt());
                }
                let rms = (dot(&read, &read) / WIDTH as f64 + EPSILON).sqrt();
                outputs.extend((0..WIDTH).map(|at| {
                    let gate = f64::from(token[gate + head * WIDTH + at]);
                    read[at] / rms * f64::from(self.norm[at]) * sigmoid(gate) * if self.silu_gate { gate } else { 1.0 }
                }));
            }
        }
        outputs
    }
}

impl Layer for GdnLayer {
    fn state_bytes(&self) -> usize {
        Gdn::state_bytes(self.key_heads as u32, self.value_heads as u32)
    }

    fn random_token(&self, rig: &Rig) -> Vec<f32> {
        let [gate, .., end] = self.bounds();
        [rig.random(gate, self.rms), rig.random(end - gate, 1.5)].concat()
    }

    fn run(&self, rig: &Rig, window: Window, tokens: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let (op, width) = (self.op(rig, window, tokens), self.value_heads * WIDTH);
        rig.run(&[op.into()]);
        rig.read_activations(op.output, tokens.len() * width).chunks(width).map(Vec::from).collect()
    }
}
