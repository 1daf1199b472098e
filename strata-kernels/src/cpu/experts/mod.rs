//! Mixtures of experts, and the policy of the cache that holds some of them.

pub(crate) mod mixture;
pub(crate) mod place;
mod routing;
