//! Products of packed matrices on the CPU. The work is shared within the current rayon pool.
//!
//! Quantised weights meet 8-bit activations in exact integer sums, and float weights are multiplied in f32. A row's
//! result depends on neither its companions, the threads nor the instruction set.
//!
//! ```
//! use strata_kernels::Format;
//! use strata_kernels::matmul::{InstructionSet, PackedMatrix};
//!
//! let blocks = Format::Q4_K.random(256 * 10, 0.1, 1);
//! let matrix = PackedMatrix::new(Format::Q4_K, 256, &blocks);
//! assert_eq!(matrix.multiply(InstructionSet::best(), &[1.0; 3 * 256]).len(), 3 * 10);
//! ```

mod expert;
mod floats;
mod input;
mod integers;
mod packed;
mod products;
pub(crate) mod project;
mod strip_group;
pub(crate) mod swiglu;
mod weights;

pub use expert::ExpertShape;
pub(crate) use floats::add_products;
pub use input::Block;
pub(crate) use input::{FloatBlock, Input, PANEL_ROWS};
pub(crate) use integers::multiply_blocks;
pub use packed::PackedMatrix;
pub(crate) use products::{for_each_strip_output, multiply_each};
pub(crate) use strip_group::{GROUP_STRIPS, StripGroup};
pub(crate) use weights::Weights;

pub use crate::simd::{InstructionSet, NoSuchInstructionSet};
