//! Where a routed expert's three matrices lie in its blob.

use super::weights::Weights;
use crate::ops::{ExpertMatrix, Experts, InvalidSize, check_expert};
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
    /// Whether no matrix is of floats. Only then does the CPU give an expert the bits that a GPU does.
    pub fn is_quantised(&self) -> bool {
        [self.gate, self.up, self.down].iter().all(|matrix| !matrix.format.is_float())
    }

    /// Whether the host can compute some of a prompt's experts. A GPU's kernels for the other shapes take no outputs.
    pub fn shares_prompts(&self) -> bool {
        self.is_quantised() && self.gate.format.has_half_blocks() == self.up.format.has_half_blocks()
    }

    /// Whether the kernels can take these sizes and formats.
    pub fn check(&self) -> Result<(), InvalidSize> {
        check_expert(self.width, self.hidden, [self.gate, self.up, self.down])
    }

    /// The bytes from a blob's start to the end of its last matrix.
    pub fn blob_bytes(&self) -> usize {
        let end = |(matrix, _, outputs): (ExpertMatrix, usize, usize)| {
            matrix.offset as usize + outputs.div_ceil(ROWS) * matrix.strip_bytes as usize
        };
        self.matrices().map(end).into_iter().fold(0, usize::max)
    }

    /// Each matrix with its inputs and outputs.
    pub(crate) fn matrices(&self) -> [(ExpertMatrix, usize, usize); 3] {
        let Self { width, hidden, gate, up, down } = *self;
        [(gate, width, hidden), (up, width, hidden), (down, hidden, width)]
    }

    /// An expert's gate, up and down.
    pub(crate) fn weights<'a>(&self, blob: &'a [u8]) -> [Weights<'a>; 3] {
        self.matrices().map(|(ExpertMatrix { offset, format, strip_bytes }, inputs, outputs)| {
            Weights::whole(format, inputs, outputs, strip_bytes as usize, &blob[offset as usize..])
        })
    }
}
