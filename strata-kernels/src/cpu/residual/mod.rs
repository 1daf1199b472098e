//! The residual streams: their start, their norms, and what blocks take from them and add to them.

pub(crate) mod embed;
pub(crate) mod mix;
pub(crate) mod norm;
pub(crate) mod streams;
