//! What benchmarks need: the time of each operation, and the least that a window must read and compute.

use strata_kernels::ops::{BLOCK_TOKENS, Indexer, Matrix, PAGE_TOKENS, STRIP_ROWS, TierCounts};
use strata_kernels::{Buffer, Device, Op, ops};

use super::error::{Result, require};
use super::{Runner, Sequence};

/// The time spent in one kind of step while profiling.
#[derive(Clone, Debug, PartialEq)]
pub struct OpTime {
    /// The step, such as `gdn.in` for the input projections of gated delta nets.
    pub name: &'static str,
    /// How often it ran.
    pub calls: usize,
    /// The kernels that those launched.
    pub launches: usize,
    /// Their time in all.
    pub seconds: f64,
}

/// Runs operations and adds their times to `profile`.
///
/// # Safety
/// As for [`Device::run`].
pub(super) unsafe fn profile(
    device: &Device,
    ops: &[Op],
    labels: &[&'static str],
    scratch: &Buffer,
    profile: &mut Vec<OpTime>,
) -> Result<()> {
    // SAFETY: passed on from the caller.
    let times = unsafe { device.profile(ops, scratch) }?;
    for ((op, &name), seconds) in ops.iter().zip(labels).zip(times) {
        let index = profile.iter().position(|entry| entry.name == name).unwrap_or_else(|| {
            profile.push(OpTime { name, calls: 0, launches: 0, seconds: 0.0 });
            profile.len() - 1
        });
        profile[index].calls += 1;
        profile[index].launches += device.gpu().map_or(1, |gpu| op.launches(gpu.architecture) as usize);
        profile[index].seconds += seconds;
    }
    Ok(())
}

impl Runner {
    /// Turns the timing of each operation on or off. It slows windows down.
    pub fn set_profiling(&mut self, on: bool) {
        self.profile = on.then(Vec::new);
    }

    /// The times since profiling began or was last taken, in the order that the steps first ran.
    pub fn take_profile(&mut self) -> Vec<OpTime> {
        self.profile.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Where the experts that windows chose were found so far, if they are cached. Streamed chunks do not count.
    pub fn expert_counts(&self) -> Option<TierCounts> {
        self.program.experts.cache.as_ref().map(|cache| cache.counts)
    }

    /// Lengthens a sequence without reading anything, to time windows at a depth. Its later output means nothing.
    ///
    /// Pages are copied from the sequence's own, so that attention finds keys like real ones.
    pub fn skip(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        require(sequence.cursor.answer_start.is_none(), "a skip cannot follow generated tokens in a sequence")?;
        self.prepare(sequence, sequence.len() + tokens)?;
        self.repeat_pages(sequence, sequence.len() + tokens)?;
        sequence.cursor.length += tokens;
        sequence.cursor.position += tokens as u32;
        Ok(())
    }

    /// The named operations of a generated window, from the embedding to sampling.
    pub fn window_ops(&self, rows: usize) -> Vec<(&'static str, Op)> {
        let [opening, body, ..] = self.stages(rows, 1, 0).map(|stage| self.workspace.listing(&self.program, stage));
        [opening, body].into_iter().flat_map(|listing| listing.labels.into_iter().zip(listing.ops)).collect()
    }

    /// The least that a generated window reads for one sequence at `depth`, however many rows it has.
    pub fn window_bytes(&self, depth: usize) -> usize {
        let packed = |outputs: u32, strip_bytes: u32| outputs.div_ceil(STRIP_ROWS) as usize * strip_bytes as usize;
        let bytes = |op: &Op| {
            let dense = dense_matrices(op).into_iter().map(|matrix| packed(matrix.outputs, matrix.strip_bytes));
            dense.sum::<usize>()
                + match op {
                    Op::Experts(op) => {
                        let first_half = packed(op.hidden, op.gate.strip_bytes + op.up.strip_bytes);
                        op.active as usize * (first_half + packed(op.width, op.down.strip_bytes))
                    }
                    Op::Gdn(op) => ops::Gdn::state_bytes(op.key_heads, op.value_heads),
                    Op::Attention(op) => {
                        let pooled = if op.indexer.heads > 0 { depth * Indexer::PAGE_BYTES } else { 0 };
                        let cache =
                            attended(op, depth) * ops::Attention::page_bytes(op.kv_heads, op.head_width, op.cache);
                        (pooled + cache) / PAGE_TOKENS as usize
                    }
                    _ => 0,
                }
        };
        self.window_ops(1).iter().map(|(_, op)| bytes(op)).sum()
    }

    /// The floating-point operations in the products of one prompt token with the weights.
    pub fn flops_per_token(&self) -> f64 {
        let weights = |op: &Op| {
            let dense =
                dense_matrices(op).into_iter().map(|matrix| f64::from(matrix.inputs) * f64::from(matrix.outputs));
            dense.sum::<f64>()
                + match op {
                    Op::Experts(op) => f64::from(3 * op.active) * f64::from(op.width) * f64::from(op.hidden),
                    _ => 0.0,
                }
        };
        self.window_ops(1).iter().filter(|(name, _)| *name != "head").map(|(_, op)| 2.0 * weights(op)).sum()
    }
}

fn dense_matrices(op: &Op) -> Vec<Matrix> {
    match op {
        Op::Project(op) => op.parts[..op.part_count as usize].iter().map(|part| part.weights).collect(),
        Op::Mix(op) => vec![op.down, op.inject, op.up],
        Op::Experts(op) => vec![op.shared_gate, op.shared_up, op.shared_down],
        _ => Vec::new(),
    }
}

fn attended(op: &ops::Attention, depth: usize) -> usize {
    if op.indexer.heads > 0 { depth.min((op.indexer.budget_blocks * BLOCK_TOKENS) as usize) } else { depth }
}
