//! Where a model's weights lie in memory, and how they get there from its files.

pub(super) mod blueprint;
pub(super) mod dense;
pub(super) mod experts;
pub(super) mod ngrams;
pub(super) mod tower;
