//! The vision tower's operations.

pub(crate) mod gelu;
pub(crate) mod layer_norm;
pub(crate) mod patch_attention;
pub(crate) mod patches;
