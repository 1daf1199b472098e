//! Shares the device's time between prefill and the requests that are generating, by the clock.
//!
//! A *slice* is as many of a chunk's layers as fit in a short time. A window follows it, so replies never pause for long
//! however long the chunk is.

use std::time::Duration;

/// A reply that pauses for this long still reads as flowing, and shorter slices would only delay first tokens.
const LEAST_SLICE: Duration = Duration::from_millis(20);
/// Otherwise a slice takes as long as two windows. Beyond this time it takes as long as one, since pauses start to show.
const LONG_SLICE: Duration = Duration::from_millis(45);
/// Each crowd of so many waiting prompts makes slices longer by that time, up to [`MOST_CROWDS`] times.
const CROWD: usize = 16;
const MOST_CROWDS: usize = 2;
/// The most windows between two slices.
const MOST_WINDOWS: u32 = 8;

#[derive(Default)]
pub(super) struct Slicer {
    /// The times of the last two windows. The shorter counts, since recording a graph can make one slow.
    window_times: [Duration; 2],
    /// What the slice has taken so far, if it began with steps that ran no layers.
    spent: Duration,
    windows_owed: u32,
}

impl Slicer {
    /// How long a slice may take while so many prompts wait.
    fn slice_time(&self, waiting: usize) -> Duration {
        let window_time = self.window_times[0].min(self.window_times[1]);
        (2 * window_time).clamp(LEAST_SLICE, LONG_SLICE.max(window_time))
            * (1 + MOST_CROWDS.min(waiting / CROWD)) as u32
    }

    pub(super) fn time_left(&self, waiting: usize) -> Duration {
        self.slice_time(waiting).saturating_sub(self.spent)
    }

    /// Takes the time of a step of prefill. A window follows any layers, and more do if the slice was far too long.
    pub(super) fn observe_prefill(&mut self, time: Duration, waiting: usize, ran_layers: bool) {
        self.spent += time;
        let slices = self.spent.div_duration_f64(self.slice_time(waiting)) as u32;
        self.windows_owed = slices.clamp(ran_layers.into(), MOST_WINDOWS);
        if self.owes_window() {
            self.spent = Duration::ZERO;
        }
    }

    pub(super) fn owes_window(&self) -> bool {
        self.windows_owed > 0
    }

    pub(super) fn begin_window(&mut self) {
        self.windows_owed = self.windows_owed.saturating_sub(1);
        self.spent = Duration::ZERO;
    }

    pub(super) fn observe_window(&mut self, time: Duration) {
        self.window_times = [self.window_times[1], time];
    }
}

/// What a chunk's layers have taken so far.
#[derive(Default)]
pub(super) struct LayerTimes {
    layers: u32,
    total: Duration,
    /// For each of the latest that ran together.
    latest: Duration,
}

impl LayerTimes {
    /// How many layers to run before looking at the clock again, with `time` left in the slice.
    ///
    /// That is half of those that seem to fit, since layers differ, and one whose experts came during a window is quick.
    pub(super) fn next_count(&self, time: Duration) -> usize {
        let Some(mean) = self.total.checked_div(self.layers) else { return usize::from(!time.is_zero()) };
        (time.div_duration_f64(mean.max(self.latest)) as usize).div_ceil(2)
    }

    pub(super) fn observe(&mut self, layers: usize, time: Duration) {
        self.layers += layers as u32;
        self.total += time;
        self.latest = time / layers as u32;
    }
}
