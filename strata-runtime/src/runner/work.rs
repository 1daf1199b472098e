//! The least that a window must read and compute, against which benchmarks set its time.

use std::collections::HashSet;
use std::ops::Range;

use strata_kernels::ops::{BLOCK_TOKENS, Indexer, Matrix, PAGE_TOKENS, RowKind, STRIP_ROWS};
use strata_kernels::{Buffer, Device, Op, Peaks, ops};

use super::error::Result;

/// What any way of running some rows must do: read each weight and state that they need once, and multiply and attend
/// for each row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Bytes of weights and state to read.
    pub bytes: f64,
    /// The routed experts among those, of all layers together.
    pub experts: f64,
    /// Multiplications and additions of floats.
    pub float_operations: f64,
    /// The same of 8-bit integers.
    pub integer_operations: f64,
}

/// The rows of a window.
#[derive(Default)]
struct Rows {
    /// For each sequence, the depths of its rows.
    runs: Vec<Range<usize>>,
    /// Whether quantised dense weights are multiplied as floats, as in a GPU's prefill.
    dense_as_floats: bool,
}

impl Work {
    /// The seconds that it takes at a device's peaks, with reading and computing overlapped.
    pub fn seconds(&self, peaks: &Peaks) -> f64 {
        let floats = self.float_operations / peaks.float_operations;
        (self.bytes / peaks.bytes).max(floats + self.integer_operations / peaks.integer_operations)
    }

    /// That of one sequence's rows at `depths`, given the named operations of a window of one row. It takes the rows to
    /// choose their experts evenly.
    pub(super) fn estimate(ops: Vec<(&str, Op)>, depths: Range<usize>, is_prompt: bool, on_gpu: bool) -> Self {
        let (mut work, last) = (Work::default(), depths.end.saturating_sub(1)..depths.end);
        let [all, last] = [depths, last].map(|run| Rows { runs: vec![run], dense_as_floats: is_prompt && on_gpu });
        for (name, op) in ops {
            if let Op::Experts(op) = op {
                let (active, count) = (f64::from(op.active), f64::from(op.count));
                work.add_experts(&op, count * (1.0 - (1.0 - active / count).powf(all.count())));
            }
            work.add(&op, if is_prompt && name == "head" { &last } else { &all });
        }
        work
    }

    fn add_experts(&mut self, op: &ops::Experts, count: f64) {
        let first_half = packed_bytes(op.hidden, op.gate.strip_bytes + op.up.strip_bytes);
        self.bytes += count * (first_half + packed_bytes(op.width, op.down.strip_bytes));
        self.experts += count;
    }

    /// Adds all of an operation's work but the reading of routed experts.
    fn add(&mut self, op: &Op, rows: &Rows) {
        for matrix in dense_matrices(op) {
            let weights = f64::from(matrix.inputs) * f64::from(matrix.outputs);
            self.bytes += packed_bytes(matrix.outputs, matrix.strip_bytes);
            self.add_products(rows.count() * weights, rows.dense_as_floats || matrix.format.is_float());
        }
        match op {
            Op::Experts(op) => {
                for matrix in [op.gate, op.up, op.down] {
                    let weights = f64::from(op.active) * f64::from(op.width) * f64::from(op.hidden);
                    self.add_products(rows.count() * weights, matrix.format.is_float());
                }
            }
            Op::Gdn(op) => self.bytes += (rows.runs.len() * ops::Gdn::state_bytes(op.key_heads, op.value_heads)) as f64,
            Op::Attention(op) => {
                for depths in &rows.runs {
                    let pooled = if op.indexer.heads > 0 { depths.end * Indexer::PAGE_BYTES } else { 0 };
                    let page_bytes = ops::Attention::page_bytes(op.kv_heads, op.head_width, op.cache);
                    self.bytes += (pooled + attended(op, depths.end) * page_bytes) as f64 / f64::from(PAGE_TOKENS);
                    let pairs: usize = depths.clone().map(|depth| attended(op, depth + 1)).sum();
                    self.add_products(pairs as f64 * f64::from(2 * op.heads * op.head_width), true);
                }
            }
            _ => {}
        }
    }

    fn add_products(&mut self, products: f64, are_floats: bool) {
        *if are_floats { &mut self.float_operations } else { &mut self.integer_operations } += 2.0 * products;
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            bytes: sum.bytes + part.bytes,
            experts: sum.experts + part.experts,
            float_operations: sum.float_operations + part.float_operations,
            integer_operations: sum.integer_operations + part.integer_operations,
        })
    }
}

impl Rows {
    fn count(&self) -> f64 {
        self.runs.iter().map(Range::len).sum::<usize>() as f64
    }
}

/// Counts the work of operations as they run, from the sequences that their rows belong to and the experts that those
/// chose. It waits for the device after each layer, so nothing that it counts can be timed too.
#[derive(Default)]
pub(super) struct Census {
    pub work: Work,
    /// Those of the latest operation that named a window.
    rows: Rows,
    /// Their places in its table, which also holds padding.
    places: Vec<usize>,
}

impl Census {
    /// Runs operations and adds their work.
    ///
    /// # Safety
    /// As for [`Device::run`].
    pub unsafe fn run(&mut self, device: &Device, ops: &[Op], scratch: &Buffer) -> Result<()> {
        // The next layer overwrites the router's scores.
        for layer in ops.split_inclusive(|op| matches!(op, Op::Experts(_))) {
            // SAFETY: passed on from the caller, whose operations' pointers are then valid to read too.
            unsafe {
                device.run(layer, scratch)?;
                if let Some(window) = layer.iter().find_map(window_of) {
                    self.take_rows(&device.read_at(window.rows, window.count as usize)?);
                    self.rows.dense_as_floats = window.kind == RowKind::Prompt && device.gpu().is_some();
                }
                if let Some(Op::Experts(op)) = layer.last() {
                    let logits = device.read_at(op.logits, op.rows as usize * op.count as usize)?;
                    self.work.add_experts(op, self.distinct_experts(op, &logits) as f64);
                }
            }
            layer.iter().for_each(|op| self.work.add(op, &self.rows));
        }
        Ok(())
    }

    fn take_rows(&mut self, table: &[ops::Row]) {
        self.places = (0..table.len()).filter(|&place| !table[place].state.is_null()).collect();
        let runs = table.chunk_by(|row, next| row.state == next.state).filter(|run| !run[0].state.is_null());
        self.rows.runs = runs.map(|run| run[0].index as usize..run[0].index as usize + run.len()).collect();
    }

    fn distinct_experts(&self, op: &ops::Experts, logits: &[f32]) -> usize {
        let rows: Vec<_> = logits.chunks(op.count as usize).collect();
        let chosen = |row: &[f32]| {
            let mut experts: Vec<_> = (0..row.len()).collect();
            experts.sort_by(|&one, &other| row[other].total_cmp(&row[one]));
            experts.into_iter().take(op.active as usize)
        };
        let real = self.places.iter().filter_map(|&place| rows.get(place).copied());
        real.flat_map(chosen).collect::<HashSet<_>>().len()
    }
}

fn window_of(op: &Op) -> Option<ops::Window> {
    match op {
        Op::Embed(op) => Some(op.window),
        Op::Gdn(op) => Some(op.window),
        Op::Attention(op) => Some(op.window),
        _ => None,
    }
}

fn packed_bytes(outputs: u32, strip_bytes: u32) -> f64 {
    f64::from(outputs.div_ceil(STRIP_ROWS)) * f64::from(strip_bytes)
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
