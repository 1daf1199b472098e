//! The operations of a forward pass. Their arguments are stated in `cuda/strata.h`, and serve both devices.

mod attention;
#[allow(missing_docs, non_camel_case_types, dead_code, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod check;
mod grid;
mod op;
mod state;

pub use crate::cpu::experts::place::Miss;
pub use attention::UnknownCacheFormat;
pub use bindings::*;
pub use check::InvalidSize;
pub(crate) use check::{check_expert, check_routing};
pub use op::{InvalidOp, Op};
