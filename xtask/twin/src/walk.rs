//! The twin's weights that are not noise. They make token i + 1 follow token i, with text-like routing on the way.
//!
//! An embedding has five parts. The first three drift along the ids at different speeds (never, over a passage, over
//! a few words) and the routers read them, so that near tokens share experts. The last two are random signs that
//! identify a token, and that the head matches: the code names the token itself, and the hint, which is all that the
//! draft layer sees, names it three times in four.

use fastrand::Rng;
use half::{bf16, f16};
use rayon::prelude::*;
use strata_kernels::Format;

use crate::shape::Shape;
use crate::tensors::Tensor;
use crate::tokenizer::RESERVED;

pub const WIDTH: usize = Shape::FLASH_NEXT.width;
const VOCABULARY: usize = Shape::FLASH_NEXT.vocabulary;
/// Ids below this are ordinary text.
const WORDS: usize = VOCABULARY - RESERVED;
/// The root mean square of an embedding. Each block adds about 2% of it.
pub const RESIDUAL: f32 = 18.0;

/// The drifting parts: their values, the tokens over which they decay, and their weight in a router.
const DRIFTS: [(usize, f32, f32); 3] = [(128, f32::INFINITY, 1.6), (384, 964.0, 1.53), (512, 3.1, 2.25)];
const DRIFT_WIDTH: usize = 1024;
const CODE_WIDTH: usize = 768;
const CODE_ROUTER_WEIGHT: f32 = 0.52;
const DRAFT_HITS: f32 = 0.75;
/// Drifting values that one task computes.
const BAND: usize = 64;

/// Under hard routing, topics and turns start at this id, as `strata bench`'s first prompt does, and every so many ids on.
pub const FIRST_ID: usize = 1000;
pub const TOPIC: usize = 512;
pub const TURN: usize = 4096;
/// Under hard routing, layers take turns to weigh the two slow parts by these, so that some favour few experts.
const SKEWS: [f32; 8] = [1.15, 0.6, 1.55, 0.85, 1.3, 0.7, 1.7, 1.0];

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Routing {
    /// All layers alike, along one text that drifts
    Plain,
    /// Layers of unequal skew, a new topic every 512 ids from id 1000 on, and other favourite experts every 4,096
    Hard,
}

/// A generator of its own for each `(seed, purpose, index)`, so that work can be split in any way.
pub fn rng(seed: u64, purpose: &str, index: usize) -> Rng {
    let words = purpose.bytes().map(u64::from).chain([index as u64]);
    Rng::with_seed(words.fold(Rng::with_seed(seed).u64(..), |state, word| Rng::with_seed(state ^ word).u64(..)))
}

/// Nearly normal, with unit variance: the sum of four uniform values.
pub fn normal(rng: &mut Rng) -> f32 {
    let bits = rng.u64(..);
    let sum: u64 = (0..4).map(|part| bits >> (16 * part) & 0xffff).sum();
    (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
}

pub struct Walk {
    seed: u64,
    routing: Routing,
    /// For each band, for each token, values from -4 to 3.
    drift: Vec<Vec<[i8; BAND]>>,
}

impl Walk {
    pub fn new(seed: u64, tokens: usize, routing: Routing) -> Self {
        let decays: Vec<_> = DRIFTS.iter().flat_map(|&(width, decay, _)| vec![decay; width / BAND]).collect();
        let band = |(band, decay): (usize, &f32)| {
            let mut rng = rng(seed, "drift", band);
            let keep = (-1.0 / decay).exp();
            let fresh = (1.0 - keep * keep).sqrt();
            let mut state = [(); BAND].map(|()| normal(&mut rng));
            // A topic draws the passage's part afresh, and a turn half of the part that never drifts.
            let period = match band * BAND {
                0 => Some(TURN),
                first => (DRIFTS[0].0..DRIFTS[0].0 + DRIFTS[1].0).contains(&first).then_some(TOPIC),
            };
            let period = period.filter(|_| routing == Routing::Hard);
            let step = |token: usize| {
                let restarts = period.is_some_and(|period| token % period == FIRST_ID % period);
                let (keep, fresh) = if restarts { (0.0, 1.0) } else { (keep, fresh) };
                state.iter_mut().for_each(|value| *value = keep * *value + fresh * normal(&mut rng));
                state.map(|value| (value / 0.6 + 4.5).clamp(0.0, 7.0) as i8 - 4)
            };
            (0..tokens).map(step).collect()
        };
        Self { seed, routing, drift: decays.par_iter().enumerate().map(band).collect() }
    }

    /// Fills `out` with whole rows of one of the twin's tensors, from `first` on.
    pub fn fill(&self, tensor: &Tensor, first: usize, out: &mut [u8]) {
        let mut rng = rng(self.seed, &tensor.name, first);
        let rows = out.chunks_mut(tensor.format.row_bytes(tensor.shape[0])).zip(first..);
        match tensor.name.rsplit('.').nth(1) {
            Some("token_embd") => rows.for_each(|(out, row)| self.embedding(row, out)),
            Some("output") => rows.for_each(|(out, row)| self.head(row, out)),
            Some("ffn_gate_inp") => rows.for_each(|(out, _)| router(&mut rng, self.skew(tensor), out)),
            Some("eh_proj") => rows.for_each(|(out, row)| draft_input(&mut rng, row, out)),
            _ => tensor.fill(self.seed, first, out),
        }
    }

    fn skew(&self, router: &Tensor) -> f32 {
        let layer = router.name.split('.').find_map(|part| part.parse::<usize>().ok()).expect("a router has a layer");
        if self.routing == Routing::Hard { SKEWS[layer % SKEWS.len()] } else { 1.0 }
    }

    fn signs(&self, purpose: &str, token: usize, size: i8) -> impl Iterator<Item = i8> {
        let mut rng = rng(self.seed, purpose, token);
        (0..CODE_WIDTH).map(move |_| size * (2 * i8::from(rng.bool()) - 1))
    }

    /// One row of the embedding, as Q3_K.
    fn embedding(&self, token: usize, out: &mut [u8]) {
        // A wrong hint is another word of the same passage.
        let is_right = rng(self.seed, "hit", token).f32() < DRAFT_HITS;
        let hinted = if is_right { token } else { (token + 32 + token * 7919 % 256) % WORDS };
        let drift = self.drift.iter().flat_map(|band| band[token]);
        let values = drift.chain(self.signs("hint", hinted, 2)).chain(self.signs("code", token, 2));
        let codes: Vec<_> = values.map(|value| (value + 4) as u8).collect();
        for (codes, block) in codes.chunks(256).zip(out.chunks_mut(Format::Q3_K.block_bytes())) {
            pack_bits(codes, 2, 1, &mut block[..32]);
            pack_bits(codes, 0, 2, &mut block[32..96]);
            // Every group's scale is one.
            block[96..104].fill(0x11);
            block[104..108].fill(0xaa);
            block[108..].copy_from_slice(&f16::from_f32(0.53 * RESIDUAL).to_le_bytes());
        }
    }

    /// One row of the head, as Q5_K. It matches the token before.
    fn head(&self, token: usize, out: &mut [u8]) {
        let (before, mut rng) = ((token + VOCABULARY - 1) % VOCABULARY, rng(self.seed, "head", token));
        let noise = (0..DRIFT_WIDTH).map(|_| rng.i8(-1..=1));
        let values = noise.chain(self.signs("hint", before, 6)).chain(self.signs("code", before, 10));
        let codes: Vec<_> = values.map(|value| (value + 16) as u8).collect();
        for (codes, block) in codes.chunks(256).zip(out.chunks_mut(Format::Q5_K.block_bytes())) {
            // Every group's scale and minimum are one, so a weight is 0.005 * (code - 16).
            block[..4].copy_from_slice([0.005, 0.08].map(|scale| f16::from_f32(scale).to_le_bytes()).as_flattened());
            block[4..12].fill(0x01);
            block[12..16].fill(0x11);
            pack_bits(codes, 4, 1, &mut block[16..48]);
            pack_bits(codes, 0, 4, &mut block[48..]);
        }
    }
}

/// Stores `bits` bits of each code, from bit `lowest` up, as K-quants do: codes 32 apart share a byte.
fn pack_bits(codes: &[u8], lowest: usize, bits: usize, out: &mut [u8]) {
    out.fill(0);
    for (codes, out) in codes.chunks(32 * 8 / bits).zip(out.chunks_mut(32)) {
        for (plane, codes) in codes.chunks(32).enumerate() {
            for (byte, code) in out.iter_mut().zip(codes) {
                *byte |= (code >> lowest & ((1 << bits) - 1)) << (plane * bits);
            }
        }
    }
}

/// One row of a router, as BF16.
fn router(rng: &mut Rng, skew: f32, out: &mut [u8]) {
    let drifts = DRIFTS.iter().zip([skew, skew, 1.0]).map(|(&(width, _, weight), skew)| (width, weight * skew));
    let parts = drifts.chain([(CODE_WIDTH, CODE_ROUTER_WEIGHT); 2]);
    let scales = parts.flat_map(|(width, weight)| std::iter::repeat_n(0.6 * weight / (width as f32).sqrt(), width));
    for (scale, out) in scales.zip(out.chunks_mut(2)) {
        out.copy_from_slice(&bf16::from_f32(scale * normal(rng)).to_le_bytes());
    }
}

/// One row of the draft layer's input matrix, as Q8_0. It passes the next token's embedding on without its code.
fn draft_input(rng: &mut Rng, row: usize, out: &mut [u8]) {
    for (index, block) in out.chunks_mut(Format::Q8_0.block_bytes()).enumerate() {
        let (scale, codes) = block.split_at_mut(2);
        let reads_hidden = index >= WIDTH / 32;
        codes.fill_with(|| if reads_hidden { rng.i8(-1..=1) as u8 } else { 0 });
        let passes = index == row / 32 && row < WIDTH - CODE_WIDTH;
        if passes {
            codes[row % 32] = 100;
        }
        scale.copy_from_slice(&f16::from_f32(if passes { RESIDUAL / 100.0 } else { 0.02 }).to_le_bytes());
    }
}
