//! The forward pass as lists of operations. Nothing here runs anything: it only computes addresses.

pub(super) mod chunk;
pub(super) mod program;
pub(super) mod recorder;
pub(super) mod workspace;
