//! Vector arithmetic on the CPU. It is written once, and gives the same bits with every instruction set.

mod instruction_set;
pub(crate) mod lanes;
pub(crate) mod loops;
pub(crate) mod math;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use instruction_set::{InstructionSet, NoSuchInstructionSet};
pub(crate) use portable::Portable;
