//! Synthetic models for benchmarks and tests: one of any [`Shape`] with random weights, and Flash-Next's [`Twin`].
//!
//! This is a crate of its own so that other chores build without the engine.

#[cfg(test)]
mod routing;
mod shape;
mod tensors;
mod tokenizer;
mod tower;
mod twin;
mod walk;

pub use shape::{Experts, Shape, Table};
pub use tensors::Role;
pub use twin::Twin;
pub use walk::Routing;
