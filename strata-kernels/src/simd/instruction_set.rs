//! The choice of instructions for [`Lanes`](super::lanes::Lanes), made at run time.

use std::fmt;

use super::lanes::Kernel;
use super::portable::Portable;

/// One of the instruction sets that this processor has. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    X86(super::x86::Extension),
}

impl InstructionSet {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// Those that this processor has, from the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = std::iter::once(Kind::Portable);
        #[cfg(target_arch = "x86_64")]
        let sets = sets.chain(super::x86::Extension::detect().map(Kind::X86));
        sets.map(Self)
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            Kind::Portable => kernel.run::<Portable>(),
            // SAFETY: only `available` makes this variant, from what it detected.
            #[cfg(target_arch = "x86_64")]
            Kind::X86(extension) => unsafe { extension.run(kernel) },
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::X86(extension) => extension.name(),
        })
    }
}
