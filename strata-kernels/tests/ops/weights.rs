//! Random matrices, as the kernels and as the references read them.

#![allow(dead_code, reason = "tests and benchmarks each use a part")]

use rayon::prelude::*;
use strata_kernels::ops::{ExpertMatrix, Matrix};
use strata_kernels::{Format, pack};

use crate::kit::Rig;

/// Every format that an operation may meet.
pub fn formats() -> impl Iterator<Item = Format> {
    Format::ALL.into_iter().chain([Format::NVFP4_SCALED])
}

/// An output's factor in a scaled format, which takes all of its 18 bits.
fn factor(output: usize) -> f32 {
    (((output * 40_503 + 77) % (1 << 17)) | 1 << 17 | 1) as f32 / (1 << (17 + output % 2)) as f32
}

/// A matrix in GGUF blocks.
pub struct Weights {
    pub format: Format,
    pub inputs: usize,
    pub outputs: usize,
    pub blocks: Vec<u8>,
}

impl Weights {
    /// Random blocks, scaled so that a product is about as large as its input.
    pub fn random(rig: &Rig, format: Format, inputs: usize, outputs: usize) -> Self {
        let blocks = format.random(inputs * outputs, (inputs as f32).sqrt().recip(), rig.seed());
        Self { format, inputs, outputs, blocks }
    }

    fn row(&self, output: usize) -> &[u8] {
        let bytes = self.format.row_bytes(self.inputs);
        &self.blocks[output * bytes..][..bytes]
    }

    /// One output's weights.
    pub fn decode(&self, output: usize) -> Vec<f32> {
        let mut weights = vec![0.0; self.inputs];
        self.format.decode(self.row(output), &mut weights);
        let factor = if self.format == self.format.unscaled() { 1.0 } else { factor(output) };
        weights.into_iter().map(|weight| factor * weight).collect()
    }

    /// Decodes, then multiplies rows of `input` in f64.
    pub fn multiply<T: Copy + Into<f64> + Sync>(&self, input: &[T]) -> Vec<f64> {
        let column = |output| {
            let weights = self.decode(output);
            let dot = |row: &[T]| row.iter().zip(&weights).map(|(&x, &w)| x.into() * f64::from(w)).sum();
            input.chunks(self.inputs).map(dot).collect()
        };
        let columns: Vec<Vec<f64>> = (0..self.outputs).into_par_iter().map(column).collect();
        (0..input.len() / self.inputs).flat_map(|row| columns.iter().map(move |column| column[row])).collect()
    }

    /// The same weights, rounded to F16.
    pub fn halves(&self) -> Self {
        let values = (0..self.outputs).flat_map(|output| self.decode(output));
        let blocks = values.flat_map(|value| half::f16::from_f32(value).to_le_bytes()).collect();
        Self { format: Format::F16, blocks, ..*self }
    }

    pub fn packed(&self) -> Vec<u8> {
        let mut packed = vec![0; pack::packed_bytes(self.format, self.inputs, self.outputs)];
        pack::pack(self.format, self.inputs, 0..self.outputs, |output| self.row(output), &mut packed);
        if self.format != self.format.unscaled() {
            pack::set_factors(self.format, self.inputs, self.outputs, &mut packed, factor);
        }
        packed
    }

    fn strip_bytes(&self) -> u32 {
        pack::strip_bytes(self.format, self.inputs) as u32
    }

    /// Describes a packed copy that is at `data`.
    pub fn at(&self, data: *const u8) -> Matrix {
        let (inputs, outputs) = (self.inputs as u32, self.outputs as u32);
        Matrix { data, format: self.format, inputs, outputs, strip_bytes: self.strip_bytes() }
    }

    pub fn upload(&self, rig: &Rig) -> Matrix {
        self.at(rig.upload(&self.packed()))
    }

    pub fn append_to(&self, blob: &mut Vec<u8>) -> ExpertMatrix {
        let offset = blob.len() as u32;
        blob.extend(self.packed());
        ExpertMatrix { offset, format: self.format, strip_bytes: self.strip_bytes() }
    }
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `streams[row][c] + gates[row][c] * output[row]`, less `streams`: what a write to the residual adds.
pub fn gated(output: &[f64], gates: &[f32], width: usize) -> Vec<f64> {
    let streams = gates.len() / (output.len() / width);
    let stream = |(index, &gate): (usize, &f32)| {
        output[index / streams * width..][..width].iter().map(move |value| f64::from(gate) * value)
    };
    gates.iter().enumerate().flat_map(stream).collect()
}

pub fn difference(after: &[f32], before: &[f32]) -> Vec<f32> {
    after.iter().zip(before).map(|(after, before)| after - before).collect()
}
