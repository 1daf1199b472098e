//! What can go wrong with a device, and the way out.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::ops::InvalidOp;

/// The result of a device call.
pub type Result<T> = std::result::Result<T, Error>;

/// A device's failure.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
#[non_exhaustive]
pub enum Error {
    #[error("no NVIDIA driver was found. Install version 580 or later")]
    NoDriver,
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, and 13.0 is needed. Install driver 580 or later",
        .0 / 1000, .0 % 1000 / 10
    )]
    OldDriver(i32),
    #[error("there is no GPU number {ordinal}: the driver lists {count}")]
    NoSuchGpu { ordinal: usize, count: usize },
    #[error("cannot set aside {count} × {multiprocessors} of the GPU's {available} multiprocessors")]
    NoSuchPartition { count: usize, multiprocessors: u32, available: u32 },
    #[error("only a GPU can be held to some of its multiprocessors, and this device is the CPU")]
    NoMultiprocessors,
    #[error("this binary was built without nvcc, so it cannot use a GPU. Run `cargo xtask setup` and build it again")]
    BuiltWithoutCuda,
    #[error(
        "this binary has no code for the {name} (sm_{architecture}). Cards from sm_75 on are supported: \
         build again on this machine, or with STRATA_CUDA_ARCHS=all"
    )]
    UnsupportedGpu { name: String, architecture: u32 },
    #[error(
        "could not allocate {} MiB of {memory}. Close other programs, or choose a smaller model or context",
        .bytes.div_ceil(1 << 20)
    )]
    OutOfMemory { memory: &'static str, bytes: usize },
    #[error("the GPU has no memory left for kernels and graphs. Close other programs that use it")]
    DriverOutOfMemory,
    #[error("could not start the CPU threads: {0}")]
    Threads(String),
    #[error("the CPU threads that compute experts have panicked")]
    HostExpertsPanicked,
    #[error("the CPU threads that compute experts did not answer in time")]
    HostExpertsTimedOut,
    #[error(transparent)]
    InvalidOp(#[from] InvalidOp),
    #[error("CUDA could not launch `{op}` (runtime error {code})")]
    Launch { op: &'static str, code: i32 },
    #[error("the NVIDIA driver reported {0}")]
    Driver(String),
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Self::DriverOutOfMemory;
        }
        let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Self::Driver(format!("{:?}: {text}", error.0))
    }
}
