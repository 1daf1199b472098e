//! ggml's storage types: their sizes, and the weights that their blocks stand for.

pub(crate) mod codebook;
mod facts;
mod fields;
mod random;
mod sketch;

pub use facts::UnknownFormat;
pub(crate) use facts::{Codes, with_id};
pub(crate) use fields::Fields;
