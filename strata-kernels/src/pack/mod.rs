//! Packs: matrices in the layout that the kernels read, the same bytes on the CPU and on CUDA.
//!
//! A pack is a row of *strips*, each of 16 outputs. A strip is its *tiles* of 64 inputs in order, then one *block
//! scale* for each 256 inputs if the format has them. A quantised tile is a series of *planes*, each holding one
//! integer for each of the 16 outputs: first the codes' 32-bit planes, then the scale bytes in planes of 4, 2 and 1.
//! So a SIMD lane is an output, and a GPU lane reads its two outputs with one load. `docs/formats.md` has the details.

mod layout;
pub(crate) mod tile;
mod unpack;
mod write;

pub(crate) use layout::{Layout, ROWS, WIDTH};
pub use layout::{packed_bytes, strip_bytes};
pub use unpack::unpack_row;
pub use write::{pack, set_factors};
