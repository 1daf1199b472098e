//! Quantised block formats and language-model operations, on the CPU and in hand-written CUDA.
//!
//! A [`Device`] owns memory and runs lists of [`Op`]s, at once or from a [`Recording`]. Weights are stored in one of
//! ggml's [`Format`]s and packed into the layout that the kernels read. This crate knows no layers and no file formats.

mod cpu;
mod device;
mod driver;
mod error;
mod format;
mod gpu;
pub mod host_experts;
mod memory;
pub mod ops;
pub mod pack;
mod peaks;
pub mod platform;
mod simd;
mod threads;

pub use cpu::matmul;
pub use device::{Device, Fence, Recording};
pub use driver::{GpuInfo, driver_version, gpus};
pub use error::{Error, Result};
pub use format::UnknownFormat;
pub use memory::Buffer;
pub use ops::{Format, Op};
pub use peaks::Peaks;

/// Whether this build holds CUDA code, which it does if nvcc was found.
pub const HAS_CUDA: bool = cfg!(has_cuda);
