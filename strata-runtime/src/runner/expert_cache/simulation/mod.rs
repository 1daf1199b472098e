//! Tries the code that plans misses on simulated PCs, against a grid of fixed settings.
//!
//! `cargo test -p strata-runtime --lib simulation -- --nocapture` prints the figures that docs/performance.md has.

mod decoding;
mod pc;
mod prompts;
mod routing;
mod short_ram;

use self::decoding::token_time;
use self::pc::Pc;
use self::prompts::{LONG_ROWS, MOST_ROWS, Reader};

/// The planner may take this many times as long as the best fixed setting.
const TOLERANCE: f64 = 1.1;

/// Six threads with AVX2, on Q2_0 experts and on IQ3 ones.
const AVX2: [f64; 2] = [43.0, 26.0];
const SLOW_AVX2: [f64; 2] = [16.0, 10.0];
/// Cards like an RTX 3060 and an RTX 5070.
const SLOW_CARD: (f64, f64) = (360.0, 2500.0);
const FAST_CARD: (f64, f64) = (672.0, 5500.0);

const PCS: [Pc; 6] = [
    Pc { link: 12.0, ram: 40.0, cpu: AVX2, card: SLOW_CARD },
    Pc { link: 12.0, ram: 40.0, cpu: AVX2, card: FAST_CARD },
    Pc { link: 25.0, ram: 45.0, cpu: AVX2, card: FAST_CARD },
    Pc { link: 25.0, ram: 45.0, cpu: SLOW_AVX2, card: FAST_CARD },
    Pc { link: 50.0, ram: 45.0, cpu: AVX2, card: FAST_CARD },
    Pc { link: 50.0, ram: 70.0, cpu: AVX2, card: FAST_CARD },
];

/// What a planner knows of the PC.
#[derive(Clone, Copy, Debug)]
struct Belief {
    /// Loading found the link so many times slower than it is, as when it has been idle.
    link_error: f64,
    revises: bool,
}

impl Belief {
    const WARM: Self = Self { link_error: 1.0, revises: true };
    const COLD: Self = Self { link_error: 4.0, revises: true };
    /// Planners that never learn better, which show that the tests can fail.
    const WRONG: [Self; 2] = [Self { link_error: 4.0, revises: false }, Self { link_error: 0.25, revises: false }];

    fn measure(self, pc: &Pc, experts: usize, rows: usize) -> [f64; 3] {
        let [copy, host, host_row] = pc.measure(experts, rows);
        [copy * self.link_error, host, host_row]
    }
}

/// Checks how much longer than the best fixed setting each planner takes: the warm one, the cold one, and the wrong ones.
fn check(ratios: impl IntoIterator<Item = [f64; 4]>) {
    let worst = worst(ratios);
    assert!(worst[..2].iter().all(|&ratio| ratio <= TOLERANCE), "{worst:.3?}");
    assert!(worst[2..].iter().all(|&ratio| ratio > TOLERANCE), "a wrong planner passes: {worst:.3?}");
}

fn worst(ratios: impl IntoIterator<Item = [f64; 4]>) -> [f64; 4] {
    ratios.into_iter().fold([0.0; 4], |worst, ratios| std::array::from_fn(|index| ratios[index].max(worst[index])))
}

fn beliefs() -> [Belief; 4] {
    [Belief::WARM, Belief::COLD, Belief::WRONG[0], Belief::WRONG[1]]
}

#[test]
fn decoding_is_near_the_best_fixed_setting() {
    use decoding::Setting::{Fixed, Planned};
    let ratios = |(pc, has_drafts)| {
        let grid =
            (0..=5).flat_map(|fifths| [false, true].map(|admits| Fixed { share: f64::from(fifths) / 5.0, admits }));
        let times = grid.map(|setting| (token_time(pc, has_drafts, setting), setting));
        let (best, setting) = times.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let ratios = beliefs().map(|belief| token_time(pc, has_drafts, Planned(belief)) / best);
        println!("{pc:?}, drafts {has_drafts}: {ratios:.3?} of {:.0} tokens/s with {setting:?}", 1.0 / best);
        ratios
    };
    check(PCS.iter().flat_map(|pc| [(pc, false), (pc, true)]).map(ratios));
}

/// The seconds for the first prompt after loading.
fn first_prompt(pc: &Pc, tokens: usize, belief: Belief) -> f64 {
    Reader::new(pc, prompts::Setting::Planned(belief)).read(tokens)
}

/// Both sides of each length at which a rule changes.
const EDGES: [usize; 4] = [LONG_ROWS - 1, LONG_ROWS, MOST_ROWS, MOST_ROWS + 1];

#[test]
fn prompts_are_near_the_best_fixed_setting() {
    use prompts::Setting::{Fixed, Planned};
    let even = (0..=20).map(|step| (100.0 * 320_f64.powf(f64::from(step) / 20.0)).round() as usize);
    // A prompt that is a little longer than a chunk is the hardest to cut.
    let lengths: Vec<_> = even.chain(EDGES).chain([200, 600, 1200, 2400, 4800].map(|more| MOST_ROWS + more)).collect();
    let ratios = |pc: &Pc| {
        let mut blind_cut = 0_f64;
        let ratios = worst(lengths.iter().map(|&tokens| {
            let chunks = [4096, 8192, 12_288, tokens.div_ceil(2)].into_iter().filter(|&rows| rows < tokens);
            let shares = || (0..=10).map(|tenths| Some(f64::from(tenths) / 10.0)).chain([None]);
            let grid = chunks.chain([MOST_ROWS]).flat_map(|rows| shares().map(move |share| Fixed { rows, share }));
            let best = grid.map(|setting| Reader::new(pc, setting).read(tokens)).fold(f64::MAX, f64::min);
            let mut ratios = beliefs().map(|belief| first_prompt(pc, tokens, belief) / best);
            // The very first prompt is cut before the link has been seen at work, so a cold measurement can mislead that.
            if tokens > MOST_ROWS {
                let mut reader = Reader::new(pc, Planned(Belief::COLD));
                reader.read(100);
                blind_cut = blind_cut.max(std::mem::replace(&mut ratios[1], reader.read(tokens) / best));
            }
            ratios
        }));
        println!("{pc:?}: {ratios:.3?}; {blind_cut:.3} if it is cold and must cut the first prompt");
        assert!(blind_cut < 1.2, "{pc:?}");
        ratios
    };
    check(PCS.iter().map(ratios));
}

#[test]
fn there_is_no_cliff_between_two_lengths() {
    let mut lengths: Vec<_> = (100..=32_000).step_by(100).chain(EDGES).collect();
    lengths.sort_unstable();
    for pc in &PCS {
        let times: Vec<_> = lengths.iter().map(|&tokens| (tokens, first_prompt(pc, tokens, Belief::WARM))).collect();
        // A longer prompt should neither take more time for each token, nor less in all.
        let step = |&[(shorter, before), (longer, after)]: &[(usize, f64); 2]| {
            ((after / before * shorter as f64 / longer as f64).max(before / after), shorter)
        };
        let (step, tokens) = times.array_windows().map(step).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{pc:?}: the steepest step is {step:.3}, after {tokens} tokens");
        assert!(step <= TOLERANCE, "{pc:?}");
    }
}
