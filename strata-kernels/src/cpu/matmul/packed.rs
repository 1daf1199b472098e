//! A matrix that owns its pack, for programs that only want products.

use rayon::prelude::*;

use super::input::Input;
use super::products::multiply_each;
use super::weights::Weights;
use crate::Format;
use crate::pack::{self, ROWS};
use crate::simd::InstructionSet;

/// A matrix that owns its pack.
pub struct PackedMatrix {
    format: Format,
    inputs: usize,
    outputs: usize,
    bytes: Vec<u8>,
}

impl PackedMatrix {
    /// Packs GGUF `blocks`, which are one row of `inputs` weights for each output.
    ///
    /// # Panics
    /// If `inputs` is zero, or `blocks` is not a whole number of such rows.
    pub fn new(format: Format, inputs: usize, blocks: &[u8]) -> Self {
        let (row_bytes, strip_bytes) = (format.row_bytes(inputs), pack::strip_bytes(format, inputs));
        assert!(inputs > 0 && blocks.len().is_multiple_of(row_bytes), "not rows of {inputs} weights of {format}");
        let outputs = blocks.len() / row_bytes;
        let mut bytes = vec![0; pack::packed_bytes(format, inputs, outputs)];
        bytes.par_chunks_mut(strip_bytes).zip(blocks.par_chunks(ROWS * row_bytes)).for_each(|(strip, rows)| {
            pack::pack(format, inputs, 0..rows.len() / row_bytes, |row| &rows[row * row_bytes..][..row_bytes], strip);
        });
        Self { format, inputs, outputs, bytes }
    }

    /// The pack, as either device reads it.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Gives a row of outputs for each row of inputs.
    ///
    /// # Panics
    /// If `rows` is not a whole number of rows.
    pub fn multiply(&self, set: InstructionSet, rows: &[f32]) -> Vec<f32> {
        assert!(rows.len().is_multiple_of(self.inputs), "not rows of {} values", self.inputs);
        let Self { format, inputs, outputs, ref bytes } = *self;
        let weights = Weights::whole(format, inputs, outputs, pack::strip_bytes(format, inputs), bytes);
        multiply_each(set, &[(weights, &Input::new([format], rows, inputs))]).values
    }
}
