//! Quantised block formats and language-model operations, on the CPU and in hand-written CUDA.
//!
//! A `Device` owns memory and runs lists of [`Op`]s, at once or from a `Recording`. Weights are stored in one of
//! ggml's [`Format`]s and packed into the layout that the kernels read. This crate knows no layers and no file formats.
//!
//! Without the default feature `devices`, the crate is its formats, packs and [`matmul`], and needs neither nvcc nor
//! CUDA's bindings.

#![cfg_attr(not(feature = "devices"), allow(dead_code, unused_imports, reason = "only a device runs operations"))]

mod cpu;
mod format;
pub mod host_experts;
pub mod ops;
pub mod pack;
pub mod platform;
mod simd;
mod threads;

#[cfg(feature = "devices")]
mod context;
#[cfg(feature = "devices")]
mod device;
#[cfg(feature = "devices")]
mod driver;
#[cfg(feature = "devices")]
mod error;
#[cfg(feature = "devices")]
mod gpu;
#[cfg(feature = "devices")]
mod memory;
#[cfg(feature = "devices")]
mod peaks;
#[cfg(feature = "devices")]
mod reserve;

pub use cpu::matmul;
pub use format::UnknownFormat;
pub use ops::{Format, Op};
#[cfg(feature = "devices")]
pub use {
    device::{Device, Fence, Recording},
    driver::{GpuInfo, driver_version, gpus},
    error::{Error, Result},
    memory::Buffer,
    peaks::Peaks,
};

/// Whether this build holds CUDA code, which it does if nvcc was found.
pub const HAS_CUDA: bool = cfg!(has_cuda);
