//! The gated delta net, row by row, one task for each value head of each run.
//!
//! A sequence's matrices hold every row up to its last prompt row, or up to the first row of its last generated run.
//! The drafts after that wait in the ring of inputs, and the next window applies those that were kept.

use std::array;
use std::slice;

use crate::ops::{Activation, CONV_TAPS, GDN_HEAD_WIDTH, GDN_RING_ROWS, Gdn, Row, RowKind};
use crate::simd::loops::{dot, inverse_rms, vectorised};
use crate::simd::math::{sigmoid, silu};
use crate::threads::parallel;

const WIDTH: usize = GDN_HEAD_WIDTH as usize;
const TAPS: usize = CONV_TAPS as usize;
const RING_ROWS: usize = GDN_RING_ROWS as usize / 2;
const L2_EPSILON: f32 = 1e-6;

/// Value columns are independent. This many of them, with all their key dimensions, stay in the first-level cache
/// while `BATCH` rows pass over them.
const COLUMNS: usize = 64;
const BATCH: usize = 32;

type Head = [f32; WIDTH];
type Columns = [[f32; COLUMNS]; WIDTH];
type HeadMatrix = [Columns; WIDTH / COLUMNS];

/// What one row gives one head's recurrence.
struct Step {
    query: Head,
    key: Head,
    /// Replaced by the head's output.
    value: Head,
    decay: f32,
    strength: f32,
}

/// One sequence's part of the operation.
struct Run<'a> {
    op: &'a Gdn,
    rows: &'a [Row],
    /// Where `rows` start in the window.
    place: usize,
}

// SAFETY: tasks share the inputs, and each writes only its own head's matrix and outputs.
unsafe impl Sync for Run<'_> {}

pub(crate) unsafe fn run(op: &Gdn) {
    // SAFETY: the caller vouches for the operation's pointers.
    let runs: Vec<_> = unsafe { op.window.runs() }.map(|(place, rows)| Run { op, rows, place }).collect();
    parallel::for_each_outer(runs.len(), |run| {
        let run = &runs[run];
        parallel::for_each(run.op.value_heads as usize, |head| {
            vectorised(
                #[inline(always)]
                // SAFETY: as above.
                || unsafe { run.scan(head) },
            );
        });
        // SAFETY: as above, and no task reads this ring any more.
        unsafe { run.remember() };
    });
}

impl Run<'_> {
    fn start(&self) -> usize {
        self.rows[0].index as usize
    }

    fn channels(&self) -> usize {
        (2 * self.op.key_heads + self.op.value_heads) as usize * WIDTH
    }

    fn matrix(&self, head: usize) -> *mut HeadMatrix {
        self.rows[0].state.wrapping_add(self.op.state_offset).cast::<HeadMatrix>().wrapping_add(head)
    }

    /// Where the ring keeps a row's `qkv`, `alpha` and `beta`.
    #[inline(always)]
    fn remembered(&self, index: usize) -> [*mut f32; 3] {
        let heads = self.op.value_heads as usize;
        let slot = index % RING_ROWS * Gdn::ring_width(self.op.key_heads, self.op.value_heads);
        let qkv = self.matrix(heads).cast::<f32>().wrapping_add(slot);
        [qkv, qkv.wrapping_add(self.channels()), qkv.wrapping_add(self.channels() + heads)]
    }

    /// A row's `qkv`, `alpha` and `beta`, from the window or from the ring.
    #[inline(always)]
    fn inputs(&self, index: usize) -> [*const f32; 3] {
        let Some(offset) = index.checked_sub(self.start()) else {
            return self.remembered(index).map(<*mut f32>::cast_const);
        };
        let row = |values: *const Activation, width| values.cast::<f32>().wrapping_add((self.place + offset) * width);
        let heads = self.op.value_heads as usize;
        [row(self.op.qkv, self.channels()), row(self.op.alpha, heads), row(self.op.beta, heads)]
    }

    unsafe fn remember(&self) {
        let (end, heads) = (self.start() + self.rows.len(), self.op.value_heads as usize);
        for index in end - self.rows.len().min(RING_ROWS)..end {
            let widths = [self.channels(), heads, heads];
            for ((to, from), width) in self.remembered(index).into_iter().zip(self.inputs(index)).zip(widths) {
                // SAFETY: a row of the window and a slot of the ring each hold that many values.
                unsafe { to.copy_from_nonoverlapping(from, width) };
            }
        }
    }

    /// A head's convolution weights, tap by tap.
    #[inline(always)]
    unsafe fn taps(&self, channel: usize) -> [Head; TAPS] {
        // SAFETY: the operation has four weights for each channel.
        let weights = unsafe { &*self.op.conv.add(channel * TAPS).cast::<[[f32; TAPS]; WIDTH]>() };
        array::from_fn(|tap| array::from_fn(|at| weights[at][tap]))
    }

    #[inline(always)]
    unsafe fn convolve(&self, index: usize, channel: usize, taps: &[Head; TAPS]) -> Head {
        let mut sums = [0.0; WIDTH];
        for (tap, weights) in taps.iter().enumerate() {
            let Some(source) = (index + tap).checked_sub(TAPS - 1) else { continue };
            // SAFETY: the row is in the window or the ring, and the head lies within its channels.
            let inputs = unsafe { &*self.inputs(source)[0].add(channel).cast::<Head>() };
            for at in 0..WIDTH {
                sums[at] = weights[at].mul_add(inputs[at], sums[at]);
            }
        }
        for sum in &mut sums {
            *sum = silu(*sum);
        }
        sums
    }

    #[inline(always)]
    unsafe fn scan(&self, head: usize) {
        let (op, key_heads) = (self.op, self.op.key_heads as usize);
        let channels = [head % key_heads, key_heads + head % key_heads, 2 * key_heads + head].map(|at| at * WIDTH);
        // SAFETY: the head is one of the operation's, and its matrix belongs to this task alone.
        let (taps, rate, bias, matrix) = unsafe {
            let taps = channels.map(|channel| self.taps(channel));
            (taps, *op.decay.add(head), *op.decay_bias.add(head), &mut *self.matrix(head))
        };
        let (first, end) = (self.start() - self.rows[0].kept_drafts as usize, self.start() + self.rows.len());
        let settled = if op.window.kind == RowKind::Prompt { end } else { self.start() + 1 };
        if first == 0 {
            matrix.as_flattened_mut().fill([0.0; COLUMNS]);
        }

        let mut steps = Vec::with_capacity(BATCH.min(end - first));
        for batch in (first..end).step_by(BATCH) {
            steps.clear();
            for index in batch..end.min(batch + BATCH) {
                let [_, alpha, beta] = self.inputs(index);
                // SAFETY: the row is in the window or the ring, as are the three before it.
                steps.push(unsafe {
                    Step {
                        query: with_length(self.convolve(index, channels[0], &taps[0]), (WIDTH as f32).sqrt().recip()),
                        key: with_length(self.convolve(index, channels[1], &taps[1]), 1.0),
                        value: self.convolve(index, channels[2], &taps[2]),
                        decay: (rate * softplus(*alpha.add(head) + bias)).exp(),
                        strength: sigmoid(*beta.add(head)),
                    }
                });
            }
            let certain = steps.len().min(settled - batch);
            let (certain, drafts) = steps.split_at_mut(certain);
            for (at, columns) in matrix.iter_mut().enumerate() {
                recur(columns, at * COLUMNS, certain);
                if !drafts.is_empty() {
                    recur(&mut columns.clone(), at * COLUMNS, drafts);
                }
            }
            for (index, step) in (batch..).zip(&steps).skip(self.start().saturating_sub(batch)) {
                // SAFETY: the row is in the window.
                unsafe { self.finish(self.place + index - self.start(), head, &step.value) };
            }
        }
    }

    /// Normalises and gates one head of a row of the window.
    #[inline(always)]
    unsafe fn finish(&self, row: usize, head: usize, values: &Head) {
        let (op, at) = (self.op, row * self.op.value_heads as usize + head);
        // SAFETY: gates and outputs have one head for each value head of each row.
        let (norm, gate, output) = unsafe {
            let output = &mut *op.output.cast::<Head>().add(at);
            (slice::from_raw_parts(op.norm, WIDTH), &*op.gate.cast::<Head>().add(at), output)
        };
        let (scale, silu_gate) = (inverse_rms(values, op.epsilon), op.silu_gate != 0);
        for at in 0..WIDTH {
            output[at] = values[at] * scale * norm[at] * sigmoid(gate[at]) * if silu_gate { gate[at] } else { 1.0 };
        }
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[inline(always)]
fn with_length(mut values: Head, length: f32) -> Head {
    let scale = length / (dot(&values, &values) + L2_EPSILON).sqrt();
    for value in &mut values {
        *value *= scale;
    }
    values
}

/// Applies `steps` to the columns from `column` on, and leaves their outputs in place of their values.
#[inline(always)]
fn recur(columns: &mut Columns, column: usize, steps: &mut [Step]) {
    for Step { query, key, value, decay, strength } in steps {
        let (value, decay) = (&mut value[column..column + COLUMNS], *decay);
        let mut change = [0.0; COLUMNS];
        for (row, &key) in columns.iter().zip(&*key) {
            for at in 0..COLUMNS {
                change[at] = row[at].mul_add(key, change[at]);
            }
        }
        for at in 0..COLUMNS {
            change[at] = *strength * change[at].mul_add(-decay, value[at]);
        }
        let mut output = [0.0; COLUMNS];
        for ((row, &key), &query) in columns.iter_mut().zip(&*key).zip(&*query) {
            for at in 0..COLUMNS {
                row[at] = change[at].mul_add(key, row[at] * decay);
                output[at] = row[at].mul_add(query, output[at]);
            }
        }
        value.copy_from_slice(&output);
    }
}
