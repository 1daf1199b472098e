//! The part of a model that is on one device, and the windows that run on it.

pub(super) mod decode;
pub(super) mod load;
pub(super) mod measure;
pub(super) mod prefill;
