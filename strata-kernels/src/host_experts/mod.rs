//! The CPU's share of a GPU's window: the routed experts that the GPU lacks, with the bits that it would give them.

#[cfg(feature = "devices")]
mod crew;
#[cfg(feature = "devices")]
mod desk;
#[cfg(feature = "devices")]
mod headcount;
mod job;
mod layer;
#[cfg(feature = "devices")]
mod pool;
mod tasks;

pub use layer::{Blob, BlobSource, HostLayer};
#[cfg(feature = "devices")]
pub use {crew::Awake, pool::HostExperts};
