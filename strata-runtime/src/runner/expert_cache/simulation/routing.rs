//! Synthetic routing with the statistics that are published for Flash-Next.

use std::ops::Range;
use std::sync::LazyLock;

use fastrand::Rng;

pub const EXPERTS: usize = 512;
pub const ACTIVE: usize = 10;
/// So many layers stand for all.
pub const LAYERS: usize = 4;
const TOKENS: usize = 34_000;

/// A choice repeats the last token's with the first chance, and one of the last `RECENT` tokens' with the second.
const REPEATS: [f64; 2] = [0.31, 0.15];
const RECENT: usize = 64;
/// Any other is drawn by a log-normal weight, of which one part lasts and one follows the topic.
const SPREADS: [f64; 2] = [1.45, 1.35];
/// After so many tokens, this share of the experts have a new part in the topic.
const TOPIC_STEP: (usize, f64) = (32, 0.04);

/// For each layer, each token's choices.
pub static ROUTING: LazyLock<[Vec<[u16; ACTIVE]>; LAYERS]> =
    LazyLock::new(|| std::array::from_fn(|layer| draw(&mut Rng::with_seed(layer as u64))));

fn draw(random: &mut Rng) -> Vec<[u16; ACTIVE]> {
    let normal = |random: &mut Rng| 2.0 * (random.f64() + random.f64() + random.f64() - 1.5);
    let mut parts: Vec<_> = (0..EXPERTS).map(|_| [normal(random), normal(random)]).collect();
    let (mut rows, mut sums) = (Vec::<[u16; ACTIVE]>::new(), [0.0; EXPERTS]);
    for token in 0..TOKENS {
        if token % TOPIC_STEP.0 == 0 {
            let mut total = 0.0;
            for (sum, [lasting, topical]) in sums.iter_mut().zip(&mut parts) {
                if random.f64() < TOPIC_STEP.1 {
                    *topical = normal(random);
                }
                total += (SPREADS[0] * *lasting + SPREADS[1] * *topical).exp();
                *sum = total;
            }
        }
        let (mut row, mut rank) = ([0; ACTIVE], 0);
        while rank < ACTIVE {
            let (chance, point) = (if token > 0 { random.f64() } else { 1.0 }, random.f64() * sums[EXPERTS - 1]);
            row[rank] = if chance < REPEATS[0] {
                rows[token - 1][rank]
            } else if chance < REPEATS[0] + REPEATS[1] {
                rows[token - random.usize(1..=token.min(RECENT))][random.usize(..ACTIVE)]
            } else {
                sums.partition_point(|&sum| sum < point) as u16
            };
            rank += usize::from(!row[..rank].contains(&row[rank]));
        }
        rows.push(row);
    }
    rows
}

/// How many of these tokens choose each of a layer's experts.
pub fn rows_of(layer: usize, tokens: impl IntoIterator<Item = usize>) -> Vec<u16> {
    let (mut rows, choices) = (vec![0; EXPERTS], &ROUTING[layer]);
    tokens.into_iter().flat_map(|token| choices[token]).for_each(|expert| rows[usize::from(expert)] += 1);
    rows
}

/// The same for a run of tokens, which is quick however long it is.
pub fn rows_of_run(layer: usize, tokens: Range<usize>) -> Vec<u16> {
    const STEP: usize = 64;
    static SUMS: LazyLock<[Vec<Vec<u16>>; LAYERS]> = LazyLock::new(|| {
        let sums = |layer| {
            let mut sums = vec![vec![0; EXPERTS]];
            (0..TOKENS / STEP).for_each(|step| sums.push(until(layer, &sums[step], step * STEP..(step + 1) * STEP)));
            sums
        };
        std::array::from_fn(sums)
    });
    fn until(layer: usize, before: &[u16], tokens: Range<usize>) -> Vec<u16> {
        rows_of(layer, tokens).iter().zip(before).map(|(rows, before)| rows + before).collect()
    }
    let [start, end] = [tokens.start, tokens.end].map(|at| until(layer, &SUMS[layer][at / STEP], at - at % STEP..at));
    end.iter().zip(start).map(|(end, start)| end - start).collect()
}

#[test]
fn it_has_the_published_statistics() {
    let mean =
        |of: &dyn Fn(usize) -> usize, count: usize| (0..LAYERS).map(of).sum::<usize>() as f64 / (LAYERS * count) as f64;
    for (tokens, published) in [(2, 15.8), (4, 25.6), (8, 43.0), (16, 66.0)] {
        let distinct = |layer, start| rows_of(layer, start..start + tokens).iter().filter(|&&rows| rows > 0).count();
        let found = mean(&|layer| (0..256).map(|step| distinct(layer, 16 * step)).sum(), 256);
        assert!((found / published - 1.0).abs() < 0.05, "{found} experts in {tokens} tokens");
    }
    let hottest_tenth = |layer| {
        let mut rows = rows_of(layer, 0..2048);
        rows.sort_unstable();
        rows.into_iter().rev().take(EXPERTS / 10).map(usize::from).sum()
    };
    let share = mean(&hottest_tenth, 2048 * ACTIVE);
    assert!((0.55..=0.69).contains(&share), "the hottest tenth has {share}");

    // An LRU cache hits if fewer experts than it holds have been used since.
    let distances = ROUTING.each_ref().map(|choices| {
        let mut latest: Vec<_> = (0..EXPERTS as u16).collect();
        let distance = |expert| {
            let distance = latest.iter().position(|other| other == expert).unwrap();
            latest[..=distance].rotate_right(1);
            distance
        };
        choices[..2560].iter().flatten().map(distance).collect::<Vec<_>>().split_off(512 * ACTIVE)
    });
    for (slots, published) in [(4000, 0.795), (5500, 0.865), (7000, 0.907), (9000, 0.944)] {
        let hits = mean(&|layer| distances[layer].iter().filter(|&&since| since < slots / 48).count(), 2048 * ACTIVE);
        assert!((hits - published).abs() < 0.02, "{hits} in {slots} slots");
    }
}
