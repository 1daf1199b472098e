//! Chooses how many layers each of several cards takes, and which cards are worth using.
//!
//! It tries every way to cut the layers, against a rough model of the time of one turn in a conversation. Decode passes
//! through the cards one after another, so it wants layers where they are fastest, which is above all where their
//! experts fit. Prefill is pipelined, so it wants the cards to take equally long.

use std::ops::Range;

use itertools::Itertools;

use crate::runner::devices::MAX_DEVICES;

/// The turn: a tool's long result or a file, and a reply.
const PROMPT_TOKENS: f64 = 4096.0;
const REPLY_TOKENS: f64 = 512.0;
/// Keeping the whole of a default context is worth this share of the turn.
const CONTEXT_WORTH: f64 = 0.1;
/// A further card must shorten the turn by this share.
const LEAST_GAIN: f64 = 0.02;

// These are Flash-Next's on an H100.
/// What a layer's kernels take in a generated window, beyond reading its weights.
const LAYER_SECONDS: f64 = 34e-6;
/// What an expert cache adds to that, before any miss.
const PLACE_SECONDS: f64 = 10e-6;
const CROSSING_SECONDS: f64 = 50e-6;
/// Prefill's work for each byte of weights that a token uses: operations on the tensor cores, and bytes of activations.
const PROMPT_OPERATIONS: f64 = 3.5;
const PROMPT_TRAFFIC: f64 = 0.025;
/// The bytes of missing experts that a desktop's CPU computes in a second.
const HOST_RATE: f64 = 40e9;

/// A device, as far as the choice depends on it. Rates are for a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Card {
    /// What is left for layers, beside the memory that windows work in.
    pub bytes: f64,
    pub bandwidth: f64,
    pub operations: f64,
    pub link: f64,
}

/// The bytes of some layers. The first layer's count the embedding, and the last one's the head and the draft layer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    /// Weights that every token reads.
    pub dense: f64,
    /// It stays on a card only if all experts do.
    pub embedding: f64,
    pub experts: f64,
    /// The experts that one token uses.
    pub active: f64,
    /// One sequence of a useful length.
    pub sequence: f64,
    /// What it takes beyond that to fill the context.
    pub further: f64,
}

/// What a card would make of a run of layers.
struct Estimate {
    /// Bytes that it lacks to run them at all.
    shortfall: f64,
    /// The share of the further context that it has no room for, and that no other card can then use.
    lost_context: f64,
    window_seconds: f64,
    prompt_token_seconds: f64,
    /// For copying in the experts that it lacks, as every long chunk must.
    link_seconds: f64,
}

/// A model's layers.
pub(super) struct Layers {
    /// The load of all layers before each, and lastly of them all.
    before: Vec<Load>,
    /// The weights that a prompt's token uses in one, which leave out the head.
    prompt_bytes: f64,
}

impl Load {
    fn plus(self, other: Self, times: f64) -> Self {
        Self {
            dense: self.dense + times * other.dense,
            embedding: self.embedding + times * other.embedding,
            experts: self.experts + times * other.experts,
            active: self.active + times * other.active,
            sequence: self.sequence + times * other.sequence,
            further: self.further + times * other.further,
        }
    }
}

/// The runs of layers that start at zero and have these lengths.
pub(super) fn runs(counts: &[usize]) -> impl Iterator<Item = Range<usize>> {
    counts.iter().scan(0, |start, count| Some(std::mem::replace(start, *start + count)..*start))
}

impl Layers {
    pub fn new(loads: &[Load]) -> Self {
        let mut before = vec![Load::default()];
        loads.iter().for_each(|&load| before.push(before[before.len() - 1].plus(load, 1.0)));
        Self { before, prompt_bytes: loads.iter().map(|load| load.dense + load.active).fold(f64::MAX, f64::min) }
    }

    /// How many layers each card should take, in their order. There must be a layer for each.
    pub fn cut(&self, cards: &[Card]) -> Vec<usize> {
        self.best_cut(cards).0
    }

    /// The cards that are worth using, by their indices and in the order of their layers.
    ///
    /// The one with the fastest memory comes last, since it also runs the head and the draft layer.
    pub fn choose(&self, cards: &[Card]) -> Vec<usize> {
        let order = (0..cards.len()).sorted_by(|&a, &b| cards[a].bandwidth.total_cmp(&cards[b].bandwidth));
        let (mut chosen, mut seconds) = (Vec::new(), f64::INFINITY);
        for count in 1..=MAX_DEVICES.min(self.count()) {
            let timed = |set: Vec<usize>| (self.best_cut(&set.iter().map(|&card| cards[card]).collect_vec()).1, set);
            let best = order.clone().combinations(count).map(timed).min_by(|a, b| a.0.total_cmp(&b.0));
            if let Some(best) = best.filter(|best| best.0 < (1.0 - LEAST_GAIN) * seconds) {
                (seconds, chosen) = best;
            }
        }
        chosen
    }

    /// The rows of a chunk that keep every card busy for as long as its link needs to bring the chunk's experts.
    pub fn link_rows(&self, cards: &[Card], counts: &[usize]) -> usize {
        let rows = |part: Estimate| (part.link_seconds / part.prompt_token_seconds) as usize;
        self.estimates(cards, counts).map(rows).max().unwrap_or(0)
    }

    fn count(&self) -> usize {
        self.before.len() - 1
    }

    fn best_cut(&self, cards: &[Card]) -> (Vec<usize>, f64) {
        let timed = |cuts: Vec<usize>| {
            let bounds = [0].into_iter().chain(cuts).chain([self.count()]);
            let counts = bounds.tuple_windows().map(|(start, end)| end - start).collect_vec();
            let seconds = self.turn_seconds(cards, &counts);
            (counts, seconds)
        };
        let best = (1..self.count()).combinations(cards.len() - 1).map(timed).min_by(|a, b| a.1.total_cmp(&b.1));
        best.expect("there is a layer for each card")
    }

    /// A byte that is lacking counts as a second, so a cut that does not fit is chosen only if none does.
    fn turn_seconds(&self, cards: &[Card], counts: &[usize]) -> f64 {
        let mut seconds = REPLY_TOKENS * CROSSING_SECONDS * (cards.len() - 1) as f64;
        let (mut slowest, mut lost_context) = (0_f64, 0_f64);
        for part in self.estimates(cards, counts) {
            // A prompt of this length is too short to fill the pipeline, so it takes between the longest and the sum.
            let prompt = part.link_seconds.max(PROMPT_TOKENS * part.prompt_token_seconds) / 2.0;
            seconds += part.shortfall + REPLY_TOKENS * part.window_seconds + prompt;
            (slowest, lost_context) = (slowest.max(prompt), lost_context.max(part.lost_context));
        }
        (seconds + slowest) * (1.0 + CONTEXT_WORTH * lost_context)
    }

    fn estimates(&self, cards: &[Card], counts: &[usize]) -> impl Iterator<Item = Estimate> {
        cards.iter().zip(runs(counts)).map(|(card, run)| self.estimate(card, run))
    }

    fn estimate(&self, card: &Card, run: Range<usize>) -> Estimate {
        let (load, layers) = (self.before[run.end].plus(self.before[run.start], -1.0), run.len() as f64);
        let room = card.bytes - load.dense;
        let spare = room - load.embedding - load.experts - load.sequence;
        let resident = Estimate {
            shortfall: (-spare).max(0.0),
            lost_context: ((load.further - spare) / load.further.max(1.0)).clamp(0.0, 1.0),
            window_seconds: layers * LAYER_SECONDS + (load.dense + load.active) / card.bandwidth,
            prompt_token_seconds: layers
                * self.prompt_bytes
                * (PROMPT_OPERATIONS / card.operations + PROMPT_TRAFFIC / card.bandwidth),
            link_seconds: 0.0,
        };
        if resident.shortfall == 0.0 || load.experts == 0.0 {
            return resident;
        }
        let cache = room - load.sequence.min(room.max(0.0) / 3.0);
        let share = (cache / load.experts).clamp(0.0, 1.0);
        // This follows the hit rates that are published for Flash-Next.
        let misses = (1.0 - share).powi(2) / (1.0 + 12.0 * share);
        let cache_seconds = layers * PLACE_SECONDS + misses * load.active / (card.link + HOST_RATE);
        Estimate {
            shortfall: (load.active - cache).max(0.0),
            // Beside an expert cache, keys and values go on in RAM.
            lost_context: 0.0,
            window_seconds: resident.window_seconds + cache_seconds,
            link_seconds: (1.0 - share) * load.experts / card.link,
            ..resident
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With so many gibibytes, of which a desktop, CUDA and the windows take 2.5. Rates are in GB/s and TFLOP/s.
    fn card(gibibytes: f64, bandwidth: f64, operations: f64, link: f64) -> Card {
        let bytes = (gibibytes - 2.5) * f64::from(1 << 30);
        Card { bytes, bandwidth: 1e9 * bandwidth, operations: 1e12 * operations, link: 1e9 * link }
    }

    /// 48 layers, of which the last has a head.
    fn model(layer: Load) -> Layers {
        let mut loads = [layer; 48];
        loads[47].dense += 0.7e9;
        Layers::new(&loads)
    }

    fn flash_next() -> Layers {
        model(Load { dense: 55e6, embedding: 0.0, experts: 708e6, active: 13.8e6, sequence: 20e6, further: 0.0 })
    }

    #[test]
    fn equal_cards_take_about_equal_runs() {
        for (gibibytes, count) in [(80.0, 2), (24.0, 2), (12.0, 2), (12.0, 3), (8.0, 4)] {
            let counts = flash_next().cut(&vec![card(gibibytes, 500.0, 60.0, 25.0); count]);
            assert_eq!(counts.iter().sum::<usize>(), 48);
            assert!(counts.iter().all(|layers| layers.abs_diff(48 / count) <= 3), "{gibibytes} GiB: {counts:?}");
        }
    }

    #[test]
    fn layers_go_where_memory_bandwidth_and_link_are() {
        let usual = card(12.0, 500.0, 60.0, 25.0);
        let taken = |first: Card| flash_next().cut(&[first, usual])[0];
        let even = taken(usual);
        assert!(taken(card(24.0, 500.0, 60.0, 25.0)) > even + 4);
        assert!(taken(card(12.0, 250.0, 60.0, 25.0)) < even - 2);
        assert!(taken(card(12.0, 500.0, 60.0, 3.0)) < even - 2);
    }

    #[test]
    fn two_cards_that_can_hold_every_expert_do() {
        let cards = [card(16.0, 900.0, 90.0, 6.0), card(32.0, 1000.0, 100.0, 25.0)];
        assert_eq!(flash_next().link_rows(&cards, &flash_next().cut(&cards)), 0);
        assert!(flash_next().link_rows(&cards, &[24, 24]) > 1000);
    }

    #[test]
    fn a_dense_model_fills_the_fast_card_and_no_more() {
        let (dense, slow, fast) = (
            model(Load { dense: 500e6, ..Load::default() }),
            card(12.0, 300.0, 25.0, 6.0),
            card(20.0, 1000.0, 160.0, 25.0),
        );
        assert_eq!(dense.cut(&[slow, fast]), [12, 36]);
        assert_eq!(dense.choose(&[fast, slow]), [1, 0]);
    }

    #[test]
    fn a_slightly_faster_card_is_not_filled_at_the_cost_of_the_context() {
        let cards = [card(24.0, 900.0, 90.0, 25.0), card(24.0, 1000.0, 160.0, 25.0)];
        let on_faster = |further| model(Load { dense: 600e6, further, ..Load::default() }).cut(&cards)[1];
        assert!(on_faster(0.0) > 30 && on_faster(300e6) < 27, "{} and {}", on_faster(0.0), on_faster(300e6));
    }

    #[test]
    fn only_cards_that_help_are_chosen() {
        let (small, old) = (card(12.0, 500.0, 60.0, 25.0), card(4.0, 130.0, 6.0, 3.0));
        assert_eq!(flash_next().choose(&[small, old, small]), [0, 2]);
        assert_eq!(flash_next().choose(&[card(48.0, 1000.0, 180.0, 25.0), small]), [0]);
        assert_eq!(flash_next().choose(&[card(8.0, 500.0, 60.0, 25.0); 6]).len(), MAX_DEVICES);
    }
}
