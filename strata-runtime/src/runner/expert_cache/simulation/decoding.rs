//! Generated windows on a simulated PC.

use std::sync::LazyLock;

use strata_kernels::ops::{Miss, MissTimes};

use super::Belief;
use super::pc::{ALL_LAYERS, BLOB, HostWork, Pc, SLOTS};
use super::routing::{ACTIVE, EXPERTS, LAYERS, rows_of};
use crate::runner::expert_cache::directory::LayerSize;
use crate::runner::expert_cache::dry::{DryCache, Use};
use crate::runner::expert_cache::rates::Estimate;

/// The first windows only fill the cache.
const WINDOWS: [usize; 2] = [40, 200];

/// The tokens that a window keeps, and each layer's uses.
pub type Window = (usize, Vec<Vec<Use>>);

/// A reply without drafts, and one with three a window.
static REPLIES: LazyLock<[Vec<Window>; 2]> = LazyLock::new(|| [1, 4].map(|rows| reply(rows, LAYERS)));

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    Planned(Belief),
    /// The CPU takes this share of each layer's misses, and the policy's admissions are made or not.
    Fixed {
        share: f64,
        admits: bool,
    },
}

/// As on the twin, three drafts in four are right, and a wrong one is a later word of the same passage. Layers beyond
/// the routing's own repeat those, further on in the text.
pub fn reply(rows: usize, layers: usize) -> Vec<Window> {
    let (mut random, mut token) = (fastrand::Rng::with_seed(0), 0);
    let window = |_| {
        let (kept, jump) = (1 + (1..rows).take_while(|_| random.f64() < 0.75).count(), random.usize(32..288));
        let tokens: Vec<_> = (0..rows).map(|row| token + row + if row < kept { 0 } else { jump }).collect();
        token += kept;
        let rows = |layer| rows_of(layer % LAYERS, tokens.iter().map(|token| token + layer / LAYERS * 2000));
        let uses = |layer| (layer * EXPERTS..).zip(rows(layer)).filter(|one| one.1 > 0).collect();
        (kept, (0..layers).map(uses).collect())
    };
    (0..WINDOWS[0] + WINDOWS[1]).map(window).collect()
}

/// The seconds for a kept token.
pub fn token_time(pc: &Pc, has_drafts: bool, setting: Setting) -> f64 {
    let size = LayerSize { count: EXPERTS, active: ACTIVE, blob_bytes: BLOB as usize };
    let mut cache = DryCache::new(vec![size; LAYERS], SLOTS * LAYERS / ALL_LAYERS);
    let (filling, timed) = REPLIES[usize::from(has_drafts)].split_at(WINDOWS[0]);
    for (_, layers) in filling {
        let mut window = cache.begin_window(|_| true);
        layers.iter().for_each(|uses| drop(window.place(uses, |misses| misses.len())));
        window.end();
    }

    let belief = if let Setting::Planned(belief) = setting { belief } else { Belief::WARM };
    let [fetch, host, host_row] = belief.measure(pc, 3, 4);
    let (mut fetch, mut host_factor, mut seconds) = (Estimate::new(fetch), Estimate::new(1.0), 0.0);
    for (_, layers) in timed {
        let times =
            [fetch.value, host * host_factor.value, host_row * host_factor.value].map(|time| (time * 1e9) as u32);
        let times = MissTimes { fetch: times[0], host: times[1], host_row: times[2] };
        let share = |misses: &mut [Miss]| match (times.share(misses), setting) {
            (fetched, Setting::Planned(_)) => fetched,
            (_, Setting::Fixed { share, .. }) => ((1.0 - share) * misses.len() as f64).round() as usize,
        };
        let mut window = cache.begin_window(|_| true);
        let mut background = match setting {
            Setting::Fixed { admits: false, .. } => 0.0,
            _ => window.admissions_left() as f64,
        };
        // What was expected of the link and of the CPU, and what they took.
        let (mut expected, mut taken, mut queued) = ([0.0; 2], [0.0; 2], background as usize);
        for uses in layers {
            let gpu = pc.gpu_time(0, uses.len());
            background = (background - gpu / pc.copy_time()).max(0.0);
            window.admit(std::mem::replace(&mut queued, background.ceil() as usize) - queued);
            let (misses, fetched) = window.place(uses, share);
            let on_host = &misses[fetched..];
            let work = HostWork { experts: on_host.len(), rows: on_host.iter().map(|miss| miss.rows as usize).sum() };
            let ends = pc.serve(fetched as f64, work, &mut background);
            seconds += gpu + ends[0].max(ends[1]);
            expected[0] += fetch.value * fetched as f64;
            expected[1] += on_host.iter().map(|miss| times.on_host(miss.rows) as f64 / 1e9).sum::<f64>();
            taken = [taken[0] + ends[0], taken[1] + ends[1]];
        }
        window.end();
        for (way, estimate) in [&mut fetch, &mut host_factor].into_iter().enumerate().filter(|_| belief.revises) {
            estimate.observe((expected[way] > 0.0).then(|| estimate.value * taken[way] / expected[way]));
        }
    }
    seconds * (ALL_LAYERS / LAYERS) as f64 / timed.iter().map(|window| window.0).sum::<usize>() as f64
}
