//! Decides which drafts a window checks, and how far the draft layer runs ahead for the next.
//!
//! Drafts never change a reply, so the only aim is tokens per second: expected tokens over expected cost. Every guess
//! is scored against the tokens that came, checked or not, so a poor source is watched without spending rows on it.

mod cost;
mod lookup;

use std::time::Duration;

use cost::CostModel;
pub(crate) use cost::Shape;
use lookup::{Lookup, MATCH_LENGTHS};

/// One window in this many runs the draft layer a step further than seems best, to keep both estimates fresh.
const PROBE_PERIOD: u64 = 16;
/// Below this acceptance the draft layer is probed a quarter as often. A new request starts well above it.
const HOPELESS: f64 = 0.2;
/// The weight that a guess keeps after each later one.
const MEMORY: f64 = 0.98;

/// The chance that a source's next guess is right, given that those before it were.
#[derive(Clone, Copy)]
struct Acceptance {
    right: f64,
    tried: f64,
}

impl Acceptance {
    /// A belief that a few guesses can overturn.
    fn expecting(chance: f64) -> Self {
        Self { right: 3.0 * chance, tried: 3.0 }
    }

    fn chance(self) -> f64 {
        self.right / self.tried
    }

    fn observe(&mut self, guesses: &[u32], tokens: &[u32]) {
        for (guess, token) in guesses.iter().zip(tokens) {
            self.tried = self.tried * MEMORY + 1.0;
            self.right = self.right * MEMORY + f64::from(guess == token);
            if guess != token {
                break;
            }
        }
    }
}

/// One request's guesses at its next tokens, and the record of their sources.
pub(crate) struct Drafter {
    layer_guesses: Vec<u32>,
    layer: Acceptance,
    lookup: Option<Lookup>,
    lookup_guesses: Option<(usize, Vec<u32>)>,
    by_match: [Acceptance; MATCH_LENGTHS.len()],
}

impl Drafter {
    /// Indexes the prompt if `lookup` is set, which takes a while for a long one.
    pub(crate) fn new(prompt: &[u32], lookup: bool) -> Self {
        Self {
            layer_guesses: Vec::new(),
            layer: Acceptance::expecting(0.7),
            lookup: lookup.then(|| Lookup::new(prompt)),
            lookup_guesses: None,
            by_match: [0.85, 0.6, 0.35].map(Acceptance::expecting),
        }
    }

    /// Takes the tokens that a window gave, and the draft layer's guesses at those after them.
    pub(crate) fn advance(&mut self, tokens: &[u32], layer_guesses: Vec<u32>, most: usize) {
        self.layer.observe(&self.layer_guesses, tokens);
        self.layer_guesses = layer_guesses;
        if let Some((class, guesses)) = &self.lookup_guesses {
            self.by_match[*class].observe(guesses, tokens);
        }
        if let Some(lookup) = &mut self.lookup {
            lookup.extend(tokens);
            self.lookup_guesses = lookup.guess(most);
        }
    }

    /// The lookup's guesses, if they are the better ones.
    fn copying(&self) -> Option<(&[u32], f64)> {
        let (class, guesses) = self.lookup_guesses.as_ref()?;
        let chance = self.by_match[*class].chance();
        let agree = guesses.starts_with(&self.layer_guesses);
        (agree || chance > self.layer.chance()).then_some((guesses, chance))
    }

    /// The best guesses, each with the chance that it and all before it are right.
    fn offer(&self) -> Vec<(u32, f64)> {
        let (guesses, copy_chance) = self.copying().unwrap_or((&self.layer_guesses, 0.0));
        let mut chance = 1.0;
        let rated = guesses.iter().enumerate().map(|(index, &guess)| {
            let seconded = self.layer_guesses.get(index) == Some(&guess);
            chance *= if seconded { copy_chance.max(self.layer.chance()) } else { copy_chance };
            (guess, chance)
        });
        rated.collect()
    }

    /// The tokens that the next window should give, if the draft layer takes `steps` steps for it.
    fn expected_tokens(&self, steps: usize) -> f64 {
        let (length, chance) = match self.copying() {
            // Copying is likely to go on, and needs no steps.
            Some((guesses, chance)) if chance > self.layer.chance() => (guesses.len(), chance),
            _ => (steps, self.layer.chance()),
        };
        (0..=length).map(|depth| chance.powi(depth as i32)).sum()
    }
}

/// The drafts of one window.
pub(crate) struct Plan {
    /// For each run, the drafts to check.
    pub drafts: Vec<Vec<u32>>,
    /// The steps that the draft layer takes afterwards.
    pub steps: usize,
}

/// Plans windows for all requests together.
#[derive(Default)]
pub(crate) struct Policy {
    cost: CostModel,
    windows: u64,
    /// The draft layer's mean acceptance in the latest window.
    layer_chance: Option<f64>,
}

impl Policy {
    /// Starts a request from what earlier ones have shown of the draft layer, so that short ones need not each learn it.
    pub(crate) fn introduce(&self, drafter: &mut Drafter) {
        drafter.layer =
            self.layer_chance.map_or(drafter.layer, |chance| Acceptance::expecting(chance.max(2.0 * HOPELESS)));
    }

    /// Plans for runs given as their drafter and the most drafts that each can use.
    pub(crate) fn plan(&mut self, runs: &[(&Drafter, usize)], max_rows: usize, max_steps: usize) -> Plan {
        self.windows += 1;
        let count = runs.len();
        self.layer_chance = Some(runs.iter().map(|(drafter, _)| drafter.layer.chance()).sum::<f64>() / count as f64);
        let speed = |tokens: f64, drafts, steps| tokens / self.cost.cost(Shape { runs: count, drafts, steps });

        let max_steps = max_steps.min(max_rows / count - 1);
        let best_steps = best((0..=max_steps).map(|steps| {
            speed(runs.iter().map(|(drafter, _)| drafter.expected_tokens(steps)).sum(), steps * count, steps)
        }));
        let period = if self.layer_chance < Some(HOPELESS) { 4 * PROBE_PERIOD } else { PROBE_PERIOD };
        let steps = max_steps.min(best_steps + usize::from(self.windows.is_multiple_of(period)));

        let mut offers: Vec<(usize, u32, f64)> = Vec::new();
        for (run, (drafter, most)) in runs.iter().enumerate() {
            offers.extend(drafter.offer().into_iter().take(*most).map(|(guess, chance)| (run, guess, chance)));
        }
        // Chances only fall along a run and the sort is stable, so any prefix holds a prefix of each run.
        offers.sort_by(|a, b| b.2.total_cmp(&a.2));
        offers.truncate(max_rows - count);
        let mut tokens = count as f64;
        let taken =
            best([0.0].into_iter().chain(offers.iter().map(|offer| offer.2)).enumerate().map(|(drafts, gain)| {
                tokens += gain;
                speed(tokens, drafts, best_steps)
            }));
        let mut drafts = vec![Vec::new(); count];
        for &(run, guess, _) in &offers[..taken] {
            drafts[run].push(guess);
        }
        Plan { drafts, steps }
    }

    /// Takes the time that a window took.
    pub(crate) fn observe(&mut self, shape: Shape, time: Duration) {
        self.cost.observe(shape, time);
    }
}

/// The place of the greatest value.
fn best(values: impl Iterator<Item = f64>) -> usize {
    values.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens per plain window's time, over several fresh starts.
    fn simulate(acceptance: f64, per_draft: f64, per_step: f64) -> f64 {
        (0..20).map(|seed| generate(seed, acceptance, per_draft, per_step)).sum::<f64>() / 20.0
    }

    /// Generates 512 tokens on a simulated clock that is noisy, and now and then far out.
    fn generate(seed: u64, acceptance: f64, per_draft: f64, per_step: f64) -> f64 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut policy, mut drafter) = (Policy::default(), Drafter::new(&[], false));
        let (mut next, mut clock) = (0, 0.0);
        while next < 512 {
            let Plan { drafts, steps } = policy.plan(&[(&drafter, 7)], 128, 7);
            let accepted = drafts[0].iter().zip(next..).take_while(|(draft, token)| *draft == token).count();
            let tokens: Vec<u32> = (next..).take(accepted + 1).collect();
            next += tokens.len() as u32;
            let guesses = (next..).take(steps).map(|token| if random.f64() < acceptance { token } else { u32::MAX });
            drafter.advance(&tokens, guesses.collect(), 7);

            let time = 1.0 + per_draft * drafts[0].len() as f64 + per_step * steps as f64;
            let noise = if random.f64() < 0.02 { 5.0 } else { 0.95 + 0.1 * random.f64() };
            let measured = Duration::from_secs_f64(time * noise);
            policy.observe(Shape { runs: 1, drafts: drafts[0].len(), steps }, measured);
            clock += time;
        }
        f64::from(next) / clock
    }

    #[test]
    fn a_draft_layer_that_is_always_wrong_loses_under_three_percent() {
        for (per_draft, per_step) in [(0.08, 0.08), (0.5, 0.1), (0.9, 0.2)] {
            let speed = simulate(0.0, per_draft, per_step);
            assert!(speed > 0.97, "{speed} with rows at {per_draft}");
        }
    }

    #[test]
    fn depth_comes_near_the_best_fixed_one() {
        for (acceptance, per_draft, per_step) in
            [(0.75, 0.08, 0.08), (1.0, 0.05, 0.05), (0.75, 0.5, 0.1), (0.5, 0.9, 0.1)]
        {
            let fixed = |depth: i32| {
                (0..=depth).map(|k| f64::powi(acceptance, k)).sum::<f64>()
                    / (1.0 + (per_draft + per_step) * f64::from(depth))
            };
            let ideal = (0..8).map(fixed).fold(0.0, f64::max);
            let speed = simulate(acceptance, per_draft, per_step);
            assert!(speed > 0.9 * ideal, "{speed} of {ideal} at {acceptance} with rows at {per_draft}");
        }
    }

    #[test]
    fn the_draft_layer_rests_while_text_is_copied() {
        let mut drafter = Drafter::new(&Vec::from_iter((0..40).chain(0..19)), true);
        drafter.advance(&[19], Vec::new(), 3);
        let plan = Policy::default().plan(&[(&drafter, 3)], 128, 3);
        assert_eq!((&plan.drafts[0][..], plan.steps), (&[20, 21, 22][..], 0));
    }

    #[test]
    fn a_crowded_window_keeps_the_likeliest_drafts() {
        let drafter = |chance| Drafter {
            layer: Acceptance::expecting(chance),
            layer_guesses: vec![1, 2, 3],
            ..Drafter::new(&[], false)
        };
        let plan = Policy::default().plan(&[(&drafter(0.5), 7), (&drafter(0.95), 2)], 4, 7);
        assert_eq!(plan.drafts, [vec![], vec![1, 2]]);
    }
}
