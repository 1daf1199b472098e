//! Cuts a job's matrices into tasks that shrink toward its end, so that all threads finish at nearly the same time.

use std::ops::Range;

use crate::matmul::{ExpertShape, GROUP_STRIPS};
use crate::pack::ROWS;

/// The fewest strips of each half that are worth a task's fixed cost. Those of `down` are the shorter.
const LEAST_STRIPS: [usize; 2] = [2, 2 * GROUP_STRIPS];

/// Some strips of one item's `gate` and `up`, or else of its `down`.
#[derive(Clone, Debug)]
pub(super) struct Strips {
    pub item: usize,
    pub is_down: bool,
    pub strips: Range<usize>,
}

/// The tasks of so many items: first every item's `gate` and `up`, and then every item's `down`.
pub(super) fn cut(shape: &ExpertShape, items: usize, threads: usize) -> Vec<Strips> {
    let counts = [shape.hidden, shape.width].map(|outputs| outputs.div_ceil(ROWS));
    let bytes = [shape.gate.strip_bytes + shape.up.strip_bytes, shape.down.strip_bytes].map(|bytes| bytes as usize);
    let mut tasks = Vec::with_capacity(2 * items + 8 * threads);
    for (half, is_down) in [false, true].into_iter().enumerate() {
        // The last item's `down` waits for all of the first half, but that of the others can fill the wait.
        let filling = if is_down { 0 } else { items.saturating_sub(1) * counts[1] * bytes[1] / bytes[0] };
        for item in 0..items {
            let mut first = 0;
            while first < counts[half] {
                let share = ((items - item) * counts[half] - first + filling).div_ceil(2 * threads - 1);
                let size = if share > GROUP_STRIPS { share / GROUP_STRIPS * GROUP_STRIPS } else { share };
                let end = counts[half].min(first + size.max(LEAST_STRIPS[half]));
                tasks.push(Strips { item, is_down, strips: first..end });
                first = end;
            }
        }
    }
    tasks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;
    use crate::ops::ExpertMatrix;

    #[test]
    fn tasks_cover_each_strip_once_and_leave_threads_little_to_wait_for() {
        let matrix = |strip_bytes| ExpertMatrix { offset: 0, format: Format::Q2_0, strip_bytes };
        let shape =
            ExpertShape { width: 2560, hidden: 640, gate: matrix(11520), up: matrix(11520), down: matrix(2880) };
        assert_eq!(cut(&shape, 1, 1).len(), 2);
        for (items, threads) in (2..12).flat_map(|items| [2, 3, 6, 8, 12].map(|threads| (items, threads))) {
            let (mut ends, mut covered) = (vec![0; threads], vec![[0; 2]; items]);
            for Strips { item, is_down, strips } in cut(&shape, items, threads) {
                assert_eq!(std::mem::replace(&mut covered[item][usize::from(is_down)], strips.end), strips.start);
                *ends.iter_mut().min().unwrap() += strips.len() * if is_down { 1 } else { 8 };
            }
            assert_eq!(covered, vec![[40, 160]; items]);
            let spread = ends.iter().max().unwrap() - ends.iter().min().unwrap();
            assert!(spread <= LEAST_STRIPS[1], "{items} items on {threads} threads: {ends:?}");
        }
    }
}
