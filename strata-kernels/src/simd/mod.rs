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

/// Hints that this byte's cache line will be read before long.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast());
    }
}
