//! How much each expert has been used lately, which says what it is worth to keep.

/// Uses are summed over three horizons: the half-life of each in tokens, and its weight in an expert's worth. The first
/// favours the last few tokens' experts, and the last only orders those that the others have forgotten.
const HORIZONS: [(f32, f32); 3] = [(3.0, 1.5), (72.0, 1.0), (2048.0, 0.002)];
/// What a prompt's use counts for, since a reply need not route like its prompt.
const PROMPT_WEIGHT: f32 = 0.5;
/// For the same reason, a prompt of any length ages the replies before it by no more than this many tokens.
const PROMPT_AGE: usize = 144;
/// A chunk's earlier rows are not counted.
pub(super) const COUNTED_ROWS: usize = 512;
/// Fading subtracts this, so that sums reach zero before they are subnormal, which is slow.
const FLOOR: f32 = 1e-20;

/// For the experts of all layers, one after another.
pub(super) struct Demand(Vec<[f32; HORIZONS.len()]>);

impl Demand {
    pub fn new(experts: usize) -> Self {
        Self(vec![Default::default(); experts])
    }

    /// A use some tokens ago is worth about one.
    #[inline(always)]
    pub fn worth(&self, expert: usize) -> f32 {
        let sums = &self.0[expert];
        HORIZONS[0].1 * sums[0] + HORIZONS[1].1 * sums[1] + HORIZONS[2].1 * sums[2]
    }

    /// Its uses over the longest horizon, which say best what a prompt or the further future will need.
    #[inline(always)]
    pub fn lasting(&self, expert: usize) -> f32 {
        self.0[expert][2]
    }

    #[inline(always)]
    pub fn credit(&mut self, expert: usize, [short, middle, long]: [f32; HORIZONS.len()]) {
        let sums = &mut self.0[expert];
        *sums = [sums[0] + short, sums[1] + middle, sums[2] + long];
    }

    /// Counts the choices of a chunk's last rows in the layer that starts at `first`.
    pub fn credit_prompt(&mut self, first: usize, choices: &[u16], active: usize) {
        let (mut weights, factors) = ([PROMPT_WEIGHT; HORIZONS.len()], factors(1.0));
        for row in choices.chunks(active).rev().take(COUNTED_ROWS) {
            row.iter().for_each(|&expert| self.credit(first + usize::from(expert), weights));
            weights = faded(weights, factors);
        }
    }

    pub fn fade(&mut self, tokens: f32) {
        let factors = factors(tokens);
        self.0.iter_mut().for_each(|sums| *sums = faded(*sums, factors));
    }

    pub fn fade_for_prompt(&mut self, rows: usize) {
        self.fade(rows.min(PROMPT_AGE) as f32);
    }
}

fn factors(tokens: f32) -> [f32; HORIZONS.len()] {
    HORIZONS.map(|(half_life, _)| (-tokens / half_life).exp2())
}

#[inline(always)]
fn faded(sums: [f32; HORIZONS.len()], factors: [f32; HORIZONS.len()]) -> [f32; HORIZONS.len()] {
    let fade = |horizon: usize| (sums[horizon] * factors[horizon] - FLOOR).max(0.0);
    [fade(0), fade(1), fade(2)]
}
