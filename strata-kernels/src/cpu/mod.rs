//! The operations on the CPU: the fallback for machines without a GPU, and the kernels' reference.
//!
//! The folders are those of `cuda/`.

pub(crate) mod attention;
pub(crate) mod experts;
pub mod matmul;
pub(crate) mod recurrence;
pub(crate) mod residual;
pub(crate) mod sampling;
pub(crate) mod vision;
