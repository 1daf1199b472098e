//! Prompts on a simulated PC, layer by layer as `chunk.rs` supplies them.

use std::sync::LazyLock;

use super::Belief;
use super::pc::{ALL_LAYERS, BLOB, HostWork, Pc, SLOTS};
use super::routing::{ACTIVE, EXPERTS, LAYERS, rows_of_run};
use crate::runner::expert_cache::chunk::HOST_ROWS;
use crate::runner::expert_cache::planner::{Lack, Prices};
use crate::runner::expert_cache::rates::Estimate;
use crate::runner::expert_cache::sizes::LONG_CHOICES;

pub const MOST_ROWS: usize = 16_384;
/// A shorter chunk always waits for its choices.
pub const LONG_ROWS: usize = LONG_CHOICES * EXPERTS / ACTIVE;
const THREADS: usize = 6;
/// The tokens before the prompt, which have filled the cache.
const HISTORY: usize = 1000;
/// What a chunk borrows of the cache for each row.
const ROW_BYTES: f64 = 0.3e6;
/// What the CPU needs of a row, and gives back for each choice.
const INPUT_BYTES: f64 = 2560.0 * 2.0;
/// The GPU stands still so long whenever the host waits for its choices.
const ROUND_TRIP: f64 = 100e-6;

/// Each layer's experts, from the most used so far. The cache holds the first, and the link guesses the next.
static FAVOURITES: LazyLock<[Vec<usize>; LAYERS]> = LazyLock::new(|| {
    std::array::from_fn(|layer| {
        let (rows, mut experts) = (rows_of_run(layer, 0..HISTORY), Vec::from_iter(0..EXPERTS));
        experts.sort_by_key(|&expert| std::cmp::Reverse(rows[expert]));
        experts
    })
});

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    Planned(Belief),
    /// Chunks of up to so many rows. The CPU takes this share of the misses. With none, the host waits for no choices.
    Fixed {
        rows: usize,
        share: Option<f64>,
    },
}

/// A runner that has just loaded, and what it learns.
pub struct Reader<'a> {
    pc: &'a Pc,
    setting: Setting,
    copy: Estimate,
    host: [f64; 2],
    host_factor: Estimate,
    row: Option<Estimate>,
}

impl<'a> Reader<'a> {
    pub fn new(pc: &'a Pc, setting: Setting) -> Self {
        let belief = if let Setting::Planned(belief) = setting { belief } else { Belief::WARM };
        let [copy, host @ ..] = belief.measure(pc, 2 * THREADS, 8);
        Self { pc, setting, copy: Estimate::new(copy), host, host_factor: Estimate::new(1.0), row: None }
    }

    /// The seconds for a prompt.
    pub fn read(&mut self, tokens: usize) -> f64 {
        let (mut done, mut cached, mut seconds) = (0, SLOTS / ALL_LAYERS, 0.0);
        while done < tokens {
            let (left, row) = (tokens - done, self.row.map(|row| row.value));
            let (most, layers) = match self.setting {
                // It learns nothing, so a few of its layers stand for all.
                Setting::Fixed { rows, .. } => (rows, LAYERS),
                Setting::Planned(_) => {
                    (self.prices().chunk_rows(row, EXPERTS - cached / 2, left, MOST_ROWS), ALL_LAYERS)
                }
            };
            let rows = left.min(most);
            let room = if rows >= LONG_ROWS { 2 * EXPERTS } else { EXPERTS };
            cached = cached.min((SLOTS - room - (rows as f64 * ROW_BYTES / BLOB) as usize) / ALL_LAYERS);
            let (chosen, mut landed) = (std::array::from_fn::<_, LAYERS, _>(|layer| chosen(layer, done, rows)), 0);
            for chosen in chosen.iter().cycle().take(layers) {
                let time;
                (time, landed) = self.layer(rows, chosen, cached, room - landed);
                seconds += time * (ALL_LAYERS / layers) as f64;
            }
            done += rows;
        }
        seconds
    }

    fn prices(&self) -> Prices {
        let [host, host_row] = self.host.map(|time| time * self.host_factor.value);
        Prices { copy: self.copy.value, relay: 0.0, host, host_row }
    }

    /// The seconds for a layer, and the experts that landed for it. So many places are `clear` while the last one runs.
    fn layer(&mut self, rows: usize, chosen: &[Lack], cached: usize, clear: usize) -> (f64, usize) {
        let (pc, prices, missing, is_long) = (self.pc, self.prices(), EXPERTS - cached, rows >= LONG_ROWS);
        let gpu = pc.gpu_time(rows, chosen.len());
        let (waits, shares) = match self.setting {
            Setting::Fixed { share, .. } => (share.is_some(), share > Some(0.0)),
            Setting::Planned(_) => {
                let is_hidden =
                    is_long && self.row.is_some_and(|row| prices.hides_link(row.value * rows as f64, missing));
                (!is_hidden, !is_hidden)
            }
        };
        // While the GPU works, the link copies ahead.
        let ahead = ((gpu / pc.copy_time()) as usize).min(missing).min(clear);
        let mut lacks: Vec<_> = chosen.iter().filter(|lack| lack.expert >= cached + ahead).copied().collect();
        let on_host = match self.setting {
            Setting::Planned(_) => prices.share(&mut lacks, if shares { HOST_ROWS } else { 0 }),
            Setting::Fixed { share, .. } => {
                let mut room = Some(HOST_ROWS);
                let fits = |lack: &&Lack| {
                    room = room.and_then(|room| room.checked_sub(lack.rows));
                    room.is_some()
                };
                lacks.iter().take((share.unwrap_or(0.0) * lacks.len() as f64) as usize).take_while(fits).count()
            }
        };
        let (sent, on_host) = (if waits { lacks.len() - on_host } else { missing - ahead }, &lacks[..on_host]);
        let work = HostWork { experts: on_host.len(), rows: on_host.iter().map(|lack| lack.rows).sum() };
        let [link, cpu] = pc.serve(sent as f64, work, &mut 0.0);

        if matches!(self.setting, Setting::Planned(Belief { revises: true, .. })) {
            // Only six copies or more at once are timed, and only a long chunk copies ahead so many at a time.
            let timed = [(if is_long { ahead } else { 0 }, pc.copy_time() * ahead as f64), (sent, link)];
            let timed = timed.into_iter().filter(|&(count, _)| count >= 6).reduce(|a, b| (a.0 + b.0, a.1 + b.1));
            timed.into_iter().for_each(|(count, time)| self.copy.observe(Some(time / count as f64)));
            if on_host.len() >= THREADS {
                let expected: f64 = on_host.iter().map(|lack| prices.on_host(lack)).sum();
                self.host_factor.observe(Some(self.host_factor.value * cpu / expected));
            }
        }
        if is_long {
            self.row.get_or_insert(Estimate::new(gpu / rows as f64)).observe(Some(gpu / rows as f64));
        }
        // If the CPU may take part, all inputs cross the link, and its outputs come back.
        let crossing = f64::from(shares) * (rows + work.rows) as f64 * INPUT_BYTES / BLOB * pc.copy_time();
        (gpu + link.max(cpu) + crossing + ROUND_TRIP * f64::from(waits), ahead + sent)
    }
}

/// The experts that some rows choose, from the least chosen. Each is named by its place among the favourites.
fn chosen(layer: usize, start: usize, rows: usize) -> Vec<Lack> {
    let rows = rows_of_run(layer, HISTORY + start..HISTORY + start + rows);
    let lack = |(place, &expert): (usize, &usize)| Lack { expert: place, rows: rows[expert].into(), is_pinned: true };
    let mut chosen: Vec<_> = FAVOURITES[layer].iter().enumerate().map(lack).filter(|lack| lack.rows > 0).collect();
    chosen.sort_by_key(|lack| lack.rows);
    chosen
}
