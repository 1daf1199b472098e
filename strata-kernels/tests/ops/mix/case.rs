//! A random hyper-connection read, and its formula in f64.

use strata_kernels::Format;
use strata_kernels::ops::{Mix, RowKind};

use crate::kit::Rig;
use crate::weights::{Weights, sigmoid};

const EPSILON: f32 = 1e-6;

pub struct Mixer {
    width: usize,
    norm: Vec<f32>,
    down: Weights,
    inject: Option<Weights>,
    up: Weights,
}

impl Mixer {
    pub fn random(rig: &Rig, width: usize, rank: usize, format: Format, inject: Option<Format>) -> Self {
        Self {
            width,
            norm: rig.random(4 * width, 0.5).iter().map(|value| 3.0 + value).collect(),
            down: Weights::random(rig, format, 4 * width, rank),
            inject: inject.map(|format| Weights::random(rig, format, 4 * width, 4)),
            up: Weights::random(rig, format, rank, 4 * width),
        }
    }

    /// Streams of very different sizes, since each has its own norm.
    pub fn streams(&self, rig: &Rig, rows: usize) -> Vec<f32> {
        [0.01, 1.0, 40.0, 3000.0, 0.3]
            .iter()
            .cycle()
            .take(4 * rows)
            .flat_map(|&rms| rig.random(self.width, rms))
            .collect()
    }

    pub fn reference(&self, streams: &[f32]) -> (Vec<f64>, Vec<f64>) {
        let width = self.width;
        let normalise = |(stream, norm): (&[f32], &[f32])| {
            let mean = stream.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64;
            let scale = (mean + f64::from(EPSILON)).sqrt().recip();
            stream.iter().zip(norm).map(|(&x, &weight)| f64::from(x) * f64::from(weight) * scale).collect::<Vec<_>>()
        };
        let normalised: Vec<_> =
            streams.chunks(width).zip(self.norm.chunks(width).cycle()).flat_map(normalise).collect();
        let low: Vec<_> = self.down.multiply(&normalised).iter().map(|x| x / 4.0 * sigmoid(x / 4.0)).collect();
        let logits = self.up.multiply(&low);
        let mixed = |at: usize| {
            let (row, i) = (at / width * 4 * width, at % width);
            (0..4).map(|c| sigmoid(logits[row + 4 * i + c]) * normalised[row + c * width + i] / 4.0).sum()
        };
        let injected = self.inject.iter().flat_map(|inject| inject.multiply(&normalised));
        ((0..streams.len() / 4).map(mixed).collect(), injected.map(|x| 2.0 * sigmoid(x / 4.0)).collect())
    }

    pub fn operation(&self, rig: &Rig, kind: RowKind, streams: &[f32]) -> Mix {
        let rows = streams.len() / (4 * self.width);
        let upload = |weights: &Weights, takes_q8_0: bool| {
            let is_taken = !rig.is_gpu() || (takes_q8_0 && weights.format == Format::Q8_0);
            if is_taken { weights.upload(rig) } else { weights.halves().upload(rig) }
        };
        Mix {
            kind,
            rows: rows as u32,
            streams: rig.upload(streams),
            norm: rig.upload(&self.norm),
            down: upload(&self.down, true),
            inject: self.inject.as_ref().map(|inject| upload(inject, false)).unwrap_or_default(),
            up: upload(&self.up, true),
            output: rig.poisoned_activations(rows * self.width),
            gates: rig.poisoned(4 * rows),
            epsilon: EPSILON,
            normalised: std::ptr::null(),
        }
    }

    /// The mixed rows and the write gates.
    pub fn run(&self, rig: &Rig, kind: RowKind, streams: &[f32]) -> (Vec<f32>, Vec<f32>) {
        let op = self.operation(rig, kind, streams);
        rig.run(&[op.into()]);
        let gates = if self.inject.is_some() { rig.read(op.gates, 4 * op.rows as usize) } else { Vec::new() };
        (rig.read_activations(op.output, streams.len() / 4), gates)
    }
}
