//! Operations that carry state from token to token: the gated delta net, and the n-gram convolution.

pub(crate) mod gdn;
pub(crate) mod ple;
