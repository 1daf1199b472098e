//! The forward pass, as lists of operations. Nothing here holds memory or runs anything: it only computes addresses.
//!
//! [`recorder`] has the text model's pass, which [`window`] and [`chunk`] cut into the parts that are launched. [`tower`]
//! has the vision tower's.

pub(super) mod chunk;
pub(super) mod op_list;
pub(super) mod program;
mod recorder;
pub(super) mod tower;
pub(super) mod window;
pub(super) mod workspace;
