//! From logits to tokens, and the steps of a chain of drafts.

pub(crate) mod advance;
pub(crate) mod pick;
pub(crate) mod refine;
pub(crate) mod sample;
