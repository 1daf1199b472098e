//! What benchmarks need: the time of each operation, and the least that a window must read and compute.

use std::ops::Range;

use strata_kernels::ops::{BLOCK_TOKENS, Indexer, Matrix, PAGE_TOKENS, STRIP_ROWS, TierCounts};
use strata_kernels::{Buffer, Device, Op, Peaks, ops};

use crate::runner::error::{Result, require};
use crate::runner::{Runner, Sequence};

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

/// What any way of running some rows must do: read each weight once, and multiply it and attend for each row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Bytes of weights and state to read.
    pub bytes: f64,
    /// Multiplications and additions of floats.
    pub float_operations: f64,
    /// The same of 8-bit integers.
    pub integer_operations: f64,
}

impl Work {
    /// The seconds that it takes at a device's peaks, with reading and computing overlapped.
    pub fn seconds(&self, peaks: &Peaks) -> f64 {
        let floats = self.float_operations / peaks.float_operations;
        (self.bytes / peaks.bytes).max(floats + self.integer_operations / peaks.integer_operations)
    }

    fn add_products(&mut self, products: f64, are_floats: bool) {
        *if are_floats { &mut self.float_operations } else { &mut self.integer_operations } += 2.0 * products;
    }
}

/// Runs operations and adds their times to `profile`.
///
/// # Safety
/// As for [`Device::run`].
pub(crate) unsafe fn profile(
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
        let [opening, body, ..] =
            self.segments(rows, 1, 0).map(|segment| self.workspace.listing(&self.program, segment));
        [opening, body].into_iter().flat_map(|listing| listing.labels.into_iter().zip(listing.ops)).collect()
    }

    /// The rates of the runner's device. The CPU's are measured, which takes a moment.
    pub fn peaks(&self) -> Result<Peaks> {
        Ok(self.device.peaks()?)
    }

    /// The least work in a generated window of one sequence at `depth`.
    pub fn window_work(&self, rows: usize, depth: usize) -> Work {
        self.work(depth..depth + rows, false)
    }

    /// The least work from a prompt's ids to its first token, if its experts are chosen evenly.
    pub fn prompt_work(&self, tokens: usize) -> Work {
        self.work(0..tokens, true)
    }

    fn work(&self, depths: Range<usize>, is_prompt: bool) -> Work {
        let packed = |outputs: u32, strip_bytes: u32| f64::from(outputs.div_ceil(STRIP_ROWS)) * f64::from(strip_bytes);
        let (mut work, rows) = (Work::default(), depths.len() as f64);
        let dense_as_floats = is_prompt && self.device.gpu().is_some();
        for (name, op) in self.window_ops(1) {
            for matrix in dense_matrices(&op) {
                let rows = if is_prompt && name == "head" { 1.0 } else { rows };
                let weights = f64::from(matrix.inputs) * f64::from(matrix.outputs);
                work.bytes += packed(matrix.outputs, matrix.strip_bytes);
                work.add_products(rows * weights, dense_as_floats || matrix.format.is_float());
            }
            match op {
                Op::Experts(op) => {
                    let (active, count) = (f64::from(op.active), f64::from(op.count));
                    // The rows of one window may well choose the same experts.
                    let used = if is_prompt { count * (1.0 - (1.0 - active / count).powf(rows)) } else { active };
                    let first_half = packed(op.hidden, op.gate.strip_bytes + op.up.strip_bytes);
                    work.bytes += used * (first_half + packed(op.width, op.down.strip_bytes));
                    for matrix in [op.gate, op.up, op.down] {
                        let weights = f64::from(op.width) * f64::from(op.hidden);
                        work.add_products(rows * active * weights, matrix.format.is_float());
                    }
                }
                Op::Gdn(op) => work.bytes += ops::Gdn::state_bytes(op.key_heads, op.value_heads) as f64,
                Op::Attention(op) => {
                    let pooled = if op.indexer.heads > 0 { depths.end * Indexer::PAGE_BYTES } else { 0 };
                    let page_bytes = ops::Attention::page_bytes(op.kv_heads, op.head_width, op.cache);
                    work.bytes += (pooled + attended(&op, depths.end) * page_bytes) as f64 / f64::from(PAGE_TOKENS);
                    let pairs: usize = depths.clone().map(|depth| attended(&op, depth + 1)).sum();
                    work.add_products(pairs as f64 * f64::from(2 * op.heads * op.head_width), true);
                }
                _ => {}
            }
        }
        work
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
