//! What the model remembers of each text: its recurrent state and its KV cache.

pub(super) mod image;
pub(super) mod layout;
pub(super) mod memory;
pub(super) mod pages;
pub(super) mod parking;
pub(super) mod sequence;
pub(super) mod store;
