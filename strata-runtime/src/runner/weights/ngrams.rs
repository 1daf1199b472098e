//! Gathers a window's rows of the n-gram table from disk, as activations.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::Device;
use strata_model::layers::Ple;

use crate::runner::error::Result;

/// Tokens that one thread gathers at a time. A window of no more is gathered without waking any other.
const GROUP_TOKENS: usize = 8;
/// A read that takes longer than this went to the disk.
const STALL: Duration = Duration::from_micros(25);

/// A token with the two before it, or as many as there are.
#[derive(Clone, Copy)]
pub(crate) struct Trigram {
    tokens: [u32; 3],
    count: usize,
}

impl Trigram {
    /// The trigram of each of `tokens`, which come after `earlier`.
    pub fn each<'a>(earlier: &'a [u32], tokens: &'a [u32]) -> impl Iterator<Item = Self> {
        let trigrams = earlier.iter().chain(tokens).scan(Self { tokens: [0; 3], count: 0 }, |last, &token| {
            *last = Self { tokens: [last.tokens[1], last.tokens[2], token], count: (last.count + 1).min(3) };
            Some(*last)
        });
        trigrams.skip(earlier.len())
    }
}

#[derive(Default)]
pub(crate) struct Gatherer {
    /// Whether the last group went to the disk. Asking for rows ahead overlaps their reads, but doubles the cost of
    /// those that the system has cached.
    cold: AtomicBool,
}

impl Gatherer {
    /// Writes one row of activations for each trigram, and gives the bytes written.
    pub fn gather(
        &self,
        ple: &Ple,
        trigrams: &[Trigram],
        device: &Device,
        threads: &ThreadPool,
        output: &mut [u8],
    ) -> Result<usize> {
        let token_bytes = ple.key.inputs() * device.activation_bytes();
        let output = &mut output[..trigrams.len() * token_bytes];
        let gather = |(trigrams, output): (&[Trigram], &mut [u8])| self.gather_group(ple, trigrams, device, output);
        if trigrams.len() <= GROUP_TOKENS {
            gather((trigrams, output))?;
        } else {
            let groups = trigrams.par_chunks(GROUP_TOKENS).zip(output.par_chunks_mut(GROUP_TOKENS * token_bytes));
            threads.install(|| groups.try_for_each(gather))?;
        }
        Ok(trigrams.len() * token_bytes)
    }

    fn gather_group(&self, ple: &Ple, trigrams: &[Trigram], device: &Device, output: &mut [u8]) -> Result<()> {
        let table = &ple.table;
        let rows: Vec<_> =
            trigrams.iter().flat_map(|trigram| ple.hash.rows(&trigram.tokens[3 - trigram.count..])).collect();
        let mut values = vec![0.0; rows.len() * table.width()];
        let (was_cold, mut stalled, mut prefetched) = (self.cold.load(Ordering::Relaxed), false, false);
        for (index, values) in values.chunks_mut(table.width()).enumerate() {
            if (was_cold || stalled) && !prefetched {
                rows[index..].iter().for_each(|&row| table.prefetch_row(row));
                prefetched = true;
            }
            let start = Instant::now();
            table.read_row(rows[index], values)?;
            stalled |= start.elapsed() > STALL;
        }
        self.cold.store(stalled, Ordering::Relaxed);
        device.encode_activations(&values, output);
        Ok(())
    }
}
