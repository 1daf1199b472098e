//! Decides whether a wide window goes through a split in two halves.
//!
//! One device then works on the second half while the next has the first. But each half reads the dense weights and
//! its experts again, so that pays only on some cards and at some widths. Both ways give the same bytes, so both are
//! timed on the windows themselves.

use std::collections::HashMap;
use std::time::Duration;

/// Narrower windows take hardly longer than their halves do.
const LEAST_ROWS: usize = 16;
/// Windows that each way is tried on. Its best counts, since the first also records its graphs.
const TRIALS: usize = 3;
/// The trials are repeated after this many windows of a shape, since an expert cache's misses come and go.
const ROUND: usize = 256;

/// A window's padded rows and its draft steps.
pub(crate) type Shape = (usize, usize);

#[derive(Default)]
pub(crate) struct Halving(HashMap<Shape, Round>);

#[derive(Clone, Copy, Default)]
struct Round {
    windows: usize,
    /// The least time of a whole window, and of a halved one.
    best: [Option<Duration>; 2],
}

impl Halving {
    /// Whether to halve the next window of this shape.
    pub fn should_halve(&self, shape: Shape) -> bool {
        let Round { windows, best: [whole, halved] } = self.0.get(&shape).copied().unwrap_or_default();
        shape.0 >= LEAST_ROWS && if windows < 2 * TRIALS { windows.is_multiple_of(2) } else { halved < whole }
    }

    /// Takes the time of a window that went as [`Self::should_halve`] said.
    pub fn observe(&mut self, shape: Shape, time: Duration) {
        let way = usize::from(self.should_halve(shape));
        let round = self.0.entry(shape).or_default();
        if round.windows < 2 * TRIALS {
            round.best[way] = Some(round.best[way].map_or(time, |best| best.min(time)));
        }
        round.windows += 1;
        if round.windows == ROUND {
            *round = Round::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a round's windows are halved, if the two ways take these milliseconds but for a slow start.
    fn halved(halving: &mut Halving, shape: Shape, times: [u64; 2]) -> usize {
        let window = |&index: &usize| {
            let halves = halving.should_halve(shape);
            halving.observe(shape, Duration::from_millis(if index == 0 { 1000 } else { times[usize::from(halves)] }));
            halves
        };
        (0..ROUND).filter(window).count()
    }

    #[test]
    fn each_shape_takes_the_way_that_is_faster_for_now() {
        let halving = &mut Halving::default();
        assert_eq!(halved(halving, (64, 0), [10, 9]), ROUND - TRIALS);
        assert_eq!(halved(halving, (32, 0), [10, 11]), TRIALS);
        assert_eq!(halved(halving, (64, 0), [10, 11]), TRIALS);
        assert_eq!(halved(halving, (8, 0), [10, 1]), 0);
    }
}
