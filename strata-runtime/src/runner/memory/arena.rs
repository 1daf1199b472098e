//! The device memory that is left after the dense weights, when the experts do not all fit. Only this file divides it.
//!
//! ```text
//! | loans |  ←  the expert cache  →  |  ←  sequences |
//! ```
//!
//! Sequences grow down from the top, a prompt chunk or the vision tower borrows at the bottom, and the expert cache has
//! what lies between. All three work on one queue, so memory can change hands without a wait.

use std::ops::Range;

use strata_kernels::{Buffer, Device};

use super::pool::Pool;
use crate::runner::error::Result;

/// Whatever sequences take is lost to the expert cache. So that idle ones cannot crowd it out, they get one part in this
/// many together, or else what the one that asks is entitled to.
const SEQUENCES_SHARE: usize = 4;

pub(crate) struct Arena {
    memory: Buffer,
    sequences: Pool,
}

/// The bytes that the cache has, until a loan or a sequence takes some.
pub(crate) struct Division {
    pub cache: Range<usize>,
    /// No sequence has written below this since the last division.
    pub intact_end: usize,
}

/// Memory that no sequence takes until this is dropped.
pub(crate) struct Loan {
    pub memory: Buffer,
    sequences: Pool,
    end: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.sequences.lift_floor(self.end);
    }
}

impl Arena {
    /// Allocates `bytes`, from whose top a new pool of sequences will take its blocks.
    pub fn new(device: &Device, bytes: usize, sequences: &Pool) -> Result<Self> {
        let memory = device.allocate(bytes)?;
        sequences.confine_to(memory.clone(), bytes / SEQUENCES_SHARE);
        Ok(Self { memory, sequences: sequences.clone() })
    }

    pub fn memory(&self) -> &Buffer {
        &self.memory
    }

    /// The bytes between the loans and the sequences, which are the most that can be lent.
    pub fn spare_bytes(&self) -> usize {
        self.memory.bytes() - self.sequences.reach() - self.sequences.floor()
    }

    pub fn is_lent(&self) -> bool {
        self.sequences.floor() > 0
    }

    /// The cache must follow the next [`Self::divide`] before the memory is used.
    pub fn lend(&mut self, bytes: usize) -> Option<Loan> {
        let (start, sequences) = (self.sequences.floor(), self.sequences.clone());
        (bytes <= self.spare_bytes()).then(|| {
            sequences.set_floor(start + bytes);
            Loan { memory: self.memory.part(start, bytes), sequences, end: start + bytes }
        })
    }

    pub fn divide(&mut self) -> Division {
        let (intact_end, start) = (self.memory.bytes() - self.sequences.take_furthest_reach(), self.sequences.floor());
        Division { cache: start..start + self.spare_bytes(), intact_end }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_never_overlap_and_a_sequence_that_has_gone_still_counts_once() {
        let device = Device::cpu(1).unwrap();
        let pool = Pool::new(&device, 256, 15, 1).unwrap();
        let mut arena = Arena::new(&device, 4096, &pool).unwrap();
        let (_kept, gone) = (pool.lease(1, 15).unwrap().unwrap(), pool.lease(4, 15).unwrap().unwrap());
        drop(gone);

        let loans = [512, 256].map(|bytes| arena.lend(bytes).unwrap());
        assert_eq!(loans[1].memory.pointer::<u8>(), arena.memory().range(512, 0));
        let Division { cache, intact_end } = arena.divide();
        assert_eq!((cache, intact_end), (768..4096 - 256, 4096 - 5 * 256));
        assert_eq!(arena.divide().intact_end, 4096 - 256);
        assert!(arena.lend(4096 - 768).is_none() && pool.lease(13, 15).unwrap().is_none());
        drop(loans);
        assert!(pool.lease(13, 15).unwrap().is_some() && !arena.is_lent());
    }
}
