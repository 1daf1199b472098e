//! Sharing work that lasts microseconds among the CPU's threads.

pub(crate) mod parallel;
mod scatter;

pub(crate) use scatter::Scatter;
