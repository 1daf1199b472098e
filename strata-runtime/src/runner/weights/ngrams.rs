//! Gathers a window's rows of the n-gram table from disk, as activations.
//!
//! Half of a token's rows depend on its bigram and half on its trigram. The rows of recent n-grams are kept, so a text
//! that repeats one reads it once. A prompt's rows are read on other threads, ahead of the chunk that needs them.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::OnceCell;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use strata_kernels::Device;
use strata_model::layers::Ple;

use crate::runner::error::Result;

/// Tokens that one thread gathers at a time. A window of no more is gathered without waking any other.
const GROUP_TOKENS: usize = 8;
/// Threads that read ahead, and the n-grams that each reads at once.
const READERS: usize = 4;
const AHEAD_NGRAMS: usize = 32;
/// How far a prompt is read beyond a chunk.
pub(crate) const AHEAD_TOKENS: usize = 16_384;
/// The cache holds the latest so many n-grams, and up to as many before them. Each takes 720 bytes in Flash-Next.
const KEPT_NGRAMS: usize = 4 * AHEAD_TOKENS;

/// A token with the two before it, or as many as there are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Trigram {
    tokens: [u32; 3],
    count: u8,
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

    fn ngrams(self) -> [Ngram; 2] {
        let bigram = Self { tokens: [0, self.tokens[1], self.tokens[2]], count: self.count.min(2) };
        [Ngram { tokens: bigram, half: 0 }, Ngram { tokens: self, half: 1 }]
    }
}

/// What decides one half of a token's rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Ngram {
    tokens: Trigram,
    half: u8,
}

/// Some n-grams whose rows are read together, by the first thread that wants them.
struct Batch {
    ngrams: Vec<Ngram>,
    /// Their rows as the file stores them. It stays empty after an error, which the next to want them meets again.
    bytes: OnceCell<Vec<u8>>,
    /// Whether it is still waiting for a reader, or for the disk.
    is_pending: AtomicBool,
}

/// A batch, and an n-gram's place in it.
type Place = (Arc<Batch>, usize);

impl Batch {
    fn read(&self, ple: &Ple) -> strata_model::Result<&[u8]> {
        let each = ple.hash.heads() / 2;
        let rows = |&Ngram { tokens: Trigram { tokens, count }, half }: &Ngram| {
            ple.hash.rows(&tokens[3 - usize::from(count)..]).skip(usize::from(half) * each).take(each)
        };
        let read = || ple.table.read_rows(&self.ngrams.iter().flat_map(rows).collect::<Vec<_>>());
        self.bytes.get_or_try_init(read).map(Vec::as_slice)
    }
}

pub(crate) struct Gatherer {
    ple: Arc<Ple>,
    /// They mostly wait for the disk, and so are kept apart from the threads that compute.
    readers: ThreadPool,
    /// The newer generation first.
    cache: [HashMap<Ngram, Place>; 2],
    kept_ngrams: usize,
}

impl Gatherer {
    pub fn new(ple: &Ple) -> Result<Self> {
        let readers =
            ThreadPoolBuilder::new().num_threads(READERS).thread_name(|index| format!("strata-table-{index}"));
        let readers = readers.build().map_err(|error| strata_kernels::Error::Threads(error.to_string()))?;
        Ok(Self { ple: Arc::new(ple.clone()), readers, cache: Default::default(), kept_ngrams: KEPT_NGRAMS })
    }

    /// Starts reading the rows of these tokens, in their order.
    pub fn read_ahead(&mut self, trigrams: &[Trigram]) {
        for trigrams in trigrams.chunks(AHEAD_NGRAMS / 2) {
            if let Some(batch) = self.admit(trigrams) {
                batch.is_pending.store(true, Ordering::Relaxed);
                // A batch that the cache has dropped meanwhile is not worth reading.
                let (batch, ple) = (Arc::downgrade(&batch), self.ple.clone());
                self.readers.spawn_fifo(move || {
                    if let Some(batch) = batch.upgrade() {
                        let _ = batch.read(&ple);
                        batch.is_pending.store(false, Ordering::Relaxed);
                    }
                });
            }
        }
    }

    /// How many of the first tokens are no longer being read ahead.
    pub fn ready(&self, trigrams: &[Trigram]) -> usize {
        let is_pending = |ngram| self.find(&ngram).is_some_and(|(batch, _)| batch.is_pending.load(Ordering::Relaxed));
        trigrams.iter().take_while(|trigram| !trigram.ngrams().into_iter().any(is_pending)).count()
    }

    /// Writes one row of activations for each trigram, and gives the bytes written.
    pub fn gather(
        &mut self,
        trigrams: &[Trigram],
        device: &Device,
        threads: &ThreadPool,
        output: &mut [u8],
    ) -> Result<usize> {
        let mut places = Vec::with_capacity(2 * trigrams.len());
        for trigrams in trigrams.chunks(GROUP_TOKENS) {
            self.admit(trigrams);
            let ngrams = trigrams.iter().flat_map(|trigram| trigram.ngrams());
            places.extend(ngrams.map(|ngram| self.find(&ngram).expect("it has just been admitted").clone()));
        }
        let (ple, token_bytes) = (&self.ple, self.ple.key.inputs() * device.activation_bytes());
        let output = &mut output[..trigrams.len() * token_bytes];
        let gather = |(places, output): (&[Place], &mut [u8])| {
            let mut values = vec![0.0; ple.key.inputs() / 2];
            for ((batch, place), output) in places.iter().zip(output.chunks_mut(token_bytes / 2)) {
                let rows = batch.read(ple)?;
                let bytes = rows.len() / batch.ngrams.len();
                ple.table.decode_rows(&rows[place * bytes..][..bytes], &mut values);
                device.encode_activations(&values, output);
            }
            Result::<_>::Ok(())
        };
        if trigrams.len() <= GROUP_TOKENS {
            gather((&places, output))?;
        } else {
            let groups = places.par_chunks(2 * GROUP_TOKENS).zip(output.par_chunks_mut(GROUP_TOKENS * token_bytes));
            threads.install(|| groups.try_for_each(gather))?;
        }
        Ok(trigrams.len() * token_bytes)
    }

    fn find(&self, ngram: &Ngram) -> Option<&Place> {
        self.cache.iter().find_map(|generation| generation.get(ngram))
    }

    /// Makes a batch of the n-grams that the cache lacks, if there are any. Afterwards it has those of all these tokens.
    fn admit(&mut self, trigrams: &[Trigram]) -> Option<Arc<Batch>> {
        if self.cache[0].len() >= self.kept_ngrams {
            self.cache[1] = mem::take(&mut self.cache[0]);
        }
        let mut ngrams = Vec::new();
        for ngram in trigrams.iter().flat_map(|trigram| trigram.ngrams()) {
            if self.find(&ngram).is_none() && !ngrams.contains(&ngram) {
                ngrams.push(ngram);
            }
        }
        let batch = (!ngrams.is_empty())
            .then(|| Arc::new(Batch { ngrams, bytes: OnceCell::new(), is_pending: false.into() }))?;
        self.cache[0].extend(batch.ngrams.iter().zip(0..).map(|(&ngram, place)| (ngram, (batch.clone(), place))));
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use strata_model::Model;
    use strata_tests::{MINI_NEXT, fixture};

    use super::*;

    /// What the table has for each token, read with no cache.
    fn expected(ple: &Ple, tokens: &[u32]) -> Vec<f32> {
        let rows: Vec<_> = (1..=tokens.len()).flat_map(|end| ple.hash.rows(&tokens[..end])).collect();
        let mut values = vec![0.0; rows.len() * ple.table.width()];
        for (&row, values) in rows.iter().zip(values.chunks_mut(ple.table.width())) {
            ple.table.decode_rows(&ple.table.read_rows(&[row]).unwrap(), values);
        }
        values
    }

    fn gather(gatherer: &mut Gatherer, trigrams: &[Trigram]) -> Vec<f32> {
        let (device, threads) = (Device::cpu(1).unwrap(), ThreadPoolBuilder::new().num_threads(3).build().unwrap());
        let mut values = vec![0.0; trigrams.len() * gatherer.ple.key.inputs()];
        gatherer.gather(trigrams, &device, &threads, bytemuck::cast_slice_mut(&mut values)).unwrap();
        values
    }

    #[test]
    fn rows_are_right_whatever_is_kept_or_read_ahead_and_the_cache_stays_small() {
        let (model, mut rng) = (Model::open(fixture(MINI_NEXT)).unwrap(), fastrand::Rng::with_seed(1));
        let ple = model.ple().unwrap();
        // Few tokens, so that n-grams recur, and among them 0, which also pads a text's first trigrams.
        let tokens: Vec<_> = [0, 0, 0].into_iter().chain((0..600).map(|_| rng.u32(..7))).collect();
        let (trigrams, expected): (Vec<_>, _) = (Trigram::each(&[], &tokens).collect(), expected(ple, &tokens));
        for (kept_ngrams, chunk, ahead) in [(KEPT_NGRAMS, 603, 0), (KEPT_NGRAMS, 3, 50), (20, 100, 200), (1, 9, 0)] {
            let (mut gatherer, mut actual) = (Gatherer { kept_ngrams, ..Gatherer::new(ple).unwrap() }, Vec::new());
            for start in (0..tokens.len()).step_by(chunk) {
                let rest = &trigrams[start..];
                gatherer.read_ahead(&rest[..ahead.min(rest.len())]);
                actual.extend(gather(&mut gatherer, &rest[..chunk.min(rest.len())]));
                assert!(gatherer.cache.iter().all(|generation| generation.len() < kept_ngrams + AHEAD_NGRAMS));
            }
            assert_eq!(actual, expected, "{kept_ngrams} kept, chunks of {chunk}");
        }
    }

    #[test]
    fn a_text_that_repeats_is_read_once_and_ahead() {
        let model = Model::open(fixture(MINI_NEXT)).unwrap();
        let trigrams: Vec<_> = Trigram::each(&[], &[3, 4, 5, 6, 7].repeat(100)).collect();
        let mut gatherer = Gatherer::new(model.ple().unwrap()).unwrap();
        gatherer.read_ahead(&trigrams);
        while gatherer.ready(&trigrams) < trigrams.len() {
            std::thread::yield_now();
        }
        let (batch, _) = gatherer.find(&trigrams[499].ngrams()[1]).unwrap().clone();
        // Five bigrams and five trigrams, and the three shorter ones at the start.
        assert_eq!((batch.ngrams.len(), batch.bytes.get().is_some()), (13, true));
        gather(&mut gatherer, &trigrams);
        assert!(gatherer.cache.iter().flat_map(HashMap::values).all(|(other, _)| Arc::ptr_eq(other, &batch)));
    }
}
