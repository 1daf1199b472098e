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

/// Set in the address by which a CPU that stands in for a GPU knows pinned memory. The host cannot follow such an address.
pub(crate) const PINNED_BIT: usize = 1 << 54;

/// For the few operations that may be given memory which was pinned after it was allocated.
fn host_address(pointer: *const u8) -> *const u8 {
    pointer.map_addr(|address| address & !PINNED_BIT)
}
