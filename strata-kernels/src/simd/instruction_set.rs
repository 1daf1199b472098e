//! The choice of instructions for [`Lanes`](super::lanes::Lanes), made at run time.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};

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

/// How many of the available sets, from the slowest on, [`InstructionSet::best`] may choose from.
static ALLOWED: AtomicUsize = AtomicUsize::new(usize::MAX);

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

    /// The fastest that this processor has, unless the process is [held](Self::hold_process) to another.
    pub fn best() -> Self {
        Self::available().take(ALLOWED.load(Ordering::Relaxed)).last().unwrap_or(Self::PORTABLE)
    }

    /// Makes the whole process use this set from now on, to imitate a processor that has no better one.
    pub fn hold_process(self) {
        ALLOWED.store(1 + Self::available().take_while(|set| *set != self).count(), Ordering::Relaxed);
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

/// A name that is none of this processor's instruction sets.
#[derive(Clone, Debug, thiserror::Error)]
#[error("this processor's instruction sets are: {0}")]
pub struct NoSuchInstructionSet(String);

/// Takes the name that a set displays as, whatever its case and punctuation.
impl FromStr for InstructionSet {
    type Err = NoSuchInstructionSet;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        let names = || Self::available().map(|set| set.to_string()).collect::<Vec<_>>().join(", ");
        let found = Self::available().find(|set| plain(&set.to_string()) == plain(name));
        found.ok_or_else(|| NoSuchInstructionSet(names()))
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
