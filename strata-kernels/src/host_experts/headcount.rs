//! How many workers should spin: no more than add speed, and no more than find a core of their own.
//!
//! The system is asked nothing. A spinning thread sees for itself when it has been paused, whether for another program
//! or by a virtual machine's host, and the only way to learn that a core has come free is to try it.

use std::ops::AddAssign;
use std::time::Duration;

/// Each thread waits about this long between two decisions. It is many of the system's time slices.
const PERIOD: Duration = Duration::from_millis(25);
/// A thread that shares its core loses half of it. Less than this, of all threads together, is taken for noise.
const CONTENDED_CORES: f64 = 0.35;
/// The calm periods before another core is tried. They double each time that it turns out to be taken.
const PATIENCE: [u32; 2] = [10, 80];
/// The calm periods after which a try has succeeded.
const TRIAL: u32 = 2;
/// More workers must be this much faster to be worth their cores.
const WORTHWHILE: f64 = 1.05;

/// The time that threads have spent waiting for requests, and how much of it they were paused.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Waits {
    pub all: Duration,
    pub paused: Duration,
}

impl AddAssign for Waits {
    fn add_assign(&mut self, other: Self) {
        (self.all, self.paused) = (self.all + other.all, self.paused + other.paused);
    }
}

impl Waits {
    /// How many cores' time has gone to others, if these are the waits of so many workers and the driving thread.
    fn lost_cores(self, workers: usize) -> f64 {
        (workers + 1) as f64 * self.paused.as_secs_f64() / self.all.as_secs_f64().max(f64::MIN_POSITIVE)
    }
}

pub(super) struct Headcount {
    most: usize,
    workers: usize,
    waits: Waits,
    /// Periods without contention since the count last changed.
    calm: u32,
    patience: u32,
    /// Whether the last change was to add a worker.
    is_growing: bool,
}

impl Headcount {
    pub fn new(most: usize) -> Self {
        Self { most, workers: most, waits: Waits::default(), calm: 0, patience: PATIENCE[0], is_growing: false }
    }

    /// Takes in the waits since the last call, and gives the workers that should spin from now on.
    pub fn observe(&mut self, waits: Waits) -> usize {
        self.waits += waits;
        if self.waits.all < PERIOD * (self.workers as u32 + 1) {
            return self.workers;
        }
        let lost = std::mem::take(&mut self.waits).lost_cores(self.workers);
        if lost >= CONTENDED_CORES {
            if self.is_growing && self.calm < TRIAL {
                self.patience = (2 * self.patience).min(PATIENCE[1]);
            }
            self.workers = self.workers.saturating_sub((lost.round() as usize).max(1)).max(1);
            (self.calm, self.is_growing) = (0, false);
            return self.workers;
        }
        self.calm = self.calm.saturating_add(1);
        if self.is_growing && self.calm == TRIAL {
            self.patience = PATIENCE[0];
        }
        if self.workers < self.most && self.calm >= if self.is_growing { TRIAL } else { self.patience } {
            (self.workers, self.calm, self.is_growing) = (self.workers + 1, 0, true);
        }
        self.workers
    }
}

/// The counts of workers to measure, up to `most`. Each is about a quarter more than the one before.
pub(super) fn counts_to_try(most: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), move |&count| (count < most).then(|| (count + 1 + count / 5).min(most)))
}

/// Of some rising counts of workers, each with its time for the same work, the fewest that are nearly the fastest.
///
/// If the `waits` meanwhile show that other programs held cores, the times say too little, and it is the last.
pub(super) fn fewest_fast(times: &[(usize, Duration)], waits: Waits) -> usize {
    let (most, best) = times.iter().fold((1, Duration::MAX), |(_, best), &(count, time)| (count, best.min(time)));
    let enough = times.iter().find(|(_, time)| time.div_f64(WORTHWHILE) <= best);
    enough.filter(|_| waits.lost_cores(most) < CONTENDED_CORES).map_or(most, |&(count, _)| count)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One period's waits, if the system doubles threads up at random once they outnumber the cores.
    fn waits(workers: usize, cores: usize, busy: usize) -> Waits {
        let (ours, all) = (workers + 1, workers + 1 + busy);
        let share = all.saturating_sub(cores) as f64 / all as f64;
        Waits { all: PERIOD * ours as u32, paused: (PERIOD * ours as u32).mul_f64(share) }
    }

    /// The count in each of so many periods.
    fn run(headcount: &mut Headcount, periods: usize, cores: usize, busy: usize) -> Vec<usize> {
        (0..periods).map(|_| headcount.observe(waits(headcount.workers, cores, busy))).collect()
    }

    #[test]
    fn it_gives_way_at_once_tries_seldom_and_takes_the_cores_back() {
        for (cores, busy) in [(8, 4), (8, 1), (4, 2), (16, 9), (32, 16)] {
            let (mut headcount, fitting) = (Headcount::new(cores - 1), cores - 1 - busy);
            assert_eq!(run(&mut headcount, 50, cores, 0), [cores - 1; 50]);
            assert_eq!(run(&mut headcount, 6, cores, busy)[5], fitting, "{busy} of {cores}");
            let later = run(&mut headcount, 400, cores, busy);
            assert!(later.iter().all(|count| [fitting, fitting + 1].contains(count)), "{later:?}");
            // The tries come after 10, 20 and 40 periods, and then every 80.
            assert!((6..=7).contains(&later.iter().filter(|&&count| count > fitting).count()), "{later:?}");
            let periods = (PATIENCE[1] + TRIAL * busy as u32) as usize;
            assert_eq!(run(&mut headcount, periods, cores, 0).last(), Some(&(cores - 1)));
        }
    }

    #[test]
    fn one_worker_stays_however_busy_the_machine_is() {
        assert_eq!(run(&mut Headcount::new(7), 20, 8, 100), [1; 20]);
    }

    #[test]
    fn a_short_pause_changes_nothing() {
        let (mut headcount, pause) = (Headcount::new(5), Duration::from_millis(4));
        assert_eq!(headcount.observe(Waits { all: pause, paused: pause }), 5);
        assert_eq!(run(&mut headcount, 3, 8, 0), [5; 3]);
    }

    #[test]
    fn workers_are_added_until_ram_is_the_limit() {
        assert_eq!(counts_to_try(15).collect::<Vec<_>>(), [1, 2, 3, 4, 5, 7, 9, 11, 14, 15]);
        assert_eq!(counts_to_try(1).collect::<Vec<_>>(), [1]);
        let times = |saturating: usize| -> Vec<_> {
            let time = |count: usize| Duration::from_micros(1000 / count.min(saturating) as u64 - count as u64 / 4);
            counts_to_try(15).map(|count| (count, time(count))).collect()
        };
        assert_eq!([4, 6, 100].map(|count| fewest_fast(&times(count), waits(15, 16, 0))), [4, 7, 15]);
        assert_eq!(fewest_fast(&times(4), waits(15, 16, 8)), 15);
    }
}
