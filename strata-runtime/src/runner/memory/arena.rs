//! The device memory that is left after the dense weights, when the experts do not all fit. Only this file divides it.
//!
//! ```text
//! | the expert cache  →      | borrowed for one window |      ←  sequences |
//! ```
//!
//! Sequences grow down from the top, a prompt chunk or the vision tower borrows just below them, and the expert cache
//! has what remains. All three work on one queue, so memory can change hands without a wait.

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

/// Who has the memory below the sequences, until the next division.
pub(crate) struct Division {
    pub cache: Buffer,
    /// How much of the cache's part no sequence has written over since the last division.
    pub intact_bytes: usize,
    pub borrowed: Buffer,
}

impl Arena {
    /// Allocates `bytes`, from whose top a new pool of sequences will take its blocks.
    pub fn new(device: &Device, bytes: usize, sequences: &Pool) -> Result<Self> {
        let memory = device.allocate(bytes)?;
        sequences.confine_to(memory.clone(), bytes / SEQUENCES_SHARE);
        Ok(Self { memory, sequences: sequences.clone() })
    }

    /// The bytes below the sequences, which are the most that can be borrowed.
    pub fn spare_bytes(&self) -> usize {
        self.memory.bytes() - self.sequences.reach()
    }

    /// Lends some of the spare bytes, and takes back what was lent before.
    pub fn divide(&mut self, borrowed_bytes: usize) -> Division {
        let untouched = self.memory.bytes() - self.sequences.take_furthest_reach();
        let cache_bytes = self.spare_bytes() - borrowed_bytes;
        Division {
            cache: self.memory.slice(..cache_bytes),
            intact_bytes: cache_bytes.min(untouched),
            borrowed: self.memory.part(cache_bytes, borrowed_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_never_overlap_and_a_sequence_that_has_gone_still_counts_once() {
        let device = Device::cpu(1).unwrap();
        let pool = Pool::new(&device, 256, 8, 1).unwrap();
        let mut arena = Arena::new(&device, 4096, &pool).unwrap();
        let (kept, gone) = (pool.lease(1, 8).unwrap().unwrap(), pool.lease(4, 8).unwrap().unwrap());
        drop(gone);

        let Division { cache, intact_bytes, borrowed } = arena.divide(512);
        assert_eq!((cache.bytes(), intact_bytes), (4096 - 256 - 512, 4096 - 5 * 256));
        assert_eq!(cache.range::<u8>(cache.bytes(), 0), borrowed.pointer());
        assert_eq!(borrowed.range::<u8>(512, 0), kept.memory.pointer());
        assert_eq!(arena.divide(0).intact_bytes, 4096 - 256);
    }
}
