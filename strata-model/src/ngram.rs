//! The n-gram table, and which of its rows a token takes.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use strata_kernels::{Format, platform};

use crate::error::Result;
use crate::pack;
use crate::tensor::Tensor;

pub(crate) const TABLE: &str = "per_layer_token_embd";
/// A read that takes longer than this went to the disk.
const STALL: Duration = Duration::from_micros(25);

/// An embedding table that is too large to load, and is read from its file a row at a time.
#[derive(Clone, Debug)]
pub struct NgramTable {
    /// The rows as the file has them. In a pack, each ends with a checksum.
    pub(crate) stored: Tensor,
    pub(crate) has_checksums: bool,
    pub(crate) format: Format,
    pub(crate) width: usize,
    pub(crate) readers: Arc<Readers>,
}

/// What the threads that read a table keep between their calls.
#[derive(Debug, Default)]
pub(crate) struct Readers {
    /// Whether the last rows came from the disk. Asking for rows ahead doubles the cost of those that are cached.
    was_cold: AtomicBool,
    /// For the threads of a pool, each [opened](platform::reopen) when first used.
    handles: [OnceLock<Option<File>>; 16],
}

impl NgramTable {
    /// The values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Its size in the file.
    pub fn bytes(&self) -> usize {
        self.stored.bytes()
    }

    /// Reads these rows as the file stores them, one after another. Damage in a pack is an error.
    ///
    /// The file is read in its own order, and each row once. Once a read has gone to the disk, the system is asked for
    /// all the rest together, so many rows cost one wait.
    pub fn read_rows(&self, rows: &[usize]) -> Result<Vec<u8>> {
        let (file, Readers { was_cold: last_was_cold, handles }) = (self.stored.file(), &*self.readers);
        let own = |thread: usize| handles[thread % handles.len()].get_or_init(|| platform::reopen(&file.file)).as_ref();
        let handle = rayon::current_thread_index().and_then(own).unwrap_or(&file.file);
        let (size, mut order) = (self.stored.row_bytes(), rows.iter().copied().zip(0..).collect::<Vec<(_, usize)>>());
        order.sort_unstable();
        let (mut bytes, mut runs) = (vec![0; rows.len() * size], order.chunk_by(|a, b| a.0 == b.0));
        let (was_cold, mut is_cold, mut is_asked) = (last_was_cold.load(Ordering::Relaxed), false, false);
        loop {
            if (was_cold || is_cold) && !std::mem::replace(&mut is_asked, true) {
                runs.clone().for_each(|run| self.stored.prefetch_rows(run[0].0..run[0].0 + 1));
            }
            let Some(&[(row, place), ref repeats @ ..]) = runs.next() else { break };
            let (start, target) = (Instant::now(), place * size..(place + 1) * size);
            file.read_through(handle, self.stored.row_offset(row), &mut bytes[target.clone()])?;
            is_cold |= start.elapsed() > STALL;
            if self.has_checksums {
                pack::check_row::<{ pack::TABLE_CHECKSUM_BYTES }>(&self.stored, "row", row, &bytes[target.clone()])?;
            }
            repeats.iter().for_each(|(_, place)| bytes.copy_within(target.clone(), place * size));
        }
        last_was_cold.store(is_cold, Ordering::Relaxed);
        Ok(bytes)
    }

    /// Decodes rows that [`Self::read_rows`] gave.
    pub fn decode_rows(&self, bytes: &[u8], values: &mut [f32]) {
        for (bytes, values) in bytes.chunks(self.stored.row_bytes()).zip(values.chunks_mut(self.width)) {
            self.format.decode(&bytes[..self.format.row_bytes(self.width)], values);
        }
    }
}

/// Hashes each token with the one and the two before it, into one table row a head.
#[derive(Clone, Debug)]
pub struct NgramHash {
    /// For the token and its two predecessors.
    pub(crate) multipliers: [u64; 3],
    /// The first row and the row count of each head: those of bigrams, then as many of trigrams.
    pub(crate) heads: Vec<(u64, u64)>,
    /// Stands for tokens before the start, and hides those before itself.
    pub(crate) boundary: u32,
}

impl NgramHash {
    /// Rows a token.
    pub fn heads(&self) -> usize {
        self.heads.len()
    }

    /// The rows of the last of `tokens`, which must go back to the sequence's start or hold at least three.
    pub fn rows(&self, tokens: &[u32]) -> impl Iterator<Item = usize> + use<'_> {
        let back = |steps: usize| tokens.iter().nth_back(steps).copied().unwrap_or(self.boundary);
        let oldest = if back(1) == self.boundary { self.boundary } else { back(2) };
        let term = |token: u32, place: usize| u64::from(token).wrapping_mul(self.multipliers[place]);
        let bigram = term(back(0), 0) ^ term(back(1), 1);
        let trigram = bigram ^ term(oldest, 2);
        self.heads.iter().enumerate().map(move |(head, &(first, count))| {
            (first + if head < self.heads.len() / 2 { bigram } else { trigram } % count) as usize
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_match_the_released_model() {
        let extra = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171];
        let counts = extra.map(|extra| 20_000_000 + extra);
        let hash = NgramHash {
            multipliers: [23703573157769, 20109073645365, 8052911324071],
            heads: (0..16).map(|head| (counts[..head].iter().sum(), counts[head])).collect(),
            boundary: 248044,
        };
        let tokens = [248045, 846, 198, 248044, 9419];
        let expected = [
            [13981229, 146384625, 173637879, 312970430],
            [4908448, 159207155, 170314019, 308659387],
            [4582007, 145212418, 163775156, 317942745],
            [16849591, 158125394, 172066454, 306781843],
            [6783314, 151975917, 166590818, 304278145],
        ];
        for (index, expected) in expected.into_iter().enumerate() {
            let rows: Vec<_> = hash.rows(&tokens[..=index]).collect();
            assert_eq!([rows[0], rows[7], rows[8], rows[15]], expected, "token {index}");
        }
    }
}
