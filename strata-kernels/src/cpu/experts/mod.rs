//! Mixtures of experts, and who computes those that a device lacks.

pub(crate) mod mixture;
pub(crate) mod place;
pub(crate) mod routing;
