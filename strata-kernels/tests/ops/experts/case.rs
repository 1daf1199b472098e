//! A random mixture of experts with its inputs, and its formula in f64.

#![allow(dead_code, reason = "tests and benchmarks each use a part")]

use std::ops::Range;

use half::vec::HalfFloatVecExt;
use strata_kernels::Format;
use strata_kernels::matmul::{ExpertShape, InstructionSet};
use strata_kernels::ops::{Experts, Residual, RowKind};

use crate::kit::{Rig, assert_close};
use crate::weights::{Weights, difference, gated, sigmoid};

const KINDS: [RowKind; 2] = [RowKind::Generated, RowKind::Prompt];
const SHARED_HIDDEN: usize = 96;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub width: usize,
    pub hidden: usize,
    pub count: usize,
    pub active: usize,
    pub rows: usize,
}

/// A layer and its inputs.
pub struct Case {
    sizes: Sizes,
    pub experts: Vec<[Weights; 3]>,
    shared_down: Weights,
    input: Vec<f32>,
    logits: Vec<f32>,
    shared_logits: Vec<f32>,
    shared_gate: Weights,
    pub shared_up: Weights,
    streams: Vec<f32>,
    gates: Vec<f32>,
}

fn swiglu(gate: f64, up: f64) -> f64 {
    gate * sigmoid(gate) * up
}

impl Case {
    pub fn random(rig: &Rig, [gate, up, down, shared]: [Format; 4], sizes: Sizes) -> Self {
        let Sizes { width, hidden, count, rows, .. } = sizes;
        let shapes = [(gate, width, hidden), (up, width, hidden), (down, hidden, width)];
        let expert = |_| shapes.map(|(format, inputs, outputs)| Weights::random(rig, format, inputs, outputs));
        Self {
            experts: (0..count).map(expert).collect(),
            shared_down: Weights::random(rig, shared, SHARED_HIDDEN, width),
            input: rig.random(rows * width, 1.0),
            // Coarse, so that there are ties.
            logits: rig.random(rows * count, 1.0).iter().map(|logit| (logit * 8.0).round() / 8.0 + 0.0).collect(),
            shared_logits: rig.random(rows, 1.0),
            shared_gate: Weights::random(rig, shared, width, SHARED_HIDDEN),
            shared_up: Weights::random(rig, up, width, SHARED_HIDDEN),
            streams: rig.random(rows * 4 * width, 0.1),
            gates: rig.random(rows * 4, 1.0),
            sizes,
        }
    }

    /// What the layer adds to the streams.
    pub fn reference(&self) -> Vec<f64> {
        let Sizes { width, count, active, .. } = self.sizes;
        let [gate, up] = [&self.shared_gate, &self.shared_up].map(|weights| weights.multiply(&self.input));
        let shared = gate.into_iter().zip(up).map(|(gate, up)| swiglu(gate, up));
        let mut output = self.shared_down.multiply(&shared.collect::<Vec<_>>());
        for (row, output) in output.chunks_mut(width).enumerate() {
            output.iter_mut().for_each(|value| *value *= sigmoid(self.shared_logits[row].into()));
            let (input, logits) = (&self.input[row * width..][..width], &self.logits[row * count..][..count]);
            let mut order: Vec<_> = (0..count).collect();
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let power = |expert: usize| f64::from(logits[expert]).exp();
            let total: f64 = order[..active].iter().map(|&expert| power(expert)).sum();
            for &expert in &order[..active] {
                let [gate, up, down] = &self.experts[expert];
                let hidden =
                    gate.multiply(input).into_iter().zip(up.multiply(input)).map(|(gate, up)| swiglu(gate, up));
                for (sum, value) in output.iter_mut().zip(down.multiply(&hidden.collect::<Vec<_>>())) {
                    *sum += power(expert) / total * value;
                }
            }
        }
        gated(&output, &self.gates, width)
    }

    /// Makes each row weigh its experts equally. Gives the streams that follow if each expert is run alone, by the code
    /// of the host's expert threads, and they are then added by rank. The shared expert is left out.
    pub fn route_evenly_on_host(&mut self) -> Vec<f32> {
        let Sizes { width, hidden, count, active, .. } = self.sizes;
        let mut streams = self.streams.clone();
        for (row, logits) in self.logits.chunks_mut(count).enumerate() {
            let (input, mut sums) = (Vec::from_f32_slice(&self.input[row * width..][..width]), vec![0.0; width]);
            logits.fill(0.0);
            for expert in (0..count).filter(|expert| (expert + row) % count < active) {
                logits[expert] = 1.0;
                let mut blob = Vec::new();
                let [gate, up, down] = self.experts[expert].each_ref().map(|weights| weights.append_to(&mut blob));
                let output = ExpertShape { width, hidden, gate, up, down }.run(InstructionSet::best(), &blob, &input);
                for (sum, value) in sums.iter_mut().zip(output) {
                    *sum = value.to_f32().mul_add(1.0 / active as f32, *sum);
                }
            }
            for (stream, gate) in streams[row * 4 * width..].chunks_mut(width).zip(&self.gates[4 * row..][..4]) {
                stream.iter_mut().zip(&sums).for_each(|(value, sum)| *value = gate.mul_add(*sum, *value));
            }
        }
        streams
    }

    /// A window of some of the rows.
    pub fn operation(&self, rig: &Rig, kind: RowKind, rows: Range<usize>) -> Experts {
        let of_rows = |values: &[f32]| {
            let each = values.len() / self.sizes.rows;
            values[rows.start * each..rows.end * each].to_vec()
        };
        let mut matrices = Default::default();
        let upload = |expert: &[Weights; 3]| {
            let mut blob = Vec::new();
            matrices = expert.each_ref().map(|weights| weights.append_to(&mut blob));
            rig.upload(&blob).cast_const()
        };
        let blobs: Vec<_> = self.experts.iter().map(upload).collect();
        let [gate, up, down] = matrices;
        let streams = rig.upload(&of_rows(&self.streams));
        Experts {
            kind,
            rows: rows.len() as u32,
            input: rig.activations(&of_rows(&self.input)),
            logits: rig.upload(&of_rows(&self.logits)),
            count: self.sizes.count as u32,
            active: self.sizes.active as u32,
            width: self.sizes.width as u32,
            hidden: self.sizes.hidden as u32,
            blobs: rig.upload(&blobs),
            gate,
            up,
            down,
            shared_logit: rig.upload(&of_rows(&self.shared_logits)),
            shared_gate: self.shared_gate.upload(rig),
            shared_up: self.shared_up.upload(rig),
            shared_down: self.shared_down.upload(rig),
            residual: Residual {
                streams,
                gates: rig.upload(&of_rows(&self.gates)),
                stream_count: 4,
                ..Default::default()
            },
            tiers: Default::default(),
        }
    }

    /// The streams after that window.
    pub fn run(&self, rig: &Rig, kind: RowKind, rows: Range<usize>) -> Vec<f32> {
        let op = self.operation(rig, kind, rows);
        rig.run(&[op.into()]);
        rig.read(op.residual.streams, op.rows as usize * 4 * self.sizes.width)
    }

    pub fn check(&self, rig: &Rig) {
        let formats = self.experts[0].each_ref().map(|weights| weights.format);
        // Inputs and hidden values are each rounded to 8 bits.
        let tolerance = if formats.iter().all(|format| format.is_float()) { 2e-3 } else { 2e-2 };
        let expected = self.reference();
        for kind in KINDS {
            let added = difference(&self.run(rig, kind, 0..self.sizes.rows), &self.streams);
            assert_close(&added, &expected, tolerance, &format!("{formats:?}, width {}, {kind:?}", self.sizes.width));
        }
    }
}
