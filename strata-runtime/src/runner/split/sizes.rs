//! How long a chunk of a prompt is, and the micro-batches in which it goes through a split.

use crate::runner::forward::workspace::LEAST_WINDOW_ROWS;
use crate::runner::plan::split::SplitPlan;

/// Starting a micro-batch takes as long as this many rows, most of it for reading the weights.
const START_ROWS: usize = 256;
/// No chunk is faster in longer micro-batches, unless they wait for their experts.
const AMPLE_ROWS: usize = 3072;
const MOST_BATCHES: usize = 16;

/// All are in rows.
#[derive(Clone, Copy)]
pub(crate) struct ChunkSizes {
    /// The longest chunk, and the longest micro-batch.
    pub chunk: usize,
    pub batch: usize,
    /// A shorter micro-batch would leave a card waiting for its link.
    link_rows: usize,
}

impl ChunkSizes {
    pub fn new(SplitPlan { parts, link_rows, .. }: &SplitPlan) -> Self {
        let (fitting, link_rows) = (parts.iter().map(|part| part.plan.budget.chunk).min().unwrap_or(1), *link_rows);
        if parts.len() == 1 {
            return Self { chunk: fitting, batch: fitting, link_rows };
        }
        // A chunk holds other prompts up for about as long as the longest on one device would.
        let (batch, program) = (fitting.min(link_rows.max(AMPLE_ROWS)), &parts[0].plan.program);
        let longest = program.context.min(parts.len() * program.workspace.most_rows);
        Self { chunk: longest.min(MOST_BATCHES * batch), batch, link_rows }
    }

    /// The length of the micro-batches for a chunk of so many rows.
    ///
    /// With `n` of them it takes `n + shards - 1` beats of `rows / n + START_ROWS` each, which is least at this root.
    pub fn batch_rows(self, rows: usize, shards: usize) -> usize {
        let quickest = ((shards - 1) * rows / START_ROWS).isqrt().min(rows / self.link_rows.max(1));
        let count = quickest.max(rows.div_ceil(self.batch));
        // Kernels waste least on round numbers of rows.
        rows.div_ceil(count).next_multiple_of(LEAST_WINDOW_ROWS).min(self.batch).min(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longer_chunks_have_more_and_longer_micro_batches_unless_a_link_is_slow() {
        let sizes = |batch, link_rows| ChunkSizes { chunk: 32_768, batch, link_rows };
        let lengths = |sizes: ChunkSizes, shards| [1, 600, 4096, 32_768].map(|rows| sizes.batch_rows(rows, shards));
        assert_eq!(lengths(sizes(32_768, 0), 1), [1, 600, 4096, 32_768]);
        assert_eq!(lengths(sizes(3072, 0), 2), [1, 600, 1024, 3072]);
        assert_eq!(lengths(sizes(3072, 0), 4), [1, 384, 768, 1792]);
        assert_eq!(lengths(sizes(9000, 9000), 2), [1, 600, 4096, 8192]);
    }
}
