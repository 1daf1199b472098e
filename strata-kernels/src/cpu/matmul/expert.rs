//! One routed expert on the CPU, with the bits that the GPU gives it.

use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;

use super::job::Job;
use super::{HostLayer, Input, InstructionSet, Scatter, Weights, multiply_each};
use crate::cpu::swiglu::gate_values;
use crate::cpu::team;
use crate::ops::{ExpertMatrix, Experts};
use crate::pack::ROWS;

/// The sizes and formats that all routed experts of a layer share.
#[derive(Clone, Copy, Debug)]
pub struct ExpertShape {
    /// Values in an input or output row.
    pub width: usize,
    /// Outputs of `gate` and `up`.
    pub hidden: usize,
    /// The product that goes through silu.
    pub gate: ExpertMatrix,
    /// The product that it multiplies.
    pub up: ExpertMatrix,
    /// The product back to `width`.
    pub down: ExpertMatrix,
}

impl From<&Experts> for ExpertShape {
    fn from(op: &Experts) -> Self {
        Self { width: op.width as usize, hidden: op.hidden as usize, gate: op.gate, up: op.up, down: op.down }
    }
}

impl ExpertShape {
    /// The bytes from a blob's start to the end of its last matrix.
    pub fn blob_bytes(&self) -> usize {
        let end = |(matrix, outputs): (ExpertMatrix, usize)| {
            matrix.offset as usize + outputs.div_ceil(ROWS) * matrix.strip_bytes as usize
        };
        self.matrices().map(end).into_iter().fold(0, usize::max)
    }

    fn matrices(&self) -> [(ExpertMatrix, usize); 3] {
        [(self.gate, self.hidden), (self.up, self.hidden), (self.down, self.width)]
    }

    /// Runs the expert in `blob` on this thread, as a [`Crew`](super::Crew) would, reading each weight once for up to
    /// 48 rows. Rows in and out have `width` values, with the bits that the GPU's kernels would give.
    ///
    /// # Panics
    /// If a matrix has a float format, the blob is too short, or `rows` is not a whole number of rows.
    pub fn run(&self, set: InstructionSet, blob: &[u8], rows: &[f16]) -> Vec<f16> {
        assert!(self.matrices().iter().all(|(matrix, _)| !matrix.format.is_float()), "the expert must be quantised");
        assert!(rows.len().is_multiple_of(self.width), "not rows of {} values", self.width);
        let layer = HostLayer { shape: *self, count: 1, active: 1, home: blob.as_ptr(), blob_bytes: blob.len() };
        let mut outputs = vec![f16::ZERO; rows.len()];
        Job::new(set, layer, &vec![0; rows.len() / self.width], rows, 1).work(Scatter::new(&mut outputs), || false);
        outputs
    }

    /// Prepares an expert's rows of floats.
    pub(crate) fn input<'a>(&self, rows: usize, row: impl Fn(usize) -> &'a [f32] + Sync) -> Input {
        Input::gather([self.gate.format, self.up.format], rows, self.width, row)
    }

    /// The outputs of several experts of any formats, each for its own rows. Those of a quantised `down` are rounded
    /// to f16.
    pub(crate) fn outputs(&self, set: InstructionSet, blobs: &[&[u8]], inputs: &[Input]) -> Vec<Vec<f32>> {
        let [gate, up, down] = self.matrices().map(|(ExpertMatrix { offset, format, strip_bytes }, outputs)| {
            move |blob: usize| Weights {
                format,
                outputs,
                strip_bytes: strip_bytes as usize,
                bytes: &blobs[blob][offset as usize..],
            }
        });
        let factors = inputs.iter().enumerate().flat_map(|(blob, input)| [(gate(blob), input), (up(blob), input)]);
        let products = multiply_each(set, &factors.collect::<Vec<_>>());
        let hidden = team::map(blobs.len(), |blob| {
            let mut hidden = vec![0.0; products[2 * blob].len()];
            gate_values(&products[2 * blob], &products[2 * blob + 1], &mut hidden);
            Input::new([self.down.format], &hidden, self.hidden)
        });
        let factors: Vec<_> = hidden.iter().enumerate().map(|(blob, hidden)| (down(blob), hidden)).collect();
        let outputs = multiply_each(set, &factors);
        if self.down.format.is_float() {
            return outputs;
        }
        team::map(blobs.len(), |blob| {
            let (least, most) = (f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
            let mut output: Vec<_> = outputs[blob].iter().map(|value| value.clamp(least, most)).collect();
            Vec::<f16>::from_f32_slice(&output).convert_to_f32_slice(&mut output);
            output
        })
    }
}
