//! The operations on the CPU: the fallback for machines without a GPU, and the kernels' reference.

pub(crate) mod advance;
pub(crate) mod attention;
pub(crate) mod embed;
pub(crate) mod experts;
pub(crate) mod gdn;
pub(crate) mod gelu;
pub(crate) mod layer_norm;
pub(crate) mod math;
pub mod matmul;
pub(crate) mod mix;
pub(crate) mod norm;
pub(crate) mod patch_attention;
pub(crate) mod patches;
pub(crate) mod pick;
pub(crate) mod place;
pub(crate) mod ple;
pub(crate) mod project;
pub(crate) mod refine;
pub(crate) mod sample;
pub(crate) mod swiglu;
pub(crate) mod team;
pub(crate) mod vector;
