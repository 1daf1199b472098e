//! The CPU's share of a GPU's window: the routed experts that the GPU lacks, with the bits that it would give them.

mod job;
mod layer;
#[cfg(feature = "devices")]
mod pool;

pub use layer::{Blob, BlobSource, HostLayer};
#[cfg(feature = "devices")]
pub use pool::{Awake, HostExperts};
