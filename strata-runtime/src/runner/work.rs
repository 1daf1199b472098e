//! The least that a window must read and compute, against which benchmarks set its time.

use std::ops::Range;

use strata_kernels::ops::{BLOCK_TOKENS, Indexer, Matrix, PAGE_TOKENS, STRIP_ROWS};
use strata_kernels::{Op, Peaks, ops};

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

    /// The work of the rows at `depths`, given the named operations of a window of one row.
    pub(super) fn of(ops: Vec<(&str, Op)>, depths: Range<usize>, is_prompt: bool, on_gpu: bool) -> Self {
        let packed = |outputs: u32, strip_bytes: u32| f64::from(outputs.div_ceil(STRIP_ROWS)) * f64::from(strip_bytes);
        let (mut work, rows) = (Work::default(), depths.len() as f64);
        let dense_as_floats = is_prompt && on_gpu;
        for (name, op) in ops {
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

    fn add_products(&mut self, products: f64, are_floats: bool) {
        *if are_floats { &mut self.float_operations } else { &mut self.integer_operations } += 2.0 * products;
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
