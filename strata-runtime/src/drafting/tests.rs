//! The policy on simulated machines, whose costs it must learn, against the best fixed choice.

use super::*;

/// The milliseconds of a window of so many runs, drafts and steps, and the most by which noise changes that.
type Machine = (fn(f64, f64, f64) -> f64, f64);

/// Fitted to the twin on an H100. A wide window's rows get cheaper as they come to share experts.
const RESIDENT: Machine = (
    |runs, drafts, steps| {
        let (narrow, rows) = (2.38 + 0.38 * runs + 0.32 * drafts, runs + drafts);
        let wide = 4.6 + 0.07 * runs + 0.3 * rows.powf(0.82);
        steps * (0.18 + 0.025 * runs) + if rows <= 8.0 { narrow } else { wide }
    },
    0.03,
);
/// The same in 12 GiB, where rows cost misses.
const CACHED: Machine = (
    |runs, drafts, steps| {
        let (narrow, wide) = (2.0 + 2.8 * runs + 1.9 * drafts, 6.0 + 3.0 * runs + 2.1 * drafts);
        steps * (0.2 + 0.04 * runs) + if runs + drafts <= 8.0 { narrow } else { wide }
    },
    0.25,
);
/// A CPU that is bound by arithmetic.
const SLOW_ROWS: Machine = (|runs, drafts, steps| 0.1 + 0.9 * (runs + drafts) + 0.1 * steps * runs, 0.05);
const MACHINES: [Machine; 3] = [RESIDENT, CACHED, SLOW_ROWS];

/// The probabilities that the draft layer gives its guesses, equally often, each with its chance of being right.
type Guesses<'a> = &'a [(f32, f64)];

/// Tokens a millisecond while each run generates 512, on a clock that is noisy, and now and then far out.
fn generate(policy: &mut Policy, seed: u64, (time, noise): Machine, runs: usize, guesses: Guesses) -> f64 {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut drafters: Vec<_> = (0..runs).map(|_| (Drafter::new(&[], false), 0)).collect();
    drafters.iter_mut().for_each(|(drafter, _)| policy.introduce(drafter));
    let (mut total, mut clock) = (0, 0.0);
    while total < 512 * runs {
        let Plan { drafts, steps } = policy.plan(&Vec::from_iter(drafters.iter().map(|run| (&run.0, 7))), 128, 7);
        for ((drafter, next), drafts) in drafters.iter_mut().zip(&drafts) {
            let accepted = drafts.iter().zip(*next..).take_while(|(draft, token)| *draft == token).count();
            let tokens: Vec<u32> = (*next..).take(accepted + 1).collect();
            (*next, total) = (*next + tokens.len() as u32, total + tokens.len());
            let guess = |token| {
                let (probability, chance) = guesses[random.usize(..guesses.len())];
                (if random.f64() < chance { token } else { u32::MAX }, probability.ln())
            };
            let (guesses, logprobs): (_, Vec<_>) = (*next..).take(steps).map(guess).unzip();
            drafter.advance(&tokens, guesses, &logprobs, 7);
        }
        let drafts = drafts.iter().map(Vec::len).sum::<usize>() as f64;
        let time = time(runs as f64, drafts, steps as f64);
        let factor = if random.f64() < 0.02 { 5.0 } else { 1.0 + noise * (2.0 * random.f64() - 1.0) };
        policy.observe(Shape { runs, drafts, steps }, Duration::from_secs_f64(time * factor));
        clock += time;
    }
    total as f64 / clock
}

/// The mean over several fresh starts.
fn simulate(machine: Machine, runs: usize, guesses: Guesses) -> f64 {
    (0..10).map(|seed| generate(&mut Policy::default(), seed, machine, runs, guesses)).sum::<f64>() / 10.0
}

/// The speed of the best fixed number of drafts, spread evenly over the runs.
fn best_fixed((time, _): Machine, runs: usize, chance: f64) -> f64 {
    let speed = |drafts: usize| {
        let tokens: f64 = (0..runs + drafts).map(|row| chance.powi((row / runs) as i32)).sum();
        tokens / time(runs as f64, drafts as f64, drafts.div_ceil(runs) as f64)
    };
    (0..=(7 * runs).min(128 - runs)).map(speed).fold(0.0, f64::max)
}

#[test]
fn a_draft_layer_that_is_always_wrong_loses_under_three_percent() {
    for (index, machine) in MACHINES.into_iter().enumerate() {
        for guesses in [&[(1.0, 0.0)][..], &[(1.0, 0.0), (0.7, 0.0), (0.4, 0.0), (0.1, 0.0)]] {
            let share = simulate(machine, 1, guesses) / best_fixed(machine, 1, 0.0);
            assert!(share > 0.97, "{share} on machine {index}");
        }
    }
}

#[test]
fn a_fresh_policy_comes_near_the_best_fixed_choice_for_any_batch() {
    for (index, machine) in MACHINES.into_iter().enumerate() {
        for (runs, chance) in
            [1, 2, 3, 4, 6, 8, 12, 32, 80].into_iter().flat_map(|runs| [0.5, 0.75, 1.0].map(|c| (runs, c)))
        {
            let share = simulate(machine, runs, &[(1.0, chance)]) / best_fixed(machine, runs, chance);
            assert!(share > 0.9, "{share} with {runs} runs at {chance} on machine {index}");
        }
    }
}

#[test]
fn the_policy_follows_a_change_of_costs() {
    for (before, after) in [(RESIDENT, CACHED), (CACHED, RESIDENT)] {
        let policy = &mut Policy::default();
        let speeds = [before, before, after, after].map(|machine| generate(policy, 1, machine, 4, &[(1.0, 0.75)]));
        assert!(speeds[3] > 0.93 * best_fixed(after, 4, 0.75), "{speeds:?}");
    }
}

#[test]
fn a_drafts_own_probability_beats_any_fixed_depth_where_rows_are_costly() {
    let share = simulate(CACHED, 1, &[(0.99, 0.98), (0.99, 0.98), (0.2, 0.29)]) / best_fixed(CACHED, 1, 0.75);
    assert!(share > 1.08, "{share}");
}

#[test]
fn the_draft_layer_rests_while_text_is_copied() {
    let mut drafter = Drafter::new(&Vec::from_iter((0..40).chain(0..19)), true);
    drafter.advance(&[19], Vec::new(), &[], 3);
    let plan = Policy::default().plan(&[(&drafter, 3)], 128, 3);
    assert_eq!((&plan.drafts[0][..], plan.steps), (&[20, 21, 22][..], 0));
}

#[test]
fn a_crowded_window_keeps_the_likeliest_drafts() {
    let drafter = |probability: f32| {
        let mut drafter = Drafter::new(&[], false);
        drafter.advance(&[0], vec![1, 2, 3], &[probability.ln(); 3], 7);
        drafter
    };
    let plan = Policy::default().plan(&[(&drafter(0.5), 7), (&drafter(0.95), 2)], 4, 7);
    assert_eq!(plan.drafts, [vec![], vec![1, 2]]);
}
